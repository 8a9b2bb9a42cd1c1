"""The ops that are one row op."""

from magnitude.api import POSITION_AXES, FloatFormat, Rotary, Value, fusion, ops

from ...gpu import SAMPLED, RowOperand, contiguous, input_of, padded_view, slices_of
from ..layout import tile_of
from ..source import Argument, Code, KernelWriter, call, instance, member, struct
from ..weights import AsStored, table_of
from .context import BATCH, PART, ROW, Context, CudaRowOp, Place

POSITION = Code("batch.position(row)")


def row_op(context: Context, value: Value) -> CudaRowOp | None:
    width, inputs = value.width, value.inputs

    def plain(function: Code, *slices: int, segments: int = width) -> CudaRowOp:
        """Each input has its `RowOperand.slices`, or 0 if it is aligned."""
        sliced = zip(inputs or [value], slices, strict=True)
        return CudaRowOp(
            code=lambda _, places, __: call(function, PART, *places),
            inputs=[input_of(x, aligned=not count, slices=count or 1) for x, count in sliced],
            output=value,
            width=width,
            segments=segments,
        )

    match value.op:
        case ops.Embed() as op:
            return _look_up(context, value, op)
        case ops.Position():
            return CudaRowOp(
                code=lambda _, places, found: call("scalar", PART, *places, found),
                early=lambda _: POSITION,
                output=value,
                width=1,
            )
        case ops.Select():
            return _select(value)
        case ops.Previous():
            return _previous(value)
        case ops.RMSNorm() as op:
            return norm(op, inputs[0], value)
        case ops.Rope(rotary):
            function, offsets = instance("rope", width, rotary.head_dim), fusion.offsets_of(value)
            return CudaRowOp(
                code=lambda kernel, places, position: call(
                    function, PART, *places, rotation(kernel, rotary, position, offsets)
                ),
                header="heads",
                early=lambda _: POSITION,
                inputs=[input_of(inputs[0])],
                output=value,
                width=width,
                segments=width // rotary.head_dim,
            )
        case ops.Constant():
            return plain(_copy(width), 0)
        case ops.Unary(name):
            return plain(instance("unary", width, member("Function", name)), 0)
        case ops.Binary(operation, shape, both):
            views = [view(shape, strides) for strides in both]
            slices = [
                0 if x.width == width and contiguous(shape, by) else slices_of(x.width, shape, by)
                for x, by in zip(inputs, both, strict=True)
            ]
            return plain(instance("binary", width, member("Operation", operation), *views), *slices)
        case ops.Strided(shape, strides, offset):
            function = instance("strided", width, view(shape, strides, offset))
            return plain(function, slices_of(inputs[0].width, shape, strides, offset))
        case ops.Concat(outer):
            sizes = (x.width // outer for x in inputs)
            return plain(instance("concat", outer, *sizes), outer, outer)
        case ops.Reduce(reduction, shape):
            which = member("Operation", "add" if reduction == "sum" else "maximum")
            return plain(instance("reduce", which, *shape), shape[0] if shape[2] > 1 else 0)
        case ops.TopK(outer):
            function = instance("top_k", outer, inputs[0].width // outer, width // outer)
            return plain(function, 0, segments=outer)
        case ops.Gather(outer):
            function = instance("gather", outer, inputs[0].width // outer, width // outer)
            return plain(function, outer, 0)
        case ops.Scatter(outer):
            function = instance("scatter", outer, width // outer, inputs[0].width // outer)
            return plain(function, outer, outer)
        case ops.Matmul(shape):
            return plain(instance("matmul", *shape), shape[0] * shape[1], shape[0])
    return None


def norm(op: ops.RMSNorm, source: Value, output: Place) -> CudaRowOp:
    run = op.gain.columns
    function = instance("rms_norm", source.width, run)
    return CudaRowOp(
        code=lambda _, places, __: call(function, PART, *places[:3], float(op.epsilon), places[3]),
        inputs=[input_of(source), RowOperand(op.gain, run, aligned=False)],
        output=output,
        width=source.width,
        segments=source.width // run,
        scratch=32,
    )


def rotation(
    kernel: KernelWriter, rotary: Rotary | None, position: Argument, offsets: Value | None
) -> Code:
    """`offsets` is an input of the graph, so no kernel has to be waited for."""
    if rotary is None:
        return struct("Rotation<Rotary{}>")
    shape = struct(
        "Rotary",
        pairs=len(rotary.frequencies),
        start=rotary.start,
        shift=rotary.shift,
        adjacent=rotary.adjacent,
        has_axes=bool(offsets),
    )
    own = Code(f"(const float *){kernel.address(offsets)} + row * {POSITION_AXES:d}")
    return struct(
        instance("Rotation", shape),
        frequencies=kernel.address(rotary),
        magnitude=float(rotary.magnitude),
        position=position,
        offsets=own if offsets else None,
    )


def _look_up(context: Context, value: Value, op: ops.Embed) -> CudaRowOp:
    table, format = table_of(op.table, context.graph), op.table.format
    if isinstance(table, AsStored) and isinstance(format, FloatFormat):
        function = instance("look_up_floats", value.width, member("Kind", format.kind))
    else:
        function = instance("look_up", value.width, tile_of(format).code)

    def index(kernel: KernelWriter, places: list[Code]) -> Code:
        if value.inputs:
            return call("as_index", Code(f"{places[0]}[0]"), op.table.rows)
        return call("token_of", BATCH, ROW, kernel.address(SAMPLED), op.table.rows)

    return CudaRowOp(
        code=lambda kernel, places, _: call(
            function, PART, places[0], kernel.address(table), index(kernel, list(places[1:]))
        ),
        inputs=[input_of(x, aligned=False) for x in value.inputs],
        output=value,
        width=value.width,
        segments=value.width,
    )


def _select(value: Value) -> CudaRowOp:
    row_of = instance("row_of", value.width)
    return CudaRowOp(
        code=lambda kernel, places, row: call(
            _copy(value.width), PART, *places, call(row_of, kernel.address(value.inputs[0]), row)
        ),
        early=lambda _: Code("batch.output_rows[row]"),
        output=value,
        width=value.width,
        segments=value.width,
    )


def _previous(value: Value) -> CudaRowOp:
    function = instance("previous", value.width)
    return CudaRowOp(
        code=lambda kernel, places, first: call(
            function, PART, *places, kernel.address(value.inputs[0]), ROW, first
        ),
        early=lambda _: Code("batch.spans[batch.span_of(row)].first_row"),
        far_reads=value.inputs,
        output=value,
        width=value.width,
        segments=value.width,
    )


def _copy(width: int) -> Code:
    return instance("unary", width, member("Function", "none"))


def view(shape: ops.Shape, strides: ops.Shape, offset: int = 0) -> Code:
    sizes, steps = padded_view(shape, strides)
    return Code(f"View{{{', '.join(f'{n:d}' for n in (*sizes[1:], *steps, offset))}}}")
