"""Attention: a row op that encodes the queries, a grid op over the cache, and a merge."""

from collections.abc import Callable, Collection, Hashable, Iterator
from math import e, log2

from attrs import frozen

from magnitude.api import PAGE_ENTRIES, Choice, ceil_div, fusion, round_up

from ...gpu import Buffer, Space, SplitKV, default_choice
from ..chip import Chip
from ..layout import Entries
from ..source import BLOCK, KernelWriter, call, instance, struct
from .caches import encode_queries
from .context import BATCH, PART, ROW, Context, CudaGridOp, CudaRowOp, KernelOp

_DECODING_ROOM = 156 << 10
"""Shared memory for all of a multiprocessor's blocks, beside the kernels that they overlap."""
_MBARRIER_BYTES = 32
"""For four stages."""
_WIDEST = 256
"""The values of a head that one warp has registers for."""
_WIDEST_IN_PAIRS = 80
"""Those with which two blocks of wgmma attention share a multiprocessor's registers."""


@frozen(kw_only=True)
class _Block:
    """A block's size, and the fields of its `Attending` (kernels/attention_item.cuh)."""

    threads: int
    shared_bytes: int
    entry_warps: int = 1
    value_warps: int
    entries: int = PAGE_ENTRIES
    stages: int
    wgmma: bool = False


@frozen(kw_only=True)
class _Tiling:
    tile: int
    together: int
    """The blocks that share a multiprocessor."""
    space: Space
    block: Callable[[Choice], _Block]


