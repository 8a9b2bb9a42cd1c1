"""Projections: streamed for a few tokens (kernels/streamed.glsl), or tiled for many."""

from collections.abc import Hashable, Iterator

from magnitude.api import Choice, FloatFormat, Value, fusion, ops, planning

from ..layout import STRIP_ROWS, UNIT, layout_of, strips
from ..source import Kernel, Launch, call, member
from ..weights import Strips
from . import rows
from .task import PART, ROW, Buffer, Context, Job, Stage, Task, source_of
from .tiling import label_of, tiled_product

ceil_div, bucket = planning.ceil_div, planning.bucket
_MOST_TOKENS = 8
_BUSY_THREADS = 1536
"""For each core."""


def projection(context: Context, step: fusion.Projection) -> Iterator[Task]:
    for product in step.products:
        if context.streams:
            yield from _streamed(context, step, product)
        else:
            yield from _tiled(context, step, product)


def _operand(context: Context, step: fusion.Projection, bits: int | None) -> Iterator[Stage]:
    """The stages that make it, unless it is made: for streaming with `bits`, or else for tiles."""
    columns, width = step.weights[0].columns, step.source.width
    if (key := ("operand", step.source, step.norm, columns, bits)) in context.made:
        return
    source, vectors, units = source_of(step.source), width // columns, ceil_div(columns, UNIT)
    if step.norm:
        if (normed := ("normed", step.source, step.norm)) not in context.made:
            context.made[normed] = context.floats(width)
            yield rows.norm(step.norm, step.source, context.made[normed])
        source = planning.Input(context.made[normed], width)
    cells = units * (1 + bits // 4) if bits else vector_cells(columns)
    operand = context.made[key] = Buffer(16 * cells * vectors * context.rows)
    name = "prepare_streamed" if bits else "prepare_tiled"
    yield Stage(
        code=lambda kernel, places: call(
            name, PART, *places, kernel.address(operand), ROW, vectors, columns, bits or cells
        ),
        header="preparing",
        inputs=[source],
        far_writes=[operand],
        segments=vectors * units if bits and columns % UNIT == 0 else vectors,
    )


def vector_cells(columns: int) -> int:
    """Of a tiled operand. Its scale takes a whole line of the cache, to keep the next aligned."""
    return 4 * ceil_div(columns, UNIT) + 8


def _tiled(context: Context, step: fusion.Projection, product: fusion.Product) -> Iterator[Task]:
    """What follows a product joins the next chain, which has to read its result in any case."""
    yield from _operand(context, step, None)
    columns, width = step.weights[0].columns, product.output.width
    operand = context.made["operand", step.source, step.norm, columns, None]

    def spare() -> planning.Input:
        return planning.Input(context.floats(width), width)

    def linear(op: ops.Linear, output: Hashable) -> Iterator[Task]:
        raw = spare() if op.bias else planning.Input(output, width)
        yield from tiled_product(context, step, op, operand, vector_cells(columns), raw.source)
        if op.bias:
            bias = planning.Input(op.bias, op.bias.columns, aligned=False)
            yield rows.combined("add", output, raw, bias)

    if product.gate:
        up, gate = spare(), spare()
        yield from linear(product.linear, up.source)
        yield from linear(product.gate[0], gate.source)
        yield rows.gated(product.gate[1], product.output, gate, up)
    elif product.residual:
        yield from linear(product.linear, (up := spare()).source)
        yield rows.combined("add", product.output, up, source_of(product.residual))
    else:
        yield from linear(product.linear, product.output)


def _streamed(context: Context, step: fusion.Projection, product: fusion.Product) -> Iterator[Task]:
    chip, up, gate = context.chip, product.linear, product.gate[0] if product.gate else None
    weights = [op.weight for op in (up, gate) if op]
    columns, height = up.weight.columns, up.weight.shape[-2]
    bits = 16 if any(isinstance(weight.format, FloatFormat) for weight in weights) else 8
    units, words = ceil_div(columns, UNIT), [layout_of(weight).unit_words for weight in weights]
    tokens = 1 if step.indices else min(context.rows, _MOST_TOKENS)
    staged_bytes = 16 * units * (1 + bits // 4) if tokens == 1 else chip.shared_bytes
    source, norm, operand = *_unnormalized(step), None
    if staged_bytes > chip.shared_bytes - (8 << 10):
        yield from _operand(context, step, bits)
        operand, staged_bytes = context.made["operand", step.source, step.norm, columns, bits], 0
    inputs: dict[str, Hashable] = {"INDICES": step.indices, "RESIDUAL": product.residual}
    inputs |= {"OPERAND": operand} if operand else {"SOURCE": source}

    def write(choice: Choice) -> Launch:
        threads = min(choice["threads"], chip.most_threads, 8 * 16 * chip.subgroup)
        near = max(chip.subgroup // STRIP_ROWS, 1)
        while 8 * tokens * threads // near > (chip.shared_bytes - staged_bytes) // 2:
            threads //= 2
        split = min(max(bucket(ceil_div(units, choice["units"])), near), threads // STRIP_ROWS)
        own_strips = min(threads // (STRIP_ROWS * split), bucket(strips(up.weight)))
        depth = min(choice["depth"], ceil_div(units, split), max(32 // sum(words), 1))
        kernel = Kernel("streamed", chip, own_strips * split * STRIP_ROWS)
        kernel.specialize(SPLIT=split, DEPTH=depth)
        kernel.point(
            UP=Strips(up.weight),
            GATE=gate and Strips(gate.weight),
            UP_BIAS=up.bias,
            GATE_BIAS=gate and gate.bias,
            GAIN=norm.gain if norm and not operand else None,
            OUTPUT=product.output,
            **inputs,
        )
        kernel.define(
            UP_LAYOUT=layout_of(up.weight).code,
            GATE_LAYOUT=layout_of(gate.weight).code if gate else None,
            ACTIVATION=member("F", product.gate[1]) if product.gate else None,
            EPSILON=float(norm.epsilon) if norm and not operand else None,
            UNIT_WORDS=max(words),
            COLUMNS=columns,
            HEIGHT=height,
            MATRICES=up.weight.rows // height,
            SLOTS=up.slots,
            VECTORS=step.source.width // columns,
            TOKENS=tokens,
            OPERAND_BITS=bits,
            ROW_COUNT=context.row_count,
        )
        across = ceil_div(strips(up.weight), own_strips) * up.slots
        return kernel.finish(lambda count: across * ceil_div(count, tokens))

    # Small matrices are cut finely, since they would otherwise leave most of the GPU idle.
    each = bucket(ceil_div(units * height * up.slots, _BUSY_THREADS * chip.cores))
    each = min(max(each, 2 if max(words) <= 8 else 1), 8 // len(weights))
    size = len(weights) * height * columns * up.slots
    yield Job(
        write=write,
        reads=[*filter(None, inputs.values())],
        writes=[product.output],
        label=label_of(up.weight),
        work=lambda count, _: 8 * count * size,
        space={
            "units": (each, 2 * each, *([each // 2] if each > 1 else []), 4 * each),
            "threads": (512, 1024, 256) if tokens == 1 else (256, 512, 128),
            "depth": (2, 4, 1) if tokens == 1 else (1, 2),
        },
        witness=product.output.width,
    )


def _unnormalized(step: fusion.Projection) -> tuple[Value, ops.RMSNorm | None]:
    """Also for a norm that has other readers, since doing it again is quicker than a wave."""
    op = step.source.op
    if not step.norm and isinstance(op, ops.RMSNorm) and op.gain.columns == step.weights[0].columns:
        return step.source.inputs[0], op
    return step.source, step.norm
