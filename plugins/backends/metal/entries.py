"""One head's entry in a cache: words of key, words of value and, below 16 bits, a word of scales.

A latent's value is stored once, and its "key" is only the rest of it.
"""

from functools import cache
from math import gcd

import mlx.core as mx
import numpy as np
from attrs import frozen

from magnitude.api import KVCache, KVFormat, ceil_div, round_up

from .runtime import SIMD, Pairs, Runtime, Source, header, kernel_texts

CLIP_RATIOS = (1.0, 0.94, 0.88, 0.82, 0.76, 0.70)
_TINY = 1e-30


@frozen
class Part:
    size: int
    bits: int

    @property
    def words(self) -> int:
        return ceil_div(self.size, 8) * self.bits // 4

    def turned(self, heads: mx.array) -> mx.array:
        """Into or out of the basis that is stored: Hadamard's, on blocks of a power of two."""
        block = self.size & -self.size
        if self.bits == 16 or block < 2:
            return heads
        return mx.hadamard_transform(heads.reshape(-1, block)).reshape(heads.shape)

    def encoded(self, x: mx.array) -> tuple[mx.array, mx.array]:
        """[n, size] -> its words, and a bfloat16 scale in the upper half of a word."""
        scale = mx.zeros((x.shape[0], 1), mx.uint32)
        if not self.size:
            return scale[:, :0], scale
        peak = mx.maximum(mx.abs(x).max(-1, keepdims=True), _TINY)
        if self.bits == 16:
            codes = x.astype(mx.float16)
        elif self.bits == 8:
            scale = ((peak / 127).view(mx.uint32) + 0xFFFF) >> 16 << 16
            codes = mx.round(x / scale.view(mx.float32)).astype(mx.int8)
        else:
            # Levels -7.5 to 7.5. Clipping the largest values spaces the rest more finely.
            gains = 7.5 / (peak * mx.array(CLIP_RATIOS)[:, None, None])
            tries = mx.clip(mx.floor(x * gains), -8, 7) + 0.5
            along = (tries * x).sum(-1, keepdims=True)
            best = mx.argmax(along * along / (tries * tries).sum(-1, keepdims=True), 0, True)
            codes = (mx.take_along_axis(tries, best, 0).squeeze(0) + 7.5).astype(mx.uint8)
            along = mx.maximum(mx.take_along_axis(along, best, 0).squeeze(0), _TINY)
            exact = (x * x).sum(-1, keepdims=True) / along
            scale = (exact.view(mx.uint32) + 0x8000) >> 16 << 16
        codes = mx.pad(codes, [(0, 0), (0, -self.size % 8)]) if self.size % 8 else codes
        if self.bits == 4:
            codes = codes[:, ::2] | codes[:, 1::2] << 4
        return codes.view(mx.uint32), scale

    def decoded(self, words: mx.array, scale: mx.array) -> mx.array:
        if not self.size:
            return words.astype(mx.float32)
        if self.bits == 16:
            return words.view(mx.float16).astype(mx.float32)[..., : self.size]
        # MLX reads unsigned codes in groups of 32 or more, in one pass.
        length = round_up(self.size, 32)
        codes, zero = (
            (words ^ mx.array(0x80808080, mx.uint32), 128) if self.bits == 8 else (words, 7.5)
        )
        if missing := length * self.bits // 32 - self.words:
            codes = mx.pad(codes, [*[(0, 0)] * (codes.ndim - 1), (0, missing)])
        group = gcd(length, 128)
        shape = *codes.shape[:-1], length // group
        factors = mx.broadcast_to(scale, shape), mx.broadcast_to(scale * -zero, shape)
        return mx.dequantize(codes, *factors, group, self.bits)[..., : self.size]


@frozen
class Entry:
    key: Part
    value: Part
    latent: bool

    @property
    def words(self) -> int:
        return self.key.words + self.value.words + (self.key.bits < 16)

    @property
    def key_size(self) -> int:
        """That of a whole key, or of a query."""
        return self.key.size + self.latent * self.value.size

    def header(self, **constants: int) -> str:
        constants |= {"LATENT": self.latent, "ENTRY_WORDS": self.words}
        for name, part in (("KEY", self.key), ("VALUE", self.value)):
            sizes = {"SIZE": part.size, "BITS": part.bits, "WORDS": part.words}
            constants |= {f"{name}_{what}": number for what, number in sizes.items()}
        return header(constants, kernel_texts()["entry.h"])

    def turned(self, heads: mx.array) -> mx.array:
        """Whole keys or queries, in the stored basis."""
        if not self.latent:
            return self.key.turned(heads)
        if not (self.key.size and self.value.size):
            return (self.key if self.key.size else self.value).turned(heads)
        value, rest = mx.split(heads, [self.value.size], -1)
        return mx.concatenate([self.value.turned(value), self.key.turned(rest)], -1)

    def encoded(self, keys: mx.array, values: mx.array) -> mx.array:
        """Encodes rotated heads, as the twin of `encode.metal`. A latent passes its keys twice."""
        if self.latent:
            keys, values = keys[:, self.value.size :], keys[:, : self.value.size]
        (key, key_scale), (value, value_scale) = self.key.encoded(keys), self.value.encoded(values)
        scales = [key_scale | value_scale >> 16] if self.key.bits < 16 else []
        return mx.concatenate([key, value, *scales], -1)

    def decoded(self, words: mx.array) -> tuple[mx.array, mx.array]:
        """Whole keys, and values, still turned."""
        middle, scales = self.key.words, words[..., -1:]
        keys = self.key.decoded(words[..., :middle], (scales >> 16 << 16).view(mx.float32))
        stored = words[..., middle : middle + self.value.words]
        values = self.value.decoded(stored, (scales << 16).view(mx.float32))
        if self.latent:
            keys = mx.concatenate([part for part in (values, keys) if part.size], -1)
        return keys, values

    def sample(self, count: int, seed: int = 0) -> tuple[mx.array, mx.array]:
        random = np.random.default_rng(seed)
        keys = mx.array(random.standard_normal((count, self.key_size), np.float32))
        values = mx.array(random.standard_normal((count, self.value.size), np.float32))
        return keys, keys if self.latent else values


def entry_of(state: KVCache, kv: KVFormat) -> Entry:
    key = Part(state.key_dim - state.latent * state.value_dim, kv.key_bits)
    return Entry(key, Part(state.value_dim, kv.value_bits_in(state)), state.latent)


@cache
def _encode_source(entry: Entry) -> Source:
    return Source("encode", entry.header(), ("keys", "values"), ("out",))


def encode(runtime: Runtime, entry: Entry, keys: mx.array, values: mx.array | None) -> mx.array:
    """[heads, size] each -> [heads, words]."""
    source = _encode_source(entry)

    def kernel(keys: mx.array, values: mx.array) -> mx.array:
        shape, grid = (keys.shape[0], entry.words), (SIMD, keys.shape[0], 1)
        return runtime.launch(source, [keys, values], [shape], grid, (SIMD, 4, 1), mx.uint32)[0]

    def samples() -> Pairs:
        sample = entry.sample(9)
        results = (entry.decoded(each(*sample)) for each in (kernel, entry.encoded))
        got, expected = (mx.concatenate(list(parts), -1) for parts in results)
        yield got, expected

    keys = entry.turned(keys)
    values = keys if values is None else entry.value.turned(values)
    # A value on the edge between two levels may round either way.
    return (kernel if runtime.trusts(source, samples, 1e-2) else entry.encoded)(keys, values)
