"""Split-KV: how attention is divided among blocks."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from magnitude.api import Span
from magnitude_plugins.backends.gpu import MAX_SPANS, SplitKV

starts = st.integers(0, 300) | st.integers(0, 300_000)
spans = st.lists(st.tuples(st.integers(1, 70), starts), min_size=1, max_size=MAX_SPANS)
retentions = st.sampled_from([(1, 0), (4, 0), (128, 0), (1, 1), (1, 1024)])


@given(spans, st.integers(1, 40), st.sampled_from([16, 128]), retentions, st.integers(1, 300))
def test_each_query_meets_its_entries_once_within_the_grid(sizes, share, tile, retention, enough):
    every, window = retention
    split_kv = SplitKV(share, tile, every, window, 0, enough)
    count, at, *rest = split_kv.work([Span([0] * n, start, 0, []) for n, start in sizes], 0)
    first_tiles, first_items = rest[:MAX_SPANS], rest[MAX_SPANS : at - 2]
    items = [rest[i : i + 4] for i in range(at - 2, len(rest), 4)]
    assert count == len(items) <= split_kv.most_items(sum(n for n, _ in sizes))
    for index, (length, start) in enumerate(sizes):
        for query in {0, length * share // 2, length * share - 1}:
            own = first_tiles[index] + query // tile
            met = items[first_items[own] : first_items[own + 1]]
            assert {(span, first) for span, first, _, _ in met} == {(index, query // tile * tile)}
            begins, ends = [item[2] for item in met], [item[3] for item in met]
            position = start + query // share
            assert begins[1:] == ends[:-1] and not any(begin % 64 for begin in begins)
            assert begins[0] <= (max(position + 1 - window, 0) if window else 0)
            assert (position + 1) // every <= ends[-1] <= (start + length) // every


@pytest.mark.parametrize("tokens", [40, 290, 320, 345, 400, 540, 700])
def test_a_short_turn_after_a_long_history_keeps_most_blocks_busy(tokens):
    blocks = 66
    count, at, *rest = SplitKV(8, 128, 1, 0, 0, blocks).work(
        [Span([0] * tokens, 184_000, 0, [])], 0
    )
    lengths = [rest[i + 3] - rest[i + 2] for i in range(at - 2, len(rest), 4)]
    assert sum(lengths) / blocks >= 0.75 * -(-count // blocks) * max(lengths)
