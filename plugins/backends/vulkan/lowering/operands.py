"""The inputs of matmuls, where row ops make them (kernels/preparing.glsl)."""

from collections.abc import Hashable, Iterator

from magnitude.api import ceil_div, fusion

from ...gpu import Buffer, RowOperand, input_of
from ..layout import UNIT
from ..source import call
from . import rows
from .context import PART, ROW, Context, VulkanRowOp


def preparing(context: Context, node: fusion.Projection, bits: int | None) -> Iterator[VulkanRowOp]:
    """The row ops that make a missing operand: a GEMV's of `bits`, or without them a GEMM's."""
    columns, width = node.weights[0].columns, node.source.width
    if (key := _key(node, bits)) in context.made:
        return
    source, vectors, units = (
        input_of(node.source),
        width // columns,
        ceil_div(columns, UNIT),
    )
    if node.norm:
        if (normed := ("normed", node.source, node.norm)) not in context.made:
            context.made[normed] = context.floats(width)
            yield rows.norm(node.norm, node.source, context.made[normed])
        source = RowOperand(context.made[normed], width)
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
    """The cells of a GEMM's input vector. Its scale takes a cache line, to align the next."""
    return 4 * ceil_div(columns, UNIT) + 8


def operand_of(context: Context, node: fusion.Projection, bits: int | None) -> Buffer:
    return context.made[_key(node, bits)]


def _key(node: fusion.Projection, bits: int | None) -> Hashable:
    return "operand", node.source, node.norm, node.weights[0].columns, bits
