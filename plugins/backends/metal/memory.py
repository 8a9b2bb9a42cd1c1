"""Unified memory, of which macOS lets the GPU keep only a part wired."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import mlx.core as mx

from magnitude.api import Hardware, InsufficientMemoryError, available_memory

PIECE_BYTES = 128 << 20
"""The most bytes that are expanded to floats at once, from weights or from a cache."""
REUSE_BYTES = 512 << 20
"""The freed buffers that MLX may keep for later steps."""
_WIRED_LIMIT = "max_recommended_working_set_size"


def usable_memory() -> int:
    free = available_memory() + mx.get_cache_memory()
    if not mx.metal.is_available():
        return free
    return max(min(free, int(mx.device_info(mx.gpu)[_WIRED_LIMIT]) - mx.get_active_memory()), 0)


def set_limits() -> None:
    """Wired memory cannot be paged out between steps. The system's own limit is left as it is."""
    mx.set_cache_limit(REUSE_BYTES)
    if mx.metal.is_available():
        limit = int(mx.device_info(mx.gpu)[_WIRED_LIMIT])
        mx.set_wired_limit(limit)
        # Past this MLX waits for commands to end, and free their values, before it encodes more.
        mx.set_memory_limit(limit)


def hardware() -> Sequence[Hardware]:
    if not mx.metal.is_available():
        return ()
    name = str(mx.device_info(mx.gpu)["device_name"])
    total, usable = int(mx.device_info(mx.gpu)[_WIRED_LIMIT]), usable_memory()
    return [Hardware(name=name, kind="integrated", total_bytes=total, available_bytes=usable)]


@contextmanager
def memory_errors() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        if "malloc]" not in str(error) and "Insufficient Memory" not in str(error):
            raise
        raise InsufficientMemoryError(f"not enough memory on the GPU: {error}") from error
