"""The reference cache. It holds float32, rounded to what the chosen format could store."""

from collections.abc import Sequence

import torch
from torch import Tensor

from magnitude.api import PAGE_ENTRIES, KVCache, PageTable, Retention

CLIP_RATIOS = (1.0, 0.94, 0.88, 0.82, 0.76, 0.70)


def page_floats(caches: Sequence[KVCache]) -> int:
    return sum(PAGE_ENTRIES * c.heads * (c.key_dim + c.value_dim) for c in caches)


class Pool:
    def __init__(self, retention: Retention, caches: Sequence[KVCache]) -> None:
        self.retention = retention
        self.page_bytes = 4 * page_floats(caches)
        self._starts = {cache: page_floats(caches[:index]) for index, cache in enumerate(caches)}
        self._pages: dict[int, Tensor] = {}

    def commit(self, page: int) -> None:
        # Reading an entry that was never written spoils the result visibly.
        self._pages[page] = torch.full((self.page_bytes // 4,), torch.nan)

    def release(self, page: int) -> None:
        del self._pages[page]

    def copy(self, source: int, target: int) -> None:
        self._pages[target].copy_(self._pages[source])

    def read(self, page: int) -> bytes:
        return self._pages[page].numpy().tobytes()

    def write(self, page: int, data: bytes) -> None:
        self._pages[page].copy_(torch.frombuffer(bytearray(data), dtype=torch.float32))

    def store(self, cache: KVCache, table: PageTable, start: int, entries: Tensor) -> None:
        """`entries` is [tokens, heads, key then value]."""
        for position, entry in enumerate(entries, start):
            page = table.pages[position // PAGE_ENTRIES - table.first]
            self._layer(cache, page)[position % PAGE_ENTRIES] = entry

    def load(self, cache: KVCache, table: PageTable, start: int, stop: int) -> Tensor:
        entries = torch.cat([self._layer(cache, page) for page in table.pages])
        held_from = table.first * PAGE_ENTRIES
        return entries[torch.arange(start, stop) - held_from]

    def _layer(self, cache: KVCache, page: int) -> Tensor:
        floats = self._pages[page].narrow(0, self._starts[cache], page_floats([cache]))
        return floats.view(PAGE_ENTRIES, cache.heads, -1)


def rounded(heads: Tensor, bits: int) -> Tensor:
    """What a cache of `bits` gives back for [..., head]. Scales are bfloat16."""
    if bits >= 16:
        return heads.half().float() if bits == 16 else heads
    x = hadamard(heads)
    peak = x.abs().amax(-1, keepdim=True).clamp(min=1e-30)
    if bits == 8:
        rounded_up = ((peak / 127).view(torch.int32) + 0xFFFF) & ~0xFFFF
        scale = rounded_up.view(torch.float32)
        return hadamard((x / scale).round() * scale)
    # Levels -7.5 to 7.5. Clipping the largest values spaces the rest more finely.
    tries = [(x * (7.5 / (peak * ratio))).floor().clamp(-8, 7) + 0.5 for ratio in CLIP_RATIOS]
    options = torch.stack(tries)
    fit = (options * x).sum(-1, keepdim=True) ** 2 / options.square().sum(-1, keepdim=True)
    levels = options.take_along_dim(fit.argmax(0, keepdim=True), 0)[0]
    # This scale keeps each head's component along itself, so that errors average out over tokens.
    along = (x * levels).sum(-1, keepdim=True).clamp(min=1e-30)
    scale = x.square().sum(-1, keepdim=True) / along
    return hadamard(levels * scale.bfloat16().float())


def hadamard(heads: Tensor) -> Tensor:
    """An orthogonal transform, its own inverse, on the largest power-of-two blocks of a head."""
    block = heads.shape[-1] & -heads.shape[-1]
    matrix = torch.ones(1, 1)
    while len(matrix) < block:
        matrix = torch.kron(torch.tensor([[1.0, 1.0], [1.0, -1.0]]), matrix)
    return (heads.reshape(-1, block) @ matrix).view(heads.shape) / block**0.5
