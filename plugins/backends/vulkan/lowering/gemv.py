"""GEMV: matmuls for a few tokens (kernels/gemv.glsl)."""

from collections.abc import Hashable, Iterator

from magnitude.api import Choice, FloatFormat, bucket, ceil_div, fusion

from ..layout import STRIP_ROWS, UNIT, layout_of, strips
from ..source import Kernel, Launch, member
from ..weights import Strips
from .context import Context, KernelOp, VulkanGridOp
from .gemm import label_of
from .gemv_fusion import epilogue_of, prologue_of, scores_to_rank, write_epilogue
from .operands import operand_of, preparing

_MOST_TOKENS = 8
_BUSY_THREADS = 1536
"""This many threads keep a core busy."""


def gemv(
    context: Context, node: fusion.Projection, matmul: fusion.FusedMatmul
) -> Iterator[KernelOp]:
    chip, up, gate = context.chip, matmul.linear, matmul.gate[0] if matmul.gate else None
    weights = [op.weight for op in (up, gate) if op]
    columns, height = up.weight.columns, up.weight.shape[-2]
    bits = 16 if any(isinstance(weight.format, FloatFormat) for weight in weights) else 8
    units, words = ceil_div(columns, UNIT), [layout_of(weight).unit_words for weight in weights]
    tokens = 1 if node.indices else min(context.rows, _MOST_TOKENS)
    prologue, epilogue = prologue_of(context, node), epilogue_of(context, node, matmul)
    vectors, mixed = node.source.width // columns, up.slots if epilogue.routing_weights else 1

    scores, norm, factors = scores_to_rank(context, node), prologue.norm, prologue.factors
    inputs: dict[str, Hashable] = {"SCORES": scores} if scores else {"INDICES": node.indices}
    inputs["RESIDUAL"] = matmul.residual
    experts = context.offloaded.get(up.weight)
    staged_bytes = 16 * units * (1 + bits // 4) * min(mixed, vectors)
    if tokens > 1 or staged_bytes > chip.shared_bytes - (12 << 10) or (norm and mixed > 1):
        yield from preparing(context, node, bits)
        inputs["OPERAND"], staged_bytes, norm = operand_of(context, node, bits), 0, None
    else:
        inputs |= {"SOURCE": prologue.source, "FACTORS": factors}

    def write(choice: Choice) -> Launch:
        chip = context.chip.tuned(choice)
        threads = min(choice["threads"], chip.most_threads, 8 * 16 * chip.subgroup)
        near = max(chip.subgroup // STRIP_ROWS, 1)
        while 8 * tokens * threads // near > (chip.shared_bytes - staged_bytes) // 2:
            threads //= 2
        sharing = threads // (STRIP_ROWS * bucket(mixed))
        split = max(min(bucket(ceil_div(units, choice["units"])), sharing), near)
        own_strips = min(max(sharing // split, 1), bucket(strips(up.weight)))
        depth = min(choice["depth"], ceil_div(units, split), max(32 // sum(words), 1))
        kernel = Kernel("gemv", chip, own_strips * mixed * split * STRIP_ROWS)
        kernel.specialize(SPLIT=split, DEPTH=depth)
        kernel.point(
            UP=Strips(up.weight),
            GATE=gate and Strips(gate.weight),
            UP_BIAS=up.bias,
            GATE_BIAS=gate and gate.bias,
            GAIN=norm and norm.gain,
            OUTPUT=epilogue.output,
            **inputs,
        )
        kernel.define(
            UP_LAYOUT=layout_of(up.weight).code,
            GATE_LAYOUT=layout_of(gate.weight).code if gate else None,
            ACTIVATION=member("F", matmul.gate[1]) if matmul.gate else None,
            EPSILON=float(norm.epsilon) if norm else None,
            RUN=norm.gain.columns if norm else None,
            SCORE_COUNT=scores.width if scores else None,
            OFFLOADED=1 if experts else None,
            UNIT_WORDS=max(words),
            COLUMNS=columns,
            HEIGHT=height,
            MATRICES=up.weight.rows // height,
            SLOTS=up.slots,
            MIXED=mixed,
            VECTORS=vectors,
            TOKENS=tokens,
            OPERAND_BITS=bits,
            ROW_COUNT=context.row_count,
        )
        write_epilogue(context, kernel, epilogue)
        across = ceil_div(strips(up.weight), own_strips) * up.slots // mixed
        return kernel.finish(lambda count: across * ceil_div(count, tokens))

    # Small matrices are cut finely, since they would otherwise leave most of the GPU idle.
    each = bucket(ceil_div(units * height * up.slots, _BUSY_THREADS * chip.cores))
    each = min(max(each, 2 if max(words) <= 8 else 1), 8 // len(weights))
    size = len(weights) * height * columns * up.slots
    grid_op = VulkanGridOp(
        write=write,
        reads=[*filter(None, [*inputs.values(), experts]), *epilogue.reads],
        writes=[epilogue.output, *([epilogue.convolution.state] if epilogue.convolution else [])],
        label=label_of(up.weight),
        work=lambda count, _: 8 * count * size,
        space={
            "units": (each, 2 * each, *([each // 2] if each > 1 else []), 4 * each),
            "threads": (512, 1024, 256) if tokens == 1 else (256, 512, 128),
            "depth": (2, 4, 1) if tokens == 1 else (1, 2),
            **chip.subgroup_space,
        },
        witness=epilogue.output.width,
    )
    if epilogue.routing_weights:
        context.postponed[epilogue.output] = grid_op
    else:
        yield grid_op
