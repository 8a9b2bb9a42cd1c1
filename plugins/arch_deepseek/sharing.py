"""Reads which of V4.1's layers write compressed entries, and which choose among them."""

from collections.abc import Sequence
from typing import NamedTuple

from magnitude.api import CheckpointError, Config, ops

from .settings import MAX_CHOSEN_ENTRIES, Candidates, Compression, Sharing, unsupported


class Keys(NamedTuple):
    """What a container calls the settings."""

    writers: str
    choosers: str
    candidate_layer: str
    candidate_blocks: str
    block_size: str


TRANSFORMERS = Keys(
    "kv_source_layer_ids",
    "index_source_layer_ids",
    "candidate_source_layer_id",
    "candidate_topk_blocks",
    "candidate_block_size",
)
GGUF = Keys(
    "attention.kv_source_layers",
    "attention.indexer.source_layers",
    "attention.indexer.candidate_source_layer",
    "attention.indexer.candidate_top_k_blocks",
    "attention.indexer.candidate_block_size",
)


def compression(ratio: int) -> Compression | None:
    if ratio > 2:
        raise unsupported(f"{ratio} in V4.1's compress_ratios")
    return Compression(ratio, indexed=True) if ratio else None


def read_sharing(config: Config, keys: Keys, kinds: Sequence[Compression | None]) -> Sharing:
    def layers(key: str) -> frozenset[int]:
        found = frozenset(each.count("item", least=0) for each in config.items(key))
        if odd := [index for index in found if index >= len(kinds) or not kinds[index]]:
            raise CheckpointError(f"{key} names layer {min(odd)}, which has no compressed entries")
        return found

    writers, choosers, written = layers(keys.writers), layers(keys.choosers), None
    if writers - choosers:
        raise CheckpointError(f"{keys.choosers} must include all of {keys.writers}")
    for index, kind in enumerate(kinds):
        written = kind if index in writers else written
        if kind and kind != written:
            raise CheckpointError(f"no layer of {keys.writers} writes what layer {index} reads")
    candidates = _candidates(config, keys, kinds, choosers)
    return Sharing(writers=writers, choosers=choosers, candidates=candidates)


def _candidates(
    config: Config, keys: Keys, kinds: Sequence[Compression | None], choosers: frozenset[int]
) -> Candidates | None:
    if (layer := config.count(keys.candidate_layer, default=-1, least=-1)) < 0:
        return None
    if layer not in choosers:
        raise CheckpointError(f"{keys.candidate_layer} must be one of {keys.choosers}")
    later = [index for index in choosers if index > layer]
    if odd := [index for index in later if kinds[index] != kinds[layer]]:
        raise CheckpointError(
            f"layer {min(odd)} searches the blocks of layer {layer}, so their compress_ratios "
            "must be equal"
        )
    blocks = config.count(keys.candidate_blocks, most=MAX_CHOSEN_ENTRIES)
    size = config.count(keys.block_size)
    if size not in ops.BLOCK_SIZES:
        raise unsupported(f"a {keys.block_size} of {size}")
    return Candidates(layer=layer, blocks=blocks, block_size=size) if later else None
