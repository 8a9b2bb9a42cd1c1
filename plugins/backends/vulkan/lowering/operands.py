"""The inputs of matmuls, where row ops make them (kernels/preparing.glsl)."""

from collections.abc import Hashable, Iterator

from magnitude.api import ceil_div, fusion
from magnitude.api.gpu import RowInput

from ..layout import UNIT
from ..source import call
from . import rows
from .context import PART, ROW, Buffer, Context, VulkanRowOp, source_of


def preparing(context: Context, step: fusion.Projection, bits: int | None) -> Iterator[VulkanRowOp]:
    """The row ops that make it, unless it is made: for streaming with `bits`, or else for tiles."""
    columns, width = step.weights[0].columns, step.source.width
    if (key := _key(step, bits)) in context.made:
        return
    source, vectors, units = (
        source_of(step.source),
        width // columns,
        ceil_div(columns, UNIT),
    )
    if step.norm:
        if (normed := ("normed", step.source, step.norm)) not in context.made:
            context.made[normed] = context.floats(width)
            yield rows.norm(step.norm, step.source, context.made[normed])
        source = RowInput(context.made[normed], width)
    cells = units * (1 + bits // 4) if bits else vector_cells(columns)
    operand = context.made[key] = Buffer(16 * cells * vectors * context.rows)
    name = "prepare_gemv" if bits else "prepare_gemm"
    yield VulkanRowOp(
        code=lambda kernel, places: call(
            name, PART, *places, kernel.address(operand), ROW, vectors, columns, bits or cells
        ),
        header="preparing",
        inputs=[source],
        far_writes=[operand],
        segments=vectors * units if bits and columns % UNIT == 0 else vectors,
    )


def vector_cells(columns: int) -> int:
    """Of a GEMM's operand. Its scale takes a whole line of the cache, to keep the next aligned."""
    return 4 * ceil_div(columns, UNIT) + 8


def operand_of(context: Context, step: fusion.Projection, bits: int | None) -> Buffer:
    return context.made[_key(step, bits)]


def _key(step: fusion.Projection, bits: int | None) -> Hashable:
    return "operand", step.source, step.norm, step.weights[0].columns, bits
