"""How offloaded experts reach an NVIDIA GPU, which repacks them as they arrive."""

import mmap
from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from itertools import accumulate
from typing import TypeVar

import numpy as np
from attrs import frozen

from magnitude.api import Bytes, Experts, Tensor, ceil_div, round_up

from ..gpu import ExpertBus, under_wddm
from .driver import Gpu
from .layout import packed_bytes, strips, tile_of, tiles_across
from .library import Library
from .source import Source, instance, struct
from .weights import file_format

_WARPS = 8
_Key = TypeVar("_Key", bound=Hashable)


def matrix_bytes(tensor: Tensor) -> int:
    """An offloaded matrix has its own peaks after its tiles."""
    return round_up(sum(packed_bytes(tensor)) // tensor.shape[0], 256)


@frozen
class Repacker:
    """The kernel for all of a layer's matrices, which take turns in its grid."""

    source: Source
    pieces: tuple[int, ...]
    blocks: int
    """For each expert."""

    @classmethod
    def of(cls, experts: Experts) -> "Repacker":
        pieces, lines, blocks, packed_at = [0], [], 0, 0
        for index, tensor in enumerate(experts.tensors):
            part = struct(
                "ExpertMatrix",
                rows=tensor.shape[-2],
                columns=tensor.columns,
                stored_at=experts.offsets[tensor],
                stored_bytes=experts.stored_bytes,
                packed_at=packed_at,
            )
            formats = tile_of(tensor.format).code, file_format(tensor.format, pieces)
            own = ceil_div(strips(tensor), max(_WARPS // tiles_across(tensor), 1))
            lines.append(
                f"  if (blockIdx.x < {blocks + own} * a.count)\n"
                f"    return {instance('pack_experts', *formats, part)}(blockIdx.x - {blocks} * "
                f"a.count, a.moves, a.stored, a.pieces, a.tables[{index}]);\n"
            )
            blocks, packed_at = blocks + own, packed_at + matrix_bytes(tensor)
        text = f"""constexpr int THREADS = {32 * _WARPS};
#include "pack.cuh"
struct Arguments {{ u64 count; Address moves, stored, pieces, tables[{len(lines)}]; }};
KERNEL(THREADS, 1) repack_experts(const Arguments a) {{
{"".join(lines)}}}
"""
        return cls(Source("repack_experts", text, 32 * _WARPS, 16), tuple(pieces), blocks)


class CudaBus(ExpertBus):
    def __init__(
        self, layers: Sequence[Experts], gpu: Gpu, library: Library, threads: int, held: ExitStack
    ) -> None:
        self._gpu, self._library = gpu, library
        # Windows may hold a launch back until the host waits, and resets a GPU that waits too long.
        self.watches_host = not under_wddm()
        self._repackers = {experts: Repacker.of(experts) for experts in layers}
        library.load((each.source for each in self._repackers.values()), threads)
        sizes = {each.pieces: 4 * len(each.pieces) for each in self._repackers.values()}
        tables = self.allocate(sizes, held)
        for pieces, address in tables.items():
            gpu.upload(address, np.array(pieces, np.uint32))
        self._pieces = {experts: tables[each.pieces] for experts, each in self._repackers.items()}

    def allocate(self, sizes: Mapping[_Key, int], held: ExitStack) -> Mapping[_Key, int]:
        *starts, total = accumulate((round_up(size, 256) for size in sizes.values()), initial=0)
        held.callback(self._gpu.free, whole := self._gpu.allocate(total))
        return {key: whole + start for key, start in zip(sizes, starts, strict=True)}

    def pin(self, size: int, held: ExitStack, for_kernels: bool = False) -> tuple[int, Bytes]:
        """Numpy asks for huge pages, which the CPU reads faster than the driver's own memory."""
        gpu = self._gpu
        if for_kernels:
            held.callback(gpu.free_host, memory := gpu.allocate_host(size))
        else:
            whole = np.empty((pages := round_up(size, mmap.PAGESIZE)) + mmap.PAGESIZE, np.uint8)
            gpu.pin(memory := whole[-whole.ctypes.data % mmap.PAGESIZE :][:pages])
            held.callback(gpu.unpin, memory)
        return memory.ctypes.data, memory[:size]

    def address(self, at: int) -> int:
        return at

    def write(self, target: int, data: Bytes) -> None:
        self._gpu.upload(target, data)

    def upload_aside(self, copies: Sequence[tuple[int, int, int]]) -> Callable[[], None]:
        return partial(self._gpu.wait, self._gpu.upload_aside(copies))

    def repack(
        self,
        experts: Experts,
        count: int,
        copies: Sequence[tuple[int, int, int]],
        stored: int,
        moves: int,
        tables: Sequence[int],
    ) -> None:
        for copy in copies:
            self._gpu.upload_pinned(*copy)
        source, blocks = self._repackers[experts].source, self._repackers[experts].blocks
        words = count, moves, stored, self._pieces[experts], *tables
        self._gpu.launch((self._library[source], source, count * blocks, words))

    def mark(self) -> Callable[[], None]:
        return partial(self._gpu.wait, self._gpu.mark())
