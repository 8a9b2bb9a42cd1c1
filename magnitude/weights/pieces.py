"""Reads weights piece by piece, for a device that repacks them itself."""

from collections import deque
from collections.abc import Iterable, Iterator

import numpy as np

from magnitude.errors import CheckpointError
from magnitude.utils.sizes import round_up
from magnitude.weights.formats import Bytes, Field
from magnitude.weights.tensor import Tensor


def row_pieces(tensor: Tensor, strip_rows: int, nbytes: int) -> Iterator[tuple[int, int]]:
    """Ranges of rows of about `nbytes`: whole matrices, or whole strips of one."""
    height, fitting = tensor.shape[-2], round_up(nbytes // tensor.row_bytes + 1, strip_rows)
    outer = max(fitting // height, 1) * height
    for first in range(0, tensor.rows, outer):
        end = min(first + outer, tensor.rows)
        yield from ((row, min(row + fitting, end)) for row in range(first, end, fitting))


def read_pieces(pieces: Iterable[tuple[Tensor, int, int]], threads: int) -> Iterator[Bytes]:
    """Each (tensor, start, stop) in order, reading only a few ahead."""
    from concurrent.futures import Future, ThreadPoolExecutor

    pending: deque[Future[Bytes]] = deque()
    with ThreadPoolExecutor(threads) as pool:
        for piece in pieces:
            pending.append(pool.submit(_read, *piece))
            if len(pending) > threads:
                yield pending.popleft().result()
        yield from (future.result() for future in pending)


def _read(tensor: Tensor, start: int, stop: int) -> Bytes:
    data = np.ascontiguousarray(tensor.read(start, stop))
    if data.nbytes != (stop - start) * tensor.row_bytes:
        raise CheckpointError(f"{tensor.name} does not have the size its shape calls for")
    return data


def field_pieces(field: Field) -> tuple[int, list[int]]:
    """A table that says where each element's bits lie, and how many words it has for each element.
    A word is a `Run`'s byte << 16 | shift << 8 | width << 4 | into, or 0."""
    each: list[list[int]] = [[] for _ in range(field.count)]
    for run in field.runs:
        for i in range(run.count):
            each[run.first + i].append(
                (run.byte + i) << 16 | run.shift << 8 | run.width << 4 | run.into
            )
    count = max(map(len, each))
    return count, [piece for own in each for piece in own + [0] * (count - len(own))]
