"""Projections: streamed for a few tokens (kernels/streamed.glsl), or tiled for many."""

from collections.abc import Hashable, Iterator

from magnitude.api import fusion, ops
from magnitude.api import gpu as planning

from . import rows
from .operands import operand_of, preparing, vector_cells
from .streaming import streamed
from .task import Context, Task, source_of
from .tiling import tiled_product


def projection(context: Context, step: fusion.Projection) -> Iterator[Task]:
    for product in step.products:
        if context.streams:
            yield from streamed(context, step, product)
        else:
            yield from _tiled(context, step, product)


def _tiled(context: Context, step: fusion.Projection, product: fusion.Product) -> Iterator[Task]:
    """What follows a product joins the next chain, which has to read its result in any case."""
    yield from preparing(context, step, None)
    columns, width = step.weights[0].columns, product.output.width
    operand = operand_of(context, step, None)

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
