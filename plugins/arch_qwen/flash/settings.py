"""The settings that Flash-Next has beyond Qwen3.5's, from either container."""

from attrs import frozen

from magnitude.api import CheckpointError, Config, UnsupportedError, ops

from ..delta_net import MAX_HEAD_DIM
from ..hybrid import Hybrid

MAX_BLOCK = 16
MAX_BUDGET = 16384
MAX_STREAMS = 16


@frozen(kw_only=True)
class IndexSettings:
    heads: int
    head_dim: int
    block: int
    """The tokens that share a key."""
    budget: int
    """The tokens of the blocks that are chosen."""

    def __attrs_post_init__(self) -> None:
        if not 2 <= self.block <= MAX_BLOCK or self.budget > MAX_BUDGET:
            raise UnsupportedError(
                f"an indexer needs a compress ratio from 2 to {MAX_BLOCK} and a budget of at most "
                f"{MAX_BUDGET}, not {self.block} and {self.budget}"
            )
        if self.budget % self.block:
            raise CheckpointError(
                f"the indexer's budget of {self.budget} is not whole blocks of {self.block}"
            )


@frozen(kw_only=True)
class NgramSettings:
    layers: frozenset[int]
    size: int
    """The tokens of the longest n-gram."""
    heads_per_size: int
    taps: int
    eos: int

    def __attrs_post_init__(self) -> None:
        if self.size > ops.MAX_NGRAM:
            raise UnsupportedError(f"an ngram_size above {ops.MAX_NGRAM} is not supported")

    @property
    def heads(self) -> int:
        return (self.size - 1) * self.heads_per_size


@frozen(kw_only=True)
class FlashSettings:
    streams: int
    rank: int
    index: IndexSettings
    ngrams: NgramSettings | None


def read_flash_settings(base: Hybrid) -> FlashSettings:
    found = _from_gguf(base.config, base) if base.gguf else _from_transformers(base.config)
    rotated, size = 2 * len(base.rotary.frequencies), found.index.head_dim
    if not rotated <= size <= MAX_HEAD_DIM:
        raise CheckpointError(
            f"the indexer's heads must have {rotated} to {MAX_HEAD_DIM} values, not {size}"
        )
    if found.ngrams and (last := max(found.ngrams.layers)) >= base.layers:
        raise CheckpointError(f"n-grams are added to layer {last + 1} of {base.layers}")
    return found


def _from_transformers(config: Config) -> FlashSettings:
    if config.count("indexer_kv_heads") != 1:
        raise UnsupportedError("an indexer_kv_heads other than 1 is not supported")
    ngrams = None
    if layers := config.items("ple_layer_ids"):
        if not (ends := config.items("eos_token_id", length=1)):
            raise CheckpointError("the model's settings lack eos_token_id, which ends its n-grams")
        ngrams = NgramSettings(
            layers=frozenset(each.count("item") - 1 for each in layers),
            size=config.count("ngram_size", default=3, least=2),
            heads_per_size=config.count("heads_per_ngram", default=8),
            taps=config.count("ple_conv_kernel_size", default=4, least=2),
            eos=ends[0].count("item", least=0),
        )
    return FlashSettings(
        streams=config.count("hc_count", default=4, least=2, most=MAX_STREAMS),
        rank=config.count("hc_lowrank", default=320),
        index=IndexSettings(
            heads=config.count("indexer_n_heads"),
            head_dim=config.count("indexer_head_dim"),
            block=config.count("indexer_compress_ratio"),
            budget=config.count("indexer_budget"),
        ),
        ngrams=ngrams,
    )


def _from_gguf(config: Config, base: Hybrid) -> FlashSettings:
    listed = enumerate(config.items("attention.compress_ratios", length=base.layers))
    ratios = {each.count("item", least=0) for index, each in listed if not base.recurrent[index]}
    if 0 in ratios:
        raise CheckpointError(
            "attention.compress_ratios leaves a layer without its indexer, so long texts would go "
            "wrong: use another GGUF of this model, or its safetensors"
        )
    if len(ratios) != 1:
        raise UnsupportedError("attention.compress_ratios must give all attention layers one ratio")
    ngrams = None
    if layers := config.items("ple.layers"):
        if len(layers) > 1:
            raise UnsupportedError("a GGUF with more than one of ple.layers is not supported")
        ngrams = NgramSettings(
            layers=frozenset([layers[0].count("item", least=0)]),
            size=config.count("ple.ngram_size", least=2),
            heads_per_size=config.count("ple.heads_per_ngram"),
            taps=config.count("ple.conv_kernel", least=2),
            eos=config.count("ple.eos_token_id", least=0),
        )
    return FlashSettings(
        streams=config.count("hyper_connection.count", least=2, most=MAX_STREAMS),
        rank=config.count("hyper_connection.low_rank"),
        index=IndexSettings(
            heads=config.count("attention.indexer.head_count"),
            head_dim=config.count("attention.indexer.key_length"),
            block=ratios.pop(),
            budget=config.count("attention.indexer.top_k"),
        ),
        ngrams=ngrams,
    )
