"""Which rows of V4.1's n-gram tables a token reads. A GGUF stores the hash's constants. For
safetensors they are derived from the settings and the tokenizer, as the publisher's code does."""

from collections.abc import Callable
from functools import cache, partial
from itertools import count, islice
from math import isqrt

import numpy as np
from attrs import frozen

from magnitude.api import Checkpoint, CheckpointError, Config, Indices, ops

from .from_transformers import text_config
from .token_classes import token_classes

MAX_HEADS = 64
_LARGEST = 2**63 - 1
_SEED_STEP = 10007


@frozen(kw_only=True, eq=False)
class NgramHash:
    """One layer's. Each length of n-gram from 2 up has some heads, and each head its own rows."""

    table: str
    head_dim: int
    classes: Callable[[], Indices]
    """For each token, the number that is hashed in its place."""
    padding: int
    """The token that stands for those before the start."""
    multipliers: Indices
    """One for each place in an n-gram, the latest first."""
    primes: Indices
    """How many rows each head has."""
    offsets: Indices

    def rows(self, ngrams: Indices) -> Indices:
        classes = self.classes()[np.where(ngrams < 0, self.padding, ngrams)]
        products = classes.astype(np.uint64) * self.multipliers.astype(np.uint64)
        by_length = np.bitwise_xor.accumulate(products, axis=1)[:, 1:]
        by_head = np.repeat(by_length, len(self.primes) // by_length.shape[1], axis=1)
        places: Indices = (by_head % self.primes.astype(np.uint64)).astype(np.int64)
        return places + self.offsets

    def check_fits(self, rows: int) -> None:
        if (needed := int((self.offsets + self.primes).max())) > rows:
            raise CheckpointError(f"{self.table} has {rows} rows, but its hash needs {needed}")


def read_hashes(checkpoint: Checkpoint, layers: int, vocabulary: int) -> dict[int, NgramHash]:
    """The hash of each layer that has a table."""
    if checkpoint.container == "gguf":
        config, key, read = (
            Config(checkpoint.config, f"{checkpoint.family}."),
            "ple.layers",
            _stored,
        )
    else:
        config, key, read = text_config(checkpoint), "engram_layer_ids", _derived
    listed = [each.count("item", least=0) for each in config.items(key)]
    if listed != sorted(set(listed)) or any(index >= layers for index in listed):
        raise CheckpointError(f"{key} must name some of the model's {layers} layers, in order")
    return read(checkpoint, config, listed, vocabulary) if listed else {}


def _stored(
    checkpoint: Checkpoint, config: Config, layers: list[int], vocabulary: int
) -> dict[int, NgramHash]:
    def numbers(key: str, *shape: int, least: int = 0, most: int = 2**31 - 1) -> Indices:
        """These are too large or too many for `Config`."""
        found, size = checkpoint.config.get(f"{checkpoint.family}.{key}"), int(np.prod(shape))
        values = found.tolist() if isinstance(found, np.ndarray) else found
        fits = isinstance(values, list) and len(values) == size
        if not (fits and all(type(n) is int and least <= n <= most for n in values or ())):
            raise CheckpointError(f"{key} must be {size} whole numbers from {least} to {most}")
        return np.array(values, np.int64).reshape(shape)

    ngram = config.count("ple.ngram_size", least=2, most=ops.MAX_NGRAM)
    heads = (ngram - 1) * config.count("ple.heads_per_ngram", most=MAX_HEADS)
    classes = numbers("engram.token_map", vocabulary)
    multipliers = numbers("ple.layer_multipliers", len(layers), ngram, most=_LARGEST)
    primes = numbers("ple.head_vocab_sizes", len(layers), heads, least=1)
    offsets = numbers("ple.head_offsets", len(layers), heads)
    return {
        layer: NgramHash(
            table="per_layer_token_embd.weight",
            head_dim=config.count("embedding_length_per_layer_input"),
            classes=lambda: classes,
            padding=config.count("engram.pad_token_id", least=0, most=vocabulary - 1),
            multipliers=multipliers[index],
            primes=primes[index],
            offsets=offsets[index],
        )
        for index, layer in enumerate(layers)
    }


def _derived(
    checkpoint: Checkpoint, config: Config, layers: list[int], vocabulary: int
) -> dict[int, NgramHash]:
    ngram = config.count("engram_max_ngram_size", least=2, most=ops.MAX_NGRAM)
    heads = (ngram - 1) * config.count("engram_n_heads", most=MAX_HEADS)
    distinct = config.count("engram_compressed_vocab_size")
    # Not until the model loads, since its graph may be built without its tokenizer.
    classes = cache(partial(token_classes, checkpoint, vocabulary, distinct))
    unused_primes = filter(_is_prime, count(config.count("engram_vocab_size", least=2)))
    hashes = {}
    for layer in layers:
        table, primes = (
            f"layers.{layer}.engram.embed.weight",
            np.array([*islice(unused_primes, heads)]),
        )
        stored = checkpoint.tensors.get(table)
        if stored and stored.shape[:1] != (primes.sum(),):
            raise CheckpointError(
                f"{table} has shape {stored.shape}, but engram_vocab_size and engram_n_heads "
                f"call for {primes.sum()} rows"
            )
        random = np.random.default_rng(_SEED_STEP * layer)
        hashes[layer] = NgramHash(
            table=table,
            head_dim=config.count("engram_head_dim"),
            classes=classes,
            padding=config.count("engram_pad_token_id", least=0, most=vocabulary - 1),
            # They are odd, and no product with a class leaves 63 bits.
            multipliers=2 * random.integers(_LARGEST // distinct // 2, size=ngram) + 1,
            primes=primes,
            offsets=primes.cumsum() - primes,
        )
    return hashes


def _is_prime(number: int) -> bool:
    return bool((number % np.arange(2, isqrt(number) + 1)).all())
