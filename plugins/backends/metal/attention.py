"""Attention over pages: a kernel on stored entries for short spans, MLX's own for long ones."""

from collections.abc import Iterator, Mapping, Sequence
from functools import cache

import mlx.core as mx
import numpy as np
from attrs import evolve, frozen

from magnitude.api import PAGE_ENTRIES, Choice, ceil_div

from .entries import Entry
from .memory import PIECE_BYTES
from .runtime import SIMD, Pairs, Runtime, Source

NOTHING = -1e30
_HIDDEN = 3e38
"""Finite, since a compiled step has its constants printed into Metal source."""
_FUSED_SIZES = (64, 80, 128)
"""Heads for which MLX's attention is known to keep no matrix of scores."""
_MOST_SPLITS = 128
_ENOUGH_SIMDGROUPS = 4096
_REGISTERS = 72
_MERGE = Source("merge", "", ("parts",), ("mixed", "log_totals"))
Mixed = tuple[mx.array, mx.array]
"""[rows, heads, value size] still turned, and [rows, heads, 1] logs of the softmax's total."""


@frozen(eq=False)
class Sight:
    """What some rows see. Entry n of row r is in the slot `table[origins[r] + n // 64]`."""

    entry: Entry
    heads: int
    cache: mx.array
    """[slots * heads * 64, words]"""
    table: mx.array
    origins: mx.array
    begins: mx.array
    ends: mx.array
    chosen: mx.array | None = None

    def of(self, rows: slice) -> "Sight":
        chosen = None if self.chosen is None else self.chosen[rows]
        limits = {name: getattr(self, name)[rows] for name in ("origins", "begins", "ends")}
        return evolve(self, chosen=chosen, **limits)

    def pages(self, part: range, heads: slice = slice(None)) -> mx.array:
        """A copy of the entries in that part of the table: [heads, entries, words]."""
        slots = self.table[part.start : part.stop] * self.heads
        wanted = slots + mx.arange(self.heads, dtype=mx.uint32)[heads, None]
        pages = self.cache.reshape(-1, PAGE_ENTRIES, self.entry.words)[wanted]
        return mx.flatten(pages, 1, 2)

    def blocks(
        self, part: range, floats: int, done: Sequence[mx.array]
    ) -> Iterator[tuple[mx.array, mx.array, mx.array]]:
        """Yields keys, values and who sees them for rows of one span, in blocks that stay small
        though each entry needs `floats` more. A block is not begun before the last of `done`."""
        floats += 2 * self.heads * (self.entry.key.size + self.entry.value.size)
        step = max(PIECE_BYTES // (4 * PAGE_ENTRIES * floats), 1)
        for start in range(0, len(part), step):
            block = part[start : start + step]
            first = (block.start - self.origins[0]) * PAGE_ENTRIES
            numbers = first + mx.arange(len(block) * PAGE_ENTRIES)
            visible = (self.begins[:, None] <= numbers) & (numbers < self.ends[:, None])
            if self.chosen is not None:
                places = mx.clip(self.chosen.astype(mx.int32) - first + 1, 0, numbers.size + 1)
                marks = mx.zeros((visible.shape[0], numbers.size + 2), mx.bool_)
                visible &= mx.put_along_axis(marks, places, mx.array(True), 1)[:, 1:-1]
            sight = evolve(self, table=mx.depends(self.table, done[-1])) if done else self
            # Entries that were never written may hold anything, and zero times NaN is not zero.
            words = mx.where(visible.any(0)[:, None], sight.pages(block), 0)
            yield *self.entry.decoded(words), visible


def attend_in_blocks(sight: Sight, part: range, queries: mx.array, scale: float) -> Mixed:
    """One span's attention in plain ops: the twin of `attend.metal`."""
    rows, heads, size = queries.shape
    grouped = (queries * scale).swapaxes(0, 1).reshape(sight.heads, -1, size)
    peak, total, sums = mx.array(NOTHING), mx.array(0.0), list[mx.array]()
    for keys, values, visible in sight.blocks(part, 2 * rows * heads, sums):
        scores = (grouped @ keys.swapaxes(1, 2)).reshape(heads, rows, -1)
        scores = mx.where(visible, scores, -_HIDDEN).reshape(sight.heads, -1, visible.shape[1])
        before, peak = peak, mx.maximum(peak, scores.max(-1, keepdims=True))
        weights, kept = mx.exp(scores - peak), mx.exp(before - peak)
        total = total * kept + weights.sum(-1, keepdims=True)
        sums.append(sums[-1] * kept + weights @ values if sums else weights @ values)
    mixed = sums[-1] / mx.maximum(total, 1e-30)
    log_total = mx.maximum(peak + mx.log(total), NOTHING)
    return (
        mixed.reshape(heads, rows, -1).swapaxes(0, 1),
        log_total.reshape(heads, rows, 1).swapaxes(0, 1),
    )


def attend_fused(
    sight: Sight, part: range, queries: mx.array, scale: float, seen: range, window: int | None
) -> mx.array | None:
    """Causal attention by MLX, to the entries `seen` of that part of the table, a few cache heads
    at a time. None if even one would take too much memory."""
    (rows, heads, size), entry = queries.shape, sight.entry
    share = heads // sight.heads
    floats = size + entry.value.size
    if size != entry.value.size or size not in _FUSED_SIZES:
        floats += rows * share
    step = 2 * PIECE_BYTES // (4 * floats * len(seen))
    if not step:
        return None
    mask: str | mx.array = "causal"
    if window and window < len(seen):
        ago = mx.arange(len(seen) - rows, len(seen))[:, None] - mx.arange(len(seen))
        mask = (ago >= 0) & (ago < window)
    results: list[mx.array] = []
    for first in range(0, sight.heads, step):
        if results:
            sight = evolve(sight, table=mx.depends(sight.table, results[-1]))
        words = sight.pages(part, slice(first, first + step))[None, :, seen.start : seen.stop]
        own = queries[None, :, first * share : (first + step) * share].swapaxes(1, 2)
        keys, values = entry.decoded(words)
        mixed = mx.fast.scaled_dot_product_attention(own, keys, values, scale=scale, mask=mask)
        results.append(mixed[0].swapaxes(0, 1))
    return mx.concatenate(results, 1)


def top_entries(
    sight: Sight, part: range, queries: mx.array, weights: mx.array, count: int
) -> mx.array:
    """Computes `ops.TopEntries` for one span."""
    rows, heads, size = queries.shape
    pieces: list[mx.array] = []
    for keys, _, visible in sight.blocks(part, 2 * rows * heads, pieces):
        products = (queries.reshape(-1, size) @ keys[0].T).reshape(rows, heads, -1)
        scores = (mx.maximum(products, 0) * weights[..., None]).sum(1)
        pieces.append(mx.where(visible, -scores, _HIDDEN))
    best = mx.argsort(mx.concatenate(pieces, -1), -1)[:, :count].astype(mx.int32)
    numbers = best + (part.start - sight.origins[0]) * PAGE_ENTRIES
    visible = (sight.begins[:, None] <= numbers) & (numbers < sight.ends[:, None])
    found = mx.where(visible, numbers, -1).astype(mx.float32)
    return mx.pad(found, [(0, 0), (0, count - found.shape[1])], constant_values=-1)


def parameters(entry: Entry, share: int) -> Mapping[str, Sequence[int]]:
    """By default a SIMD group takes as many query heads as its registers hold."""
    key, value = (4 * ceil_div(part.size, 128) for part in (entry.key, entry.value))
    most = max(_REGISTERS // (key + value * (1 + entry.latent) + 4), 1)
    divisors = [heads for heads in range(min(share, 8), 0, -1) if share % heads == 0]
    return {
        "heads": sorted(divisors, key=lambda heads: heads > most),
        "entries": (64, 128, 32, 256),
        "simdgroups": (2, 1, 4),
    }


@cache
def _source(entry: Entry, heads: int, share: int, tile: int, scale: float, sparse: bool) -> Source:
    text = entry.header(CACHE_HEADS=heads, SHARE=share, HEADS=tile, SPARSE=sparse)
    inputs = "queries", "cache", "table", "origins", "begins", "ends", *["chosen"] * sparse
    return Source("attend", f"{text}#define SCORE_SCALE {float(scale)!r}f\n", inputs, ("parts",))


def attend_stored(
    runtime: Runtime, sight: Sight, queries: mx.array, scale: float, longest: int, choice: Choice
) -> Mixed | None:
    """Rows of any spans, each seeing up to `longest` entries. None without the kernel."""
    entry, heads, sparse = sight.entry, queries.shape[1], sight.chosen is not None
    space = parameters(entry, heads // sight.heads)
    launch = {**{name: values[0] for name, values in space.items()}, **choice}
    source = _source(entry, sight.heads, heads // sight.heads, launch["heads"], scale, sparse)

    def kernel(sight: Sight, queries: mx.array, longest: int) -> Mixed:
        rows, tiles, size = queries.shape[0], heads // launch["heads"], entry.value.size
        wanted = ceil_div(longest, launch["entries"])
        splits = max(min(wanted, _MOST_SPLITS, _ENOUGH_SIMDGROUPS // (rows * tiles)), 1)
        inputs = [queries, sight.cache, sight.table, sight.origins, sight.begins, sight.ends]
        inputs += [] if sight.chosen is None else [sight.chosen]
        grid, group = (SIMD, tiles, rows * splits), (SIMD, launch["simdgroups"], 1)
        parts = runtime.launch(source, inputs, [(rows * heads, splits, size + 2)], grid, group)
        shapes = (rows, heads, size), (rows, heads, 1)
        mixed, logs = runtime.launch(_MERGE, parts, shapes, (size, rows * heads, 1), (64, 1, 1))
        return mixed, logs

    def samples() -> Pairs:
        # Of two sizes, since MLX passes short arrays in another address space.
        for rows, pages in ((1, 8), (8, 2)):
            sample, asked = sample_sight(entry, sight.heads, heads, rows, pages, sparse)
            asked = asked * (asked.shape[-1] ** -0.5 / (abs(scale) or 1))
            twin = attend_in_blocks(sample, range(pages), asked, scale)
            yield from zip(kernel(sample, asked, 128), twin, strict=True)

    return kernel(sight, queries, longest) if runtime.trusts(source, samples) else None


def sample_sight(
    entry: Entry, cache_heads: int, heads: int, rows: int, pages: int, sparse: bool
) -> tuple[Sight, mx.array]:
    """A random cache in shuffled pages, and queries for the last rows of one span."""
    random, per_page = np.random.default_rng(0), cache_heads * PAGE_ENTRIES
    stored = entry.encoded(*entry.sample(pages * per_page))
    cache = mx.concatenate([mx.zeros((per_page, entry.words), mx.uint32), stored])
    table = mx.array(np.resize(1 + random.permutation(pages), max(pages, 8)).astype(np.uint32))
    ends = mx.arange(rows) + (pages + 1) * PAGE_ENTRIES - rows - 2
    picked = [random.permutation((pages + 2) * PAGE_ENTRIES)[:70] - 1 for _ in range(rows)]
    chosen = mx.array(np.array(picked, np.float32)) if sparse else None
    origins, begins = mx.full(rows, -1, mx.int32), mx.full(rows, PAGE_ENTRIES + 3, mx.int32)
    queries = entry.sample(rows * heads, seed=1)[0].reshape(rows, heads, -1)
    return Sight(entry, cache_heads, cache, table, origins, begins, ends, chosen), queries