def attend(context: Context, node: fusion.Attend) -> Iterator[KernelOp]:
    cache, chip = node.op.cache, context.chip
    entries, share = Entries(cache, context.kv), node.queries.width // (cache.heads * cache.key_dim)
    factor = node.op.scale * log2(e)
    row_op, queries = encode_queries(
        context, cache, node.queries, factor, node.rotary, node.offsets
    )
    yield row_op

    chosen = node.entries.width if node.entries else 0
    listed_bytes = 4 * round_up(chosen, PAGE_ENTRIES)
    # The queries of a tile see the same entries, so sparse attention has only one token's.
    most_queries = round_up(share, 16) if chosen else 128
    tiling = _by_warps(context, entries, 16 if context.uses_gemv else most_queries, listed_bytes)
    if chip.has_wgmma and factor > 0:
        tiling = _with_wgmma(tiling, chip, entries, listed_bytes)
    enough = max(tiling.together * chip.multiprocessors // cache.heads, 1)
    mask = node.op.reach, bool(node.op.bidirectional)
    split_kv = SplitKV(share, tiling.tile, cache.every, entries.window, chosen, enough, *mask)
    tiles = struct("SplitKV", share=share, stride=split_kv.stride, tile=tiling.tile)
    work_list = context.work_list(split_kv)
    most = split_kv.most_items(context.rows)
    partials = Buffer(4 * most * cache.heads * tiling.tile * entries.partial_floats)
    offers_bulk = chip.has_pdl and context.uses_gemv and not chosen

    def write(kernel: KernelWriter, choice: Choice, unsettled: Collection[Hashable]) -> None:
        block = tiling.block(choice)
        kernel.threads, name = block.threads, "wgmma_attention" if block.wgmma else "attention"
        kernel.blocks_together = tiling.together if block.wgmma else 1
        shape = struct(
            "Attending",
            entry_warps=block.entry_warps,
            value_warps=block.value_warps,
            entries=block.entries,
            stages=block.stages,
            chosen=chosen,
            causal=node.op.reach == "causal",
            bidirectional=split_kv.bidirectional,
            first=node.op.first,
            bulk=bool(choice.get("bulk")),
        )
        places = map(kernel.address, (queries, node.entries, partials))
        function = instance(name, entries.code, tiles, shape)
        kernel.section(
            name,
            lambda rows: split_kv.most_items(rows) * cache.heads,
            call(function, BLOCK, BATCH, work_list, context.pages(kernel, cache), *places),
            shared_bytes=block.shared_bytes,
        )

    yield CudaGridOp(
        kind="attend",
        write=write,
        reads=[queries, cache, *filter(None, [node.entries])],
        writes=[partials],
        label=f"{cache.heads}x{cache.key_dim}",
        space={**tiling.space, **({"bulk": (1, 0)} if offers_bulk else {})},
    )
    merge = instance("merge", entries.code, tiles, node.op.log_total)
    yield CudaRowOp(
        code=lambda kernel, places, claim: call(
            merge, PART, places[0], claim, kernel.address(partials), places[1]
        ),
        header="heads",
        early=lambda _: call(instance("claim_of", tiles), BATCH, ROW, work_list),
        far_reads=[partials],
        output=node.output,
        width=node.output.width,
        segments=cache.heads * share,
        scratch=16 * entries.partial_floats,
    )


def _by_warps(context: Context, entries: Entries, most_queries: int, listed_bytes: int) -> _Tiling:
    """For kernels/attention.cuh. With only 16 queries, the warps divide the entries instead."""
    chip, value_warps = context.chip, ceil_div(entries.partial_floats - 4, _WIDEST)
    staged, few = entries.entry_bytes + 16, most_queries == 16
    # Eight warps fill a multiprocessor's registers. Few queries have work for four on each value.
    together = 2 if few and value_warps == 1 else 1
    room = min(chip.shared_bytes, _DECODING_ROOM) if few else chip.shared_bytes
    room = room // together - listed_bytes - _MBARRIER_BYTES
    query_warps = 1
    if few:
        warps = _decoding_warps(chip, entries, value_warps, together, room)
    else:
        warps = {"entry_warps": (1,), "value_warps": (value_warps,)}
        while (
            2 * query_warps * value_warps <= 8
            and 32 * (query_warps * entries.query_bytes + staged) <= room
            and 16 * query_warps < most_queries
        ):
            query_warps *= 2
    query_bytes = 16 * query_warps * entries.query_bytes

    def block(choice: Choice) -> _Block:
        chosen_warps = {**default_choice(warps), **choice}
        entry_warps = chosen_warps["entry_warps"]
        value_warps = min(chosen_warps["value_warps"], 8 // entry_warps)
        # More warps than the default take the room of the multiprocessor's other block.
        left = room * entry_warps // warps["entry_warps"][0] - query_bytes
        each = min(choice["entries"], PAGE_ENTRIES // entry_warps)
        while each > 16 and 2 * each * entry_warps * staged > left:
            each //= 2
        stage_bytes = each * entry_warps * staged
        stages = max(min(choice["stages"], left // stage_bytes), 2)
        joining_bytes = 32 * entry_warps * entries.partial_floats if entry_warps > 1 else 0
        staging_bytes = query_bytes + stages * stage_bytes + listed_bytes + _MBARRIER_BYTES
        return _Block(
            threads=32 * query_warps * entry_warps * value_warps,
            shared_bytes=max(staging_bytes, joining_bytes),
            entry_warps=entry_warps,
            value_warps=value_warps,
            entries=each,
            stages=stages,
        )

    space = {name: counts for name, counts in warps.items() if len(counts) > 1}
    space |= {"stages": (3, 4, 2), "entries": (16,) if few else (64, 32)}
    return _Tiling(tile=16 * query_warps, together=together, space=space, block=block)


def _with_wgmma(plain: _Tiling, chip: Chip, entries: Entries, listed_bytes: int) -> _Tiling:
    """Adds kernels/wgmma_attention.cuh as the default, if it takes such tiles and has room."""
    values = entries.partial_floats - 4
    value_warps = ceil_div(values, _WIDEST)
    together = 2 if values <= _WIDEST_IN_PAIRS else 1
    # Each warpgroup takes values 16 at a time, so unconverted ones may be read past their stage.
    read = 2 * PAGE_ENTRIES * round_up(values, 16 * value_warps)
    extra = read if entries.quantized else max(read - entries.head_bytes, 0)
    fixed = plain.tile * entries.query_bytes + extra + listed_bytes
    most_stages = (chip.shared_bytes // together - 1024 - fixed) // entries.head_bytes
    least_stages = 2 if entries.quantized else 3
    if plain.tile * value_warps != 128 or value_warps > 2 or most_stages < least_stages:
        return plain

    def block(choice: Choice) -> _Block:
        if not choice["wgmma"]:
            return plain.block(choice)
        stages = min(choice["stages"] + least_stages - 2, most_stages)
        return _Block(
            threads=256,
            shared_bytes=fixed + stages * entries.head_bytes,
            value_warps=value_warps,
            stages=stages,
            wgmma=True,
        )

    space = {"wgmma": (1, 0), **plain.space}
    return _Tiling(tile=plain.tile, together=together, space=space, block=block)


def _decoding_warps(
    chip: Chip, entries: Entries, value_warps: int, together: int, room: int
) -> Space:
    """How many warps divide the entries, and how many the values, which takes `value_warps` at
    least. `together` blocks share a multiprocessor, each with `room` bytes of its shared memory."""

    def fits(entry_warps: int, room: int) -> bool:
        two_stages = 2 * 16 * entry_warps * (entries.entry_bytes + 16)
        return entry_warps * value_warps <= 8 and two_stages + 16 * entries.query_bytes <= room

    entry_warps = next((count for count in (4, 2) if fits(count, room)), 1)
    if chip.shared_bytes >= _DECODING_ROOM:
        return {"entry_warps": (entry_warps,), "value_warps": (value_warps,)}
    # Warps that divide the values need no more room, so they make up for those that do not fit.
    # Each repeats the scores, though, so the default only doubles them.
    short = together * entry_warps * value_warps < 8
    factors = (2, 1, 4) if short else (1, 2)
    most = min(8 // entry_warps, entries.value_bytes // 32)
    alone = together > 1 and entry_warps < 4 and fits(2 * entry_warps, together * room)
    return {
        "entry_warps": (entry_warps, 2 * entry_warps) if alone else (entry_warps,),
        "value_warps": tuple(n * value_warps for n in factors if n == 1 or n * value_warps <= most),
    }
