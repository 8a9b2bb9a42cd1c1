"""From a graph's fused steps to tasks, which `schedule` then groups into kernels."""

from collections.abc import Iterator, Sequence

from magnitude.api import UnsupportedError, fusion, ops

from . import caches, products, recurrences, rows, wide
from .task import Context, Task


def lower(context: Context, steps: Sequence[fusion.Step]) -> list[Task]:
    tasks = []
    for step in steps:
        for task in _tasks(context, step):
            tasks.append(task)
            context.written.update(task.writes)
    return tasks


def _tasks(context: Context, step: fusion.Step) -> Iterator[Task]:
    match step:
        case fusion.Projection():
            yield from products.projection(context, step)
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
            elif tasks := wide.tasks(context, value):
                yield from tasks
            elif stage := rows.stage(context, value):
                yield stage
            else:
                raise UnsupportedError(f"the cuda backend has no op {type(value.op).__name__}")
