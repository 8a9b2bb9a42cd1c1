"""Projections: a GEMV for a few tokens, or a GEMM for many."""

from collections.abc import Hashable, Iterator

from magnitude.api import fusion, ops

from ...gpu import RowOperand, input_of
from . import rows
from .context import Context, KernelOp
from .gemm import gemm
from .gemv import gemv
from .operands import operand_of, preparing, vector_cells


def projection(context: Context, node: fusion.Projection) -> Iterator[KernelOp]:
    for matmul in node.matmuls:
        if context.uses_gemv:
            yield from gemv(context, node, matmul)
        else:
            yield from _with_gemm(context, node, matmul)


def _with_gemm(
    context: Context, node: fusion.Projection, matmul: fusion.FusedMatmul
) -> Iterator[KernelOp]:
    """What follows a matmul joins the next chain, which has to read its result in any case."""
    yield from preparing(context, node, None)
    columns, width = node.weights[0].columns, matmul.output.width
    operand = operand_of(context, node, None)

    def spare() -> RowOperand:
        return RowOperand(context.floats(width), width)

    def linear(op: ops.Linear, output: Hashable) -> Iterator[KernelOp]:
        raw = spare() if op.bias else RowOperand(output, width)
        yield from gemm(context, node, op, operand, vector_cells(columns), raw.source)
        if op.bias:
            bias = RowOperand(op.bias, op.bias.columns, aligned=False)
            yield rows.combined("add", output, raw, bias)

    if matmul.gate:
        up, gate = spare(), spare()
        yield from linear(matmul.linear, up.source)
        yield from linear(matmul.gate[0], gate.source)
        yield rows.gated(matmul.gate[1], matmul.output, gate, up)
    elif matmul.residual:
        yield from linear(matmul.linear, (up := spare()).source)
        yield rows.combined("add", matmul.output, up, input_of(matmul.residual))
    else:
        yield from linear(matmul.linear, matmul.output)
