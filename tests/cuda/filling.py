from contextlib import contextmanager

from magnitude.api import InsufficientMemoryError


@contextmanager
def filled(gpu):
    """Holds all of the GPU's free memory, as another program might."""
    hogs, size = [], gpu.memory()[0]
    while size > 1 << 20:
        try:
            hogs.append(gpu.allocate(size))
        except InsufficientMemoryError:
            size //= 2
    try:
        yield
    finally:
        for address in hogs:
            gpu.free(address)
