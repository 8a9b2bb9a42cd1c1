"""Groups tasks into as few kernels as their dependencies allow.

Jobs keep their order, and take along the next few that are of their kind and ready. A stage waits
until a job needs it, so that it runs in one chain with the stages that use its result.
If all that a job waits for is small and was ready earlier, it runs beside the jobs before it.
"""

from collections.abc import Iterable, Sequence

from .lowering.task import LIGHT, Job, Stage, Task

_LOOK_AHEAD = 8
_WIDEST_CARRIED = 1024


def is_light(task: Task) -> bool:
    return isinstance(task, Stage) or task.kind == LIGHT


def schedule(tasks: Sequence[Task]) -> list[list[Task]]:
    order = {task: index for index, task in enumerate(tasks)}
    writers = {place: task for task in tasks for place in task.writes}
    needs = {task: {writers[p] for p in task.reads if p in writers} for task in tasks}
    kernels: list[list[Task]] = []
    done: dict[Task, int] = {}

    def missing(wanted: Iterable[Task]) -> list[Task]:
        """What these tasks need, directly or not, that has no kernel yet."""
        found: set[Task] = set()
        pending = [need for task in wanted for need in needs[task]]
        while pending:
            if (task := pending.pop()) not in done and task not in found:
                found.add(task)
                pending += needs[task]
        return sorted(found, key=order.__getitem__)

    def can_be_carried(light: Sequence[Task]) -> bool:
        last = kernels[-1] if kernels else ()
        return any(isinstance(task, Job) and task.carries_stages for task in last) and all(
            isinstance(task, Stage)
            and not (task.far_reads or task.far_writes or needs[task].intersection(last))
            and max([task.width, *(each.width for each in task.inputs)]) <= _WIDEST_CARRIED
            for task in light
        )

    def add_light(light: Sequence[Task]) -> None:
        first = len(kernels) - can_be_carried(light)
        for task in light:
            chained = {each.source for each in task.inputs} if isinstance(task, Stage) else ()
            index = first
            for place in task.reads:
                if writer := writers.get(place):
                    same_block = place in chained and isinstance(writer, Stage)
                    index = max(index, done[writer] + (not same_block))
            if index == len(kernels):
                kernels.append([])
            kernels[index].append(task)
            done[task] = index

    heavy = [task for task in tasks if isinstance(task, Job) and not is_light(task)]
    for index, job in enumerate(heavy):
        if job in done:
            continue
        group: list[Task] = [job]
        for other in heavy[index + 1 : index + _LOOK_AHEAD] if job.shares_kernel else ():
            if (
                other.kind == job.kind
                and other not in done
                and all(map(is_light, missing([other])))
            ):
                group.append(other)
        add_light(missing(group))
        done |= dict.fromkeys(group, len(kernels))
        kernels.append(group)
    add_light([task for task in tasks if task not in done])
    return kernels
