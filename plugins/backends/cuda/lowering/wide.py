"""The primitives that would leave one warp with a whole vocabulary (kernels/wide.cuh)."""

from collections.abc import Collection, Hashable

from magnitude.api import Choice, Value, ceil_div, ops, round_up

from ...gpu import input_of
from ..source import BLOCK, Code, KernelWriter, call, instance, member
from .context import LIGHT, PART, ROW, Context, CudaGridOp, CudaRowOp, KernelOp, Place

RANKING_THREADS = 1024
MOST_RANKED = 4096
_CHUNK = 256
_LONGEST_RANKED_BY_A_WARP = 1024
_LONGEST_IN_A_CHAIN = 16384


def ranking_room(count: int) -> int:
    """Places for `Ranking::rank`, which offers four keys for each thread at once."""
    return 1 << (count + 4 * RANKING_THREADS - 1).bit_length()


def ranking_bytes(room: int) -> int:
    return 8 * room + 16


def kernel_ops(context: Context, value: Value) -> list[KernelOp]:
    """The ops for a primitive on a very wide row, or none if an ordinary row op will do."""
    if not value.inputs or isinstance(value.inputs[0].op, ops.Constant):
        return []
    source = value.inputs[0]
    match value.op:
        case ops.TopK(outer) if (
            source.width > outer * _LONGEST_RANKED_BY_A_WARP and value.width <= outer * MOST_RANKED
        ):
            return _top_k(context, value, outer)
        case ops.Reduce(name, (outer, size, 1)) if size > _LONGEST_IN_A_CHAIN:
            chunks = ceil_div(size, _CHUNK)
            partial = context.buffer(4 * outer * chunks)
            which = member("Operation", "add" if name == "sum" else "maximum")
            first = instance("reduce_chunks", which, size, _CHUNK)
            second = instance("reduce_chunks", which, chunks, round_up(chunks, 32))
            return [
                _by_chunks(first, value, outer, chunks, source, partial),
                _by_chunks(second, value, outer, 1, partial, value),
            ]
        case ops.Gather(outer) if source.width > outer * _LONGEST_IN_A_CHAIN:
            return [_gather(value, outer)]
    return []


def _arrays(value: Value, outer: int) -> Code:
    return Code(f"batch.{'outputs' if value.selected else 'rows'} * {outer:d}")


def _by_chunks(
    function: Code, value: Value, outer: int, chunks: int, source: Place, output: Place
) -> CudaGridOp:
    def write(kernel: KernelWriter, choice: Choice, unsettled: Collection[Hashable]) -> None:
        code = call(function, BLOCK, _arrays(value, outer), *map(kernel.address, (source, output)))
        kernel.section(
            "wide", lambda rows: ceil_div(32 * rows * outer * chunks, kernel.threads), code
        )

    return CudaGridOp(kind=LIGHT, write=write, reads=[source], writes=[output], shares_kernel=True)


def _top_k(context: Context, value: Value, outer: int) -> list[KernelOp]:
    (source,) = value.inputs
    size, count = source.width // outer, value.width // outer
    chunks, room = ceil_div(size, _CHUNK), ranking_room(count)
    bests = context.buffer(8 * outer * chunks)

    def write(kernel: KernelWriter, choice: Choice, unsettled: Collection[Hashable]) -> None:
        kernel.threads = RANKING_THREADS
        function = instance("wide_top_k", size, _CHUNK, count, room)
        places = map(kernel.address, (source, bests, value))
        kernel.section(
            "wide",
            lambda rows: rows * outer,
            call(function, BLOCK, _arrays(value, outer), *places),
            shared_bytes=ranking_bytes(room) + 4 * min(count, chunks),
        )

    return [
        _by_chunks(instance("best_of_chunks", size, _CHUNK), value, outer, chunks, source, bests),
        CudaGridOp(kind="rank", write=write, reads=[source, bests], writes=[value]),
    ]


def _gather(value: Value, outer: int) -> CudaRowOp:
    """The gather stays out of the chain that makes its source, or each block would repeat it."""
    source, indices = value.inputs
    function = instance("gather", outer, source.width // outer, value.width // outer)
    row_of = instance("row_of", source.width)
    return CudaRowOp(
        code=lambda kernel, places, _: call(
            function, PART, places[0], call(row_of, kernel.address(source), ROW), places[1]
        ),
        inputs=[input_of(indices)],
        far_reads=[source],
        output=value,
        width=value.width,
        segments=outer,
    )
