"""Sorts kernel ops into waves. Those of one wave run side by side, and a barrier follows it.

A barrier costs about as much as a small kernel, so every op runs as early as it can, and row ops
that feed each other stay in one wave, as a chain.
"""

from collections import defaultdict
from collections.abc import Hashable, Sequence

from .lowering.context import KernelOp, VulkanRowOp


def schedule(ops: Sequence[KernelOp]) -> list[list[KernelOp]]:
    writer: dict[Hashable, KernelOp] = {}
    readers: dict[Hashable, list[KernelOp]] = defaultdict(list)
    waves: dict[KernelOp, int] = {}
    for op in ops:
        earlier = [writer[place] for place in (*op.reads, *op.writes) if place in writer]
        earlier += (reader for place in op.writes for reader in readers[place])
        waves[op] = max((waves[each] + (not _chained(each, op)) for each in earlier), default=0)
        for place in op.reads:
            readers[place].append(op)
        writer |= dict.fromkeys(op.writes, op)
    for op in reversed(ops):
        # Waiting for its readers' chain saves a trip through memory, and leaves that as divisible.
        if isinstance(op, VulkanRowOp) and op.output and not op.far_reads:
            later = {waves[reader] for reader in readers[op.output]}
            if len(later) == 1 and all(_chained(op, r, aligned=True) for r in readers[op.output]):
                waves[op] = later.pop()
    sorted_out: dict[int, list[KernelOp]] = defaultdict(list)
    for op in ops:
        sorted_out[waves[op]].append(op)
    return [sorted_out[wave] for wave in sorted(sorted_out)]


def _chained(first: KernelOp, second: KernelOp, aligned: bool = False) -> bool:
    if not (isinstance(first, VulkanRowOp) and isinstance(second, VulkanRowOp)):
        return False
    uses = [each for each in second.inputs if each.source is first.output]
    near = bool(uses) and first.output not in second.far_reads
    return near and not (aligned and not all(each.aligned for each in uses))
