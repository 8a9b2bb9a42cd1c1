"""From a graph's fused steps to kernel ops, which `schedule` then groups into kernels."""

from collections.abc import Iterator, Sequence

from magnitude.api import UnsupportedError, fusion, ops

from . import caches, matmuls, recurrences, rows, wide
from .context import Context, KernelOp


def lower(context: Context, steps: Sequence[fusion.Step]) -> list[KernelOp]:
    kernel_ops = []
    for step in steps:
        for kernel_op in _kernel_ops(context, step):
            kernel_ops.append(kernel_op)
            context.written.update(kernel_op.writes)
    return kernel_ops


def _kernel_ops(context: Context, step: fusion.Step) -> Iterator[KernelOp]:
    match step:
        case fusion.Projection():
            yield from matmuls.projection(context, step)
        case fusion.Store():
            yield caches.store(context, step)
        case fusion.Attend():
            yield from caches.attend(context, step)
        case fusion.Single(value) if value in context.postponed:
            yield context.postponed[value]
        case fusion.Single(value) if value not in context.absorbed:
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
