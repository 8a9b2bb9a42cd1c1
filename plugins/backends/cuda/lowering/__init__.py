"""Lowers a graph's fused steps to kernel ops, which `schedule` then groups into kernels."""

from collections.abc import Iterator

from magnitude.api import UnsupportedError, fusion, ops

from . import caches, matmuls, recurrences, rows, wide
from .context import Context, KernelOp


def lower_step(context: Context, step: fusion.Step) -> Iterator[KernelOp]:
    match step:
        case fusion.Projection():
            yield from matmuls.projection(context, step)
        case fusion.Store():
            yield caches.store(context, step)
        case fusion.Attend():
            yield from caches.attend(context, step)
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
