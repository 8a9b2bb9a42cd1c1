"""Where the host keeps offloaded experts: in pinned memory as far as the system allows, and
otherwise in ordinary memory. If that cannot hold them all, they stay in their file."""

import platform
import sys
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from math import inf
from typing import TypeVar

import numpy as np

from magnitude.api import (
    Bytes,
    Experts,
    InsufficientMemoryError,
    available_memory,
    progress,
    total_memory,
)

from .bus import At, ExpertBus

_HOST_SHARE = 0.9
_PINNABLE_SHARE = 0.4
"""Windows' display driver model pins at most half of the computer's memory, and often less."""
_PINNED_RESERVE = 384 << 20
"""Left for the buffers of steps and of the disk cache, which must be pinned."""
_MOST_THREADS = 8
_Item = TypeVar("_Item")


def pinnable_bytes() -> float:
    """WSL, and Docker Desktop with it, reach the GPU through Windows' driver."""
    windows = sys.platform == "win32" or "microsoft" in platform.release().lower()
    return _PINNABLE_SHARE * total_memory() if windows else inf


def _layer_bytes(experts: Experts) -> int:
    return experts.count * experts.stored_bytes


class ExpertStore:
    """Experts are kept as their file has them, so that one copy serves both the CPU and the GPU."""

    def __init__(
        self, layers: Sequence[Experts], bus: ExpertBus, threads: int, resources: ExitStack
    ) -> None:
        self._threads = resources.enter_context(ThreadPoolExecutor(min(threads, _MOST_THREADS)))
        # Some layers in memory would leave the file cache too little for the others' misses.
        self.in_memory = sum(map(_layer_bytes, layers)) <= _HOST_SHARE * available_memory()
        self.pinned: dict[Experts, At] = {}
        memory = self._pin(layers, bus, resources) if self.in_memory else {}
        shared = np.empty(0 if self.in_memory else max(map(_layer_bytes, layers)), np.uint8)
        self.rows: dict[Experts, Bytes] = {}
        """A row for each stored expert. Unless they are `in_memory`, the layers share these."""
        for experts in layers:
            size = _layer_bytes(experts)
            if experts not in memory:
                memory[experts] = np.empty(size, np.uint8) if self.in_memory else shared
            self.rows[experts] = memory[experts][:size].reshape(experts.count, -1)
        if self.in_memory:
            with progress("Loading experts", len(layers)) as advance:
                for experts in layers:
                    self._read(experts, range(experts.count))
                    advance(1)

    def provide(self, experts: Experts, numbers: Sequence[int]) -> None:
        """Makes these rows valid, until another layer's are provided."""
        if not self.in_memory:
            self._read(experts, numbers)

    def gather(self, experts: Experts, numbers: Sequence[int], target: Bytes) -> None:
        """Copies these rows, one after another."""
        rows = self.rows[experts]
        gathered = target[: len(numbers) * experts.stored_bytes].reshape(len(numbers), -1)
        self._each(lambda i: np.copyto(gathered[i], rows[numbers[i]]), range(len(numbers)))

    def _pin(
        self, layers: Sequence[Experts], bus: ExpertBus, resources: ExitStack
    ) -> dict[Experts, Bytes]:
        """A refusal leaves the remaining layers in ordinary memory, which `pinned` shows."""
        memory, room = {}, pinnable_bytes() - _PINNED_RESERVE
        with suppress(InsufficientMemoryError), bus.pinned(_PINNED_RESERVE, for_kernels=False):
            for experts in layers:
                if (room := room - _layer_bytes(experts)) >= 0:
                    block = bus.pinned(_layer_bytes(experts), for_kernels=False)
                    self.pinned[experts], memory[experts] = resources.enter_context(block)
        return memory

    def _read(self, experts: Experts, numbers: Iterable[int]) -> None:
        def read(job: tuple[int, int]) -> None:
            number, tensor = job[0], experts.tensors[job[1]]
            height = tensor.shape[-2]
            data = tensor.read(number * height, (number + 1) * height).ravel()
            start, size = experts.offsets[tensor], tensor.nbytes // experts.count
            self.rows[experts][number, start : start + size] = data

        self._each(read, [(n, which) for n in numbers for which in range(len(experts.tensors))])

    def _each(self, work: Callable[[_Item], None], items: Sequence[_Item]) -> None:
        """Nothing is left running, even after a failure, since the next layer uses the memory."""
        if len(items) == 1:  # Waking a thread would take as long.
            return work(items[0])
        jobs = [self._threads.submit(work, item) for item in items]
        for failure in [job.exception() for job in jobs]:
            if failure:
                raise failure
