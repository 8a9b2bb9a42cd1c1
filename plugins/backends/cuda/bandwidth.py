"""Measures how fast the GPU reads its memory."""

from .driver import Gpu
from .library import Library
from .source import Source

_THREADS = 256
_BLOCK_BYTES = 8 * 16 * _THREADS
_MOST_BYTES = 2 << 30
SOURCE = Source(
    "read_memory",
    f"""constexpr int THREADS = {_THREADS};
#include "bandwidth.cuh"
struct Arguments {{ Address data; }};
KERNEL(THREADS, 1) read_memory(const Arguments a) {{ read_all(a.data, a.data); }}
""",
    _THREADS,
)


def measure_bandwidth(gpu: Gpu, library: Library) -> float:
    blocks = min(gpu.memory()[0] // 2, _MOST_BYTES) // _BLOCK_BYTES
    peak, data = gpu.peak_bytes, gpu.allocate(blocks * _BLOCK_BYTES)
    try:
        call = library[SOURCE], SOURCE, blocks, [data]
        return blocks * _BLOCK_BYTES / min(gpu.seconds(lambda: gpu.launch(call)) for _ in range(5))
    finally:
        gpu.free(data)
        gpu.peak_bytes = peak  # this buffer is no part of running a model
