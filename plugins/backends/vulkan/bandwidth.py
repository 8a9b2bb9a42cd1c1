"""Measures how fast the GPU reads its memory."""

from .driver import Gpu
from .library import Library
from .recording import Call, record, seconds
from .source import Kernel

_CELLS = 8
_MOST_BYTES = 1 << 30


def measure_bandwidth(gpu: Gpu, library: Library) -> float:
    kernel = Kernel("bandwidth", gpu.chip)
    kernel.point(DATA="data")
    kernel.define(CELLS=_CELLS)
    pipeline, block_bytes = library[kernel.finish(lambda _: 0).source], 16 * _CELLS * kernel.threads
    most = _MOST_BYTES if gpu.chip.discrete else _MOST_BYTES // 4
    blocks = max(min(gpu.adapter.available_memory(gpu.taken) // 2, most) // block_bytes, 1)
    peak = gpu.peak_bytes
    with gpu.borrowed(blocks * block_bytes) as data:
        with gpu.once() as commands:  # untouched memory may all be one page of zeros
            commands.fill(data)
        recorded = record(gpu, [Call(pipeline, (0, data.address), range(blocks), 0, True)])
        fastest = min(seconds(gpu, recorded) for _ in range(5))
        gpu.discard(*recorded)
    gpu.peak_bytes = peak  # this buffer is no part of running a model
    return blocks * block_bytes / fastest
