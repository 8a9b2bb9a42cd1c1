"""Measures how fast the threads can read memory."""

import time
from array import array
from itertools import product

from magnitude.api import Bytes

from .compiler import Source
from .library import Libraries
from .memory import HUGE_PAGE, allocate
from .program import Launch, Program, ThreadPool

LEAST_BYTES = 256 << 20
MOST_BYTES = 1 << 30


def reading(data: Bytes, streams: int = 1, near: int = 0, prefetch: int = 4096) -> Launch:
    source = Source.of("bandwidth", STREAMS=streams, NEAR=near)
    return Launch(source, {"data": data, "bytes": len(data), "prefetch": prefetch})


def measure_bandwidth(libraries: Libraries, threads: int, resident: Bytes | None) -> float:
    """Reads `resident` memory if that is large enough to defeat the caches, to take no more."""
    if resident is not None and len(resident) >= LEAST_BYTES:
        # Its ends are padding, which was never touched.
        data = resident[HUGE_PAGE:][: min((len(resident) >> 20 << 20) - 2 * HUGE_PAGE, MOST_BYTES)]
    else:
        data = allocate(LEAST_BYTES)
        data.fill(1)
    pool, fastest = ThreadPool(libraries, threads), float("inf")
    launches = [reading(data, *way) for way in product((1, 2, 4), (0, 1), (1024, 4096, 8192))]
    libraries.load((launch.source for launch in launches), quiet=True)
    for launch in launches:
        program = Program([launch], libraries, pool)
        for _ in range(2):
            start = time.perf_counter()
            program.run(array("q", [0, 0, 0, 0]))
            fastest = min(fastest, time.perf_counter() - start)
    return len(data) / fastest
