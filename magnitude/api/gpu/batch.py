"""Describes a step to a GPU's kernels, checking all that they take on trust.

A batch is 32-bit words. Fields that end in `_at` count words from its start.

    rows, outputs, span_count, tokens_at
    work_at[MAX_WORK_LISTS]    one for each `Division`
    output_rows[MAX_SPANS]
    draws[MAX_SPANS]           1 / temperature or 0, top_k, top_p, min_p, fraction, biases_at,
                               biases, unused; a bias is a token and a float
    spans[MAX_SPANS]           first_row, count, start, speculative, table_at[MAX_GROUPS]

`table_at` is where page 0 would be, had it not been released.
"""

from array import array
from collections.abc import Sequence
from struct import pack_into
from typing import Protocol

from magnitude.api.gpu.split_kv import MAX_SPANS, Division
from magnitude.interfaces.executor import PagePool, PageTable, RowSampling, Span, check_spans

MAX_GROUPS = 12
MAX_WORK_LISTS = 16

_WORK_AT = 4
_OUTPUT_ROWS_AT = _WORK_AT + MAX_WORK_LISTS
_DRAWS_AT, _DRAW_WORDS = _OUTPUT_ROWS_AT + MAX_SPANS, 8
_SPANS_AT, _SPAN_WORDS = _DRAWS_AT + MAX_SPANS * _DRAW_WORDS, 4 + MAX_GROUPS
_HEADER = bytes(4 * (_SPANS_AT + MAX_SPANS * _SPAN_WORDS))


class _Pool(PagePool, Protocol):
    def table(self, pages: Sequence[int]) -> "array[int]":
        """As kernels read it, with equally many words for each page. Raises `ValueError` if one is
        not committed."""


class BatchWriter:
    def __init__(
        self, pools: Sequence[_Pool], max_rows: int, token_limit: int, vocabulary: int
    ) -> None:
        self._pools = pools
        self._max_rows = max_rows
        self._token_limit = token_limit
        self._vocabulary = vocabulary
        self._tables: dict[tuple[int, int], tuple[PageTable, array[int]]] = {}
        """Those of the last step. Most steps have the very same, and they can be long."""

    def write(
        self,
        spans: Sequence[Span],
        divisions: Sequence[Division],
        draws: Sequence[RowSampling] = (),
        chosen: int = 0,
    ) -> "array[int]":
        """`chosen` counts the tokens that the previous step chose."""
        ids = range(-chosen, self._token_limit)
        check_spans(spans, self._pools, self._max_rows, MAX_SPANS, ids)
        words = array("i", _HEADER)
        words[2], words[3] = len(spans), len(words)
        for span in spans:
            words.extend(span.tokens)
        tables, row, output = {}, 0, _OUTPUT_ROWS_AT
        for index, span in enumerate(spans):
            at, count = _SPANS_AT + index * _SPAN_WORDS, len(span.tokens)
            pack_into("4i", words, 4 * at, row, count, span.start, span.speculative)
            row += count
            for wanted in range(row - span.outputs, row):
                words[output] = wanted
                output += 1
            for group, (pool, table) in enumerate(zip(self._pools, span.tables, strict=True)):
                key = group, id(table)
                tables[key] = self._tables.get(key) or (table, pool.table(table.pages))
                pages = tables[key][1]
                words[at + 4 + group] = len(words) - table.first * (len(pages) // len(table.pages))
                words += pages
        self._tables = tables
        words[0], words[1] = row, output - _OUTPUT_ROWS_AT
        for index, division in enumerate(divisions):
            words[_WORK_AT + index] = len(words)
            words.extend(division.work(spans, len(words)))
        for index, draw in enumerate(draws):
            self._write_draw(words, _DRAWS_AT + index * _DRAW_WORDS, draw)
        return words

    def _write_draw(self, words: "array[int]", at: int, draw: RowSampling) -> None:
        inverse = 1 / draw.temperature if draw.temperature else 0
        top_k = draw.top_k if draw.top_k < self._vocabulary else 0
        rules = inverse, top_k, draw.top_p, draw.min_p, draw.fraction
        pack_into("fifffii", words, 4 * at, *rules, len(words), len(draw.biases))
        for token, amount in draw.biases.items():
            if not 0 <= token < self._vocabulary:
                raise ValueError(f"a bias is for the token {token}, which has no logit")
            words.append(token)
            words.frombytes(array("f", [amount]).tobytes())
