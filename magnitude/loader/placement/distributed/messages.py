"""What both ends of a link must write and read alike."""

import zlib
from collections.abc import Sequence
from importlib.metadata import version
from typing import Any

from magnitude.graph.graph import Graph
from magnitude.interfaces.executor import PageTable, Span
from magnitude.utils.storage import digest


def signature(graph: Graph) -> str:
    """Equal on machines with the same release, options and kind of model."""
    tensors = [(tensor.shape, tensor.format.name) for tensor in graph.tensors]
    values = [(type(value.op).__name__, value.width) for value in graph.all_values]
    return digest(version("magnitude-engine"), tensors, values)


def sample(graph: Graph) -> str:
    """Tells one fine-tune from another, by the first row of each tensor."""
    return digest(*(zlib.crc32(tensor.read(0, 1).tobytes()) for tensor in graph.tensors))


def counts(values: Sequence[Any], length: int | None = None) -> list[int]:
    """Raises `ValueError` for anything but whole numbers from 0."""
    if length not in (None, len(values)) or any(type(v) is not int or v < 0 for v in values):
        raise ValueError("expected a list of counts")
    return [*values]


def write_spans(spans: Sequence[Span]) -> list[Any]:
    return [
        [[*map(int, s.tokens)], s.start, [[[*t.pages], t.first] for t in s.tables], s.speculative]
        for s in spans
    ]


def read_spans(written: Sequence[Any]) -> list[Span]:
    """Without outputs, which only the last segment has."""
    spans = []
    for tokens, start, tables, speculative in written:
        counts([start, speculative, *(first for _, first in tables)])
        own = [PageTable(pages, first) for pages, first in tables]
        spans.append(Span(counts(tokens), start, 0, own, speculative))
    return spans
