"""Describes a step to the kernels, checking all that they take on trust."""

from array import array
from collections.abc import Sequence

from magnitude.api import PageTable, Recurrent, Retention, Span, Window

from .pages import Pool

MAX_ROWS = 512
MAX_OUTPUTS = 64


def encode_batch(spans: Sequence[Span], pools: Sequence[Pool], token_limit: int) -> "array[int]":
    """The words that `read_batch` in kernels/pool.c reads; the first two count rows and outputs."""
    tokens: list[int] = []
    positions: list[int] = []
    output_rows: list[int] = []
    extents: list[int] = []
    tables: list[int] = []
    pages: list[int] = []
    for span in spans:
        row, count, start = len(tokens), len(span.tokens), span.start
        if not (start >= 0 and 0 <= span.outputs <= count and 0 <= span.tentative < count):
            raise ValueError("a span needs tokens, at least as many as its outputs, one certain")
        tokens += span.tokens
        positions += range(start, start + count)
        output_rows += range(row + count - span.outputs, row + count)
        extents += row, count, start, span.tentative
        for pool, table in zip(pools, span.tables, strict=True):
            if not _covers(table, pool.retention, span):
                raise ValueError("a page table does not cover its span")
            tables.append(len(pages) - table.first)
            pages += map(pool.addresses.__getitem__, table.pages)
    if not 0 < len(tokens) <= MAX_ROWS or len(output_rows) > MAX_OUTPUTS:
        raise ValueError(f"a step takes 1 to {MAX_ROWS} tokens and up to {MAX_OUTPUTS} outputs")
    if min(tokens) < 0 or max(tokens) >= token_limit:
        raise ValueError(f"token ids must be from 0 to {token_limit - 1}")
    counts = [len(tokens), len(output_rows), len(spans), len(pools)]
    return array("q", counts + tokens + positions + output_rows + extents + tables + pages)


def _covers(table: PageTable, kind: Retention, span: Span) -> bool:
    if isinstance(kind, Recurrent):
        return table.first == 0 and len(table.pages) > span.tentative
    oldest = max(span.start - kind.tokens + 1, 0) if isinstance(kind, Window) else 0
    end = (table.first + len(table.pages)) * kind.page_tokens
    return table.first * kind.page_tokens <= oldest and span.start + len(span.tokens) <= end
