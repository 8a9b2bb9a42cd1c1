"""Reads a graph's weights from their files into the layout that the kernels read."""

from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor

from magnitude.api import Bytes, CheckpointError, Graph, Tensor, ops, progress, round_up

from .layout import pack_source, tiles_across
from .library import Libraries
from .memory import allocate

# Small enough that a piece is still in the CPU's cache when it is repacked.
PIECE_BYTES = 512 << 10
JOB_BYTES = 32 << 20


def sort_tensors(graph: Graph) -> tuple[list[Tensor], list[Tensor]]:
    """The tensors that are packed at once, and those that are kept as floats."""
    packed: list[Tensor] = []
    floats: list[Tensor] = []
    for op in (value.op for value in graph.all_values):
        count = int(isinstance(op, ops.Embed | ops.Linear))
        packed += op.tensors[:count]
        floats += op.tensors[count:]
    packed = [tensor for tensor in packed if tensor not in graph.offloaded]
    return list(dict.fromkeys(packed)), list(dict.fromkeys(floats))


class Packer:
    """Each matrix of a stack is padded to whole strips."""

    def __init__(self, tensor: Tensor, libraries: Libraries, lanes: int) -> None:
        library = libraries[pack_source(tensor.format)]
        self._pack = library.function("pack", 5)
        self._tensor, self._lanes, self._rows = tensor, lanes, tensor.shape[-2]
        self._strip_bytes = library.call("tile_bytes") * tiles_across(tensor.format, tensor.columns)
        self._strips = round_up(self._rows, lanes) // lanes
        self._piece_rows = round_up(PIECE_BYTES // tensor.row_bytes + 1, lanes)
        self.matrix_bytes = self._strips * self._strip_bytes
        self.nbytes = round_up(tensor.rows // self._rows * self.matrix_bytes, 64)

    def jobs(self) -> Iterator[list[tuple[int, int]]]:
        """Lists of pieces, each a (matrix, first row)."""
        starts = range(0, self._rows, self._piece_rows)
        pieces = [(m, start) for m in range(self._tensor.rows // self._rows) for start in starts]
        size = JOB_BYTES // PIECE_BYTES
        return (pieces[first : first + size] for first in range(0, len(pieces), size))

    def pack(self, pieces: Iterable[tuple[int, int]], packed: Bytes) -> int:
        """Returns the bytes read."""
        return sum(self._piece(m, start, packed[m * self.matrix_bytes :]) for m, start in pieces)

    def pack_matrix(self, matrix: int, tiles: Bytes) -> None:
        for start in range(0, self._rows, self._piece_rows):
            self._piece(matrix, start, tiles)

    def _piece(self, matrix: int, start: int, tiles: Bytes) -> int:
        tensor = self._tensor
        first, count = matrix * self._rows + start, min(self._piece_rows, self._rows - start)
        rows = tensor.read(first, first + count).ravel()
        if rows.nbytes != count * tensor.row_bytes:
            raise CheckpointError(f"{tensor.name} does not have the size its shape calls for")
        strip = tiles[start // self._lanes * self._strip_bytes :]
        self._pack(strip.ctypes.data, rows.ctypes.data, count, tensor.row_bytes, tensor.columns)
        return rows.nbytes


def pack_matrices(
    tensors: list[Tensor], libraries: Libraries, lanes: int, threads: int
) -> tuple[Bytes, dict[Tensor, Bytes]]:
    """One block of memory, and each tensor's part of it."""
    packers = {tensor: Packer(tensor, libraries, lanes) for tensor in tensors}
    whole = unused = allocate(sum(packer.nbytes for packer in packers.values()))
    packed = {}
    for tensor, packer in packers.items():
        packed[tensor], unused = unused[: packer.nbytes], unused[packer.nbytes :]
    jobs = [(tensor, pieces) for tensor, packer in packers.items() for pieces in packer.jobs()]
    total = sum(tensor.nbytes for tensor in tensors)
    with progress("Loading weights", total) as advance, ThreadPoolExecutor(threads) as pool:
        for done in pool.map(lambda job: packers[job[0]].pack(job[1], packed[job[0]]), jobs):
            advance(done)
    return whole, packed
