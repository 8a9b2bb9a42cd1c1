"""Memory straight from the system: zeroed, touched lazily, and returned when dropped."""

import mmap
import sys
from contextlib import suppress

import numpy as np

from magnitude.api import Bytes, Floats, InsufficientMemoryError, size_text

HUGE_PAGE = 2 << 20


def allocate(size: int) -> Bytes:
    """Large blocks get huge pages where the system allows, which makes reading them faster."""
    slack = HUGE_PAGE if size >= HUGE_PAGE else 0
    try:
        if sys.platform == "win32":
            block = mmap.mmap(-1, max(size, 1) + slack)
        else:
            block = mmap.mmap(-1, max(size, 1) + slack, flags=mmap.MAP_PRIVATE)
    except (OSError, OverflowError) as error:
        raise InsufficientMemoryError(f"the system refused {size_text(size)} of memory") from error
    whole = np.frombuffer(block, np.uint8)
    start = -whole.ctypes.data % slack if slack else 0
    if slack and sys.platform == "linux":
        with suppress(OSError):  # a kernel built without huge pages
            block.madvise(mmap.MADV_HUGEPAGE, start, size // HUGE_PAGE * HUGE_PAGE)
    return whole[start : start + size]


def allocate_floats(rows: int, columns: int) -> Floats:
    return allocate(4 * rows * columns).view(np.float32).reshape(rows, columns)
