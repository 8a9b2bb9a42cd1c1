"""Lowers a graph's fused nodes to kernel ops, which `schedule` then sorts into waves."""

from collections.abc import Hashable, Iterator
from functools import partial

from magnitude.api import fusion, ops

from ...gpu import Exchange, Merge, Send
from . import caches, exchanges, matmuls, recurrences, rows
from .context import Context, KernelOp, VulkanRowOp


def lower(context: Context) -> list[KernelOp]:
    """Leaves out the row ops that nothing reads, such as a norm that was fused into matmuls."""
    needed: set[Hashable] = set(context.kept)
    kept = []
    for op in reversed(context.lower(partial(_lower_node, context))):
        if not (isinstance(op, VulkanRowOp) and op.output) or op.output in needed:
            needed.update(op.reads)
            kept.append(op)
    return kept[::-1]


def _lower_node(context: Context, node: fusion.Node | Exchange) -> Iterator[KernelOp]:
    match node:
        case fusion.Projection():
            yield from matmuls.projection(context, node)
        case Send():
            yield exchanges.send(context, node)
        case Merge():
            yield exchanges.merge(context, node)
        case fusion.Store():
            yield from caches.store(context, node)
        case fusion.Attend():
            yield from caches.attend(context, node)
        case fusion.Single(value):
            match value.op:
                case ops.TopEntries() as op:
                    yield from caches.top_entries(context, value, op)
                case ops.Convolution() as op:
                    yield recurrences.convolution(context, value, op)
                case ops.Scan() as op:
                    yield recurrences.scan(context, value, op)
                case ops.GatedDelta() as op:
                    yield recurrences.delta(context, value, op)
                case ops.TopK(outer):
                    yield from rows.top_k(context, value, outer)
                case _:
                    yield rows.row_op(value)
