"""From a graph's fused steps to tasks, which `schedule` then sorts into waves."""

from collections.abc import Hashable, Iterator

from magnitude.api import fusion, ops

from . import caches, products, recurrences, rows
from .task import Context, Stage, Task


def lower(context: Context) -> list[Task]:
    """Without the stages that nothing reads, such as a norm that products do themselves."""
    tasks = []
    for step in context.steps:
        for task in _tasks(context, step):
            tasks.append(task)
            context.written.update(task.writes)
    needed: set[Hashable] = set(context.kept)
    kept = []
    for task in reversed(tasks):
        if not (isinstance(task, Stage) and task.output) or task.output in needed:
            needed.update(task.reads)
            kept.append(task)
    return kept[::-1]


def _tasks(context: Context, step: fusion.Step) -> Iterator[Task]:
    match step:
        case fusion.Projection():
            yield from products.projection(context, step)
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
                    yield rows.stage(value)
