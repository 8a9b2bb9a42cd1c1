"""From a graph's fused steps to kernel ops, which `schedule` then sorts into waves."""

from collections.abc import Hashable, Iterator

from magnitude.api import fusion, ops

from . import caches, matmuls, recurrences, rows
from .context import Context, KernelOp, VulkanRowOp


def lower(context: Context) -> list[KernelOp]:
    """Without the row ops that nothing reads, such as a norm that matmuls do themselves."""
    kernel_ops = []
    for step in context.steps:
        for kernel_op in _kernel_ops(context, step):
            kernel_ops.append(kernel_op)
            context.written.update(kernel_op.writes)
    needed: set[Hashable] = set(context.kept)
    kept = []
    for kernel_op in reversed(kernel_ops):
        if (
            not (isinstance(kernel_op, VulkanRowOp) and kernel_op.output)
            or kernel_op.output in needed
        ):
            needed.update(kernel_op.reads)
            kept.append(kernel_op)
    return kept[::-1]


def _kernel_ops(context: Context, step: fusion.Step) -> Iterator[KernelOp]:
    match step:
        case fusion.Projection():
            yield from matmuls.projection(context, step)
        case fusion.Store():
            yield from caches.store(context, step)
        case fusion.Attend():
            yield from caches.attend(context, step)
        case fusion.Single(value) if value in context.postponed:
            yield context.postponed[value]
        case fusion.Single(value) if value not in context.absorbed:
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
