"""Sorts tasks into waves. Those of one wave run side by side, and a barrier follows it.

A barrier costs about as much as a small kernel, so every task runs as early as it can, and stages
that feed each other stay in one wave, as a chain.
"""

from collections import defaultdict
from collections.abc import Hashable, Sequence

from .lowering.task import Stage, Task


def schedule(tasks: Sequence[Task]) -> list[list[Task]]:
    writer: dict[Hashable, Task] = {}
    readers: dict[Hashable, list[Task]] = defaultdict(list)
    waves: dict[Task, int] = {}
    for task in tasks:
        earlier = [writer[place] for place in (*task.reads, *task.writes) if place in writer]
        earlier += (reader for place in task.writes for reader in readers[place])
        waves[task] = max((waves[each] + (not _chained(each, task)) for each in earlier), default=0)
        for place in task.reads:
            readers[place].append(task)
        writer |= dict.fromkeys(task.writes, task)
    for task in reversed(tasks):
        # Waiting for its readers' chain saves a trip through memory, and leaves that as divisible.
        if isinstance(task, Stage) and task.output and not task.far_reads:
            later = {waves[reader] for reader in readers[task.output]}
            if len(later) == 1 and all(
                _chained(task, r, aligned=True) for r in readers[task.output]
            ):
                waves[task] = later.pop()
    sorted_out: dict[int, list[Task]] = defaultdict(list)
    for task in tasks:
        sorted_out[waves[task]].append(task)
    return [sorted_out[wave] for wave in sorted(sorted_out)]


def _chained(first: Task, second: Task, aligned: bool = False) -> bool:
    if not (isinstance(first, Stage) and isinstance(second, Stage)):
        return False
    uses = [each for each in second.inputs if each.source is first.output]
    near = bool(uses) and first.output not in second.far_reads
    return near and not (aligned and not all(each.aligned for each in uses))
