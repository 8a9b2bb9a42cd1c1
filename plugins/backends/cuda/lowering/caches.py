"""Writing a cache, and choosing from it."""

from collections.abc import Collection, Hashable, Iterator

from magnitude.api import (
    PAGE_ENTRIES,
    Choice,
    KVCache,
    Rotary,
    Value,
    fusion,
    ops,
    round_up,
)

from ...gpu import Buffer, input_of
from ..layout import Entries
from ..source import BLOCK, Code, KernelWriter, call, instance, struct
from .context import BATCH, PART, ROW, Context, CudaGridOp, CudaRowOp, KernelOp
from .rows import POSITION, rotation
from .wide import MOST_RANKED, RANKING_THREADS, ranking_bytes

_SELECTING_BYTES = 4 * (2048 + 32 + 4)
"""The shared memory of `select_largest`."""


def store(context: Context, node: fusion.Store) -> CudaRowOp:
    cache, code = node.cache, Entries(node.cache, context.kv).code

    def slot(kernel: KernelWriter) -> Code:
        return call(instance("slot_of", code), BATCH, ROW, context.pages(kernel, cache))

    return CudaRowOp(
        code=lambda kernel, places, slot: call(
            instance("store", code),
            PART,
            slot,
            places[0],
            places[-1],
            rotation(kernel, node.rotary, Code(f"{slot}.position"), node.offsets),
        ),
        header="heads",
        early=slot,
        inputs=[input_of(value) for value in (node.keys, node.values) if value],
        far_writes=[cache],
        segments=cache.heads,
    )


def encode_queries(
    context: Context,
    cache: KVCache,
    queries: Value,
    factor: float,
    rotary: Rotary | None = None,
    offsets: Value | None = None,
) -> tuple[CudaRowOp, Buffer]:
    entries, heads = Entries(cache, context.kv), queries.width // cache.key_dim
    encoded = context.buffer(heads * entries.query_bytes)
    function = instance("encode_queries", entries.code, heads)
    row_op = CudaRowOp(
        code=lambda kernel, places, at: call(
            function,
            PART,
            kernel.address(encoded),
            ROW,
            *places,
            factor,
            rotation(kernel, rotary, at, offsets),
        ),
        header="heads",
        early=lambda _: POSITION,
        inputs=[input_of(queries)],
        far_writes=[encoded],
        segments=heads,
    )
    return row_op, encoded


def top_entries(context: Context, value: Value, op: ops.TopEntries) -> Iterator[KernelOp]:
    source, weights, _, *blocks = value.inputs
    entries = Entries(op.cache, context.kv)
    row_op, queries = encode_queries(context, op.cache, source, 1.0)
    yield row_op
    few_tokens = context.rows <= 16 and op.count <= MOST_RANKED
    parts = context.chip.multiprocessors if few_tokens else 1
    candidates = context.buffer(8 * op.count * parts) if parts > 1 else None
    search = struct("Search", block=op.block, within=op.within, listed=sum(b.width for b in blocks))
    unusual = [search] if op.block > 1 or op.within else []

    def write(kernel: KernelWriter, choice: Choice, unsettled: Collection[Hashable]) -> None:
        kernel.threads = 2 * PAGE_ENTRIES
        room = 1 << (op.count + max(op.count, PAGE_ENTRIES) - 1).bit_length()
        sizes = weights.width, op.count, room, parts
        function = instance("top_entries", entries.code, *sizes, *unusual)
        result = None if candidates else value
        places = map(kernel.address, (queries, weights, candidates, result, *blocks))
        staged = round_up(weights.width, 16) * entries.query_bytes
        staged += 2 * PAGE_ENTRIES * (entries.entry_bytes + 16)
        kernel.section(
            "top_entries",
            lambda rows: rows * parts,
            call(function, BLOCK, BATCH, context.pages(kernel, op.cache), *places),
            shared_bytes=staged + ranking_bytes(room),
        )

    def join(kernel: KernelWriter, choice: Choice, unsettled: Collection[Hashable]) -> None:
        kernel.threads = RANKING_THREADS
        function = instance("join_entries", entries.code, op.count, parts, *unusual)
        code = call(function, BLOCK, BATCH, kernel.address(candidates), kernel.address(value))
        kernel.section("top_entries", lambda rows: rows, code, shared_bytes=_SELECTING_BYTES)

    reads = queries, weights, op.cache, *blocks
    yield CudaGridOp(kind="rank_entries", write=write, reads=reads, writes=[candidates or value])
    if candidates:
        yield CudaGridOp(kind="join_ranks", write=join, reads=[candidates], writes=[value])
