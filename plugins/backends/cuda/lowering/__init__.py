"""Lowers a graph's fused nodes to kernel ops, which `schedule` then groups into kernels."""

from collections.abc import Iterator

from magnitude.api import UnsupportedError, fusion, ops

from ...gpu import Exchange, Merge, Send
from . import attention, caches, custom, exchanges, matmuls, recurrences, rows, wide
from .context import Context, KernelOp


def lower_node(context: Context, node: fusion.Node | Exchange) -> Iterator[KernelOp]:
    match node:
        case fusion.Projection():
            yield from matmuls.projection(context, node)
        case Send():
            yield exchanges.send(context, node)
        case Merge():
            yield exchanges.merge(context, node)
        case fusion.Store():
            yield caches.store(context, node)
        case fusion.Attend():
            yield from attention.attend(context, node)
        case fusion.Custom():
            yield custom.launch(context, node)
        case fusion.Single(value):
            if isinstance(value.op, ops.TopEntries):
                yield from caches.top_entries(context, value, value.op)
            elif isinstance(value.op, ops.Convolution | ops.Scan | ops.GatedDelta):
                yield from recurrences.recurrence(context, value, value.op)
            elif kernel_ops := wide.kernel_ops(context, value):
                yield from kernel_ops
            elif row_op := rows.row_op(context, value):
                yield row_op
            else:
                raise UnsupportedError(f"the cuda backend has no op {type(value.op).__name__}")
