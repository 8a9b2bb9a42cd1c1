"""Expert offloading: the GPU's cache of experts and the host's copy (kernels/fetch.cuh)."""

from contextlib import ExitStack
from itertools import accumulate

import numpy as np

from magnitude.api import (
    Bytes,
    Experts,
    Graph,
    InsufficientMemoryError,
    Tensor,
    available_memory,
    round_up,
    size_text,
)

from .driver import Gpu
from .layout import packed_bytes

FETCHED_BYTES = 256
_HOST_SHARE = 0.9


def tile_bytes(tensor: Tensor) -> int:
    return packed_bytes(tensor)[0]


def slot_bytes(graph: Graph) -> int:
    return sum(tile_bytes(tensor) // experts.count for tensor, experts in graph.offloaded.items())


def overflow_bytes(graph: Graph) -> int:
    return max((sum(map(tile_bytes, each.tensors)) for each in graph.offloaded.values()), default=0)


def table_bytes(experts: Experts) -> int:
    return len(_empty_table(experts, 0, 0))


def _empty_table(experts: Experts, capacity: int, reported: int) -> Bytes:
    """The bytes of a `Slots` that holds no expert."""
    head = np.zeros(6 + experts.count, np.uint64)
    head[0], head[4] = reported, capacity
    rest = np.full(round_up(3 * experts.count, 2), -1, np.int32)
    return np.concatenate([head.view(np.uint8), rest.view(np.uint8)])


class ExpertCache:
    """The slots start empty. `resources` frees them, the overflow and the host's copy."""

    def __init__(self, graph: Graph, slots: int, gpu: Gpu, resources: ExitStack) -> None:
        needed, free = sum(map(tile_bytes, graph.offloaded)), available_memory()
        if needed > _HOST_SHARE * free:
            raise InsufficientMemoryError(
                f"not enough memory: the experts do not fit on the GPU, and keeping them beside it "
                f"takes {size_text(needed)} of the computer's {size_text(free)}; --backend cpu "
                "reads them from disk instead"
            )

        pinned = 0

        def on_host(size: int) -> Bytes:
            nonlocal pinned
            try:
                resources.callback(gpu.free_host, memory := gpu.allocate_host(size))
            except InsufficientMemoryError as error:
                raise InsufficientMemoryError(
                    f"the experts take {size_text(needed)} of pinned memory, and the system "
                    f"refused to pin more than {size_text(pinned)}"
                ) from error
            pinned += size
            return memory

        self._gpu, self._layers = gpu, [*dict.fromkeys(graph.offloaded.values())]
        # Windows pins less once the GPU's own memory is taken, so this comes first.
        self.source = {tensor: on_host(tile_bytes(tensor)) for tensor in graph.offloaded}
        self._reported = on_host(16 * len(self._layers)).view(np.uint64).reshape(-1, 2)
        self._reported[:] = 0
        self._capacity = {experts: min(slots, experts.count) for experts in self._layers}
        sizes = [tile_bytes(t) // e.count * self._capacity[e] for t, e in graph.offloaded.items()]
        resources.callback(gpu.free, whole := gpu.allocate(overflow_bytes(graph) + sum(sizes)))
        *starts, overflow = accumulate(sizes, initial=whole)
        self._slots = dict(zip(graph.offloaded, starts, strict=True))
        self.overflow: dict[Tensor, int] = {}
        for tensors in (experts.tensors for experts in self._layers):
            places = accumulate(map(tile_bytes, tensors), initial=overflow)
            self.overflow |= zip(tensors, places, strict=False)

    def describe(self, experts: Experts, table: int, tensors: list[int]) -> None:
        """Fills in a layer's `Slots` and each of its tensors' `Fetched`, at these addresses."""
        reported = self._reported[self._layers.index(experts)].ctypes.data
        self._gpu.upload(table, _empty_table(experts, self._capacity[experts], reported))
        slot_of = table + 8 * (6 + experts.count)
        for tensor, address in zip(experts.tensors, tensors, strict=True):
            places = self._slots[tensor], self.overflow[tensor], self.source[tensor].ctypes.data
            fields = slot_of, *places, tile_bytes(tensor) // experts.count
            self._gpu.upload(address, np.array(fields, np.uint64))

    def counts(self) -> tuple[int, int]:
        needed, fetched = self._reported.sum(0).tolist()
        return needed, fetched

    def forget_counts(self) -> None:
        """Copies the counts out of memory that is about to be freed. Another thread may ask."""
        self._reported = self._reported.copy()
