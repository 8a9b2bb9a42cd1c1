"""Streams a graph's weights from their files into the layout that the kernels read."""

from concurrent.futures import ThreadPoolExecutor

from magnitude.api import Bytes, CheckpointError, Graph, Tensor, ops, progress

from .layout import pack_source, tiles_across
from .library import Libraries
from .memory import allocate, round_up

# Small enough that a piece is still in the processor's cache when it is repacked.
PIECE_BYTES = 512 << 10


def matrices(graph: Graph) -> list[Tensor]:
    found = (v.op.tensors[0] for v in graph.values if isinstance(v.op, ops.Embed | ops.Linear))
    return list(dict.fromkeys(found))


def pack_matrices(
    tensors: list[Tensor], libraries: Libraries, lanes: int, threads: int
) -> dict[Tensor, Bytes]:
    packers = {format: libraries[pack_source(format)] for format in {t.format for t in tensors}}
    strip_bytes = {
        t: packers[t.format].call("tile_bytes") * tiles_across(t.format, t.columns) for t in tensors
    }
    sizes = {t: round_up(round_up(t.rows, lanes) // lanes * strip_bytes[t], 64) for t in tensors}
    unused = allocate(sum(sizes.values()))
    packed = {}
    for tensor, size in sizes.items():
        packed[tensor], unused = unused[:size], unused[size:]

    def pack(tensor: Tensor) -> int:
        function = packers[tensor.format].function("pack", 5)
        step = round_up(PIECE_BYTES // tensor.row_bytes + 1, lanes)
        for start in range(0, tensor.rows, step):
            count = min(step, tensor.rows - start)
            rows = tensor.read(start, start + count).ravel()
            if rows.nbytes != count * tensor.row_bytes:
                raise CheckpointError(f"{tensor.name} does not have the size its shape calls for")
            tiles = packed[tensor][start // lanes * strip_bytes[tensor] :]
            function(tiles.ctypes.data, rows.ctypes.data, count, tensor.row_bytes, tensor.columns)
        return tensor.nbytes

    total = sum(tensor.nbytes for tensor in tensors)
    with progress("Loading weights", total) as advance, ThreadPoolExecutor(threads) as pool:
        for done in pool.map(pack, tensors):
            advance(done)
    return packed
