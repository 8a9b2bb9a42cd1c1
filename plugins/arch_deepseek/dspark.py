"""The DSpark of V4 and V4.1. A block of masks passes through a few uncompressed layers, its
*stages*, and attends to itself and to a window of entries that each makes from the target's taps.
"""

from collections.abc import Sequence
from itertools import count, takewhile

import numpy as np
from attrs import evolve

from magnitude.api import (
    Checkpoint,
    CheckpointError,
    Config,
    Draft,
    DraftSource,
    GraphDrafter,
    KVCache,
    Tensor,
    Value,
    Window,
    as_value,
    attention,
    block_draft,
    cache_write,
    concat,
    embed,
    less,
    linear,
    position,
    previous,
    rms_norm,
    rope,
    target_taps,
)

from . import compressed, from_gguf, from_transformers
from .hyper_connections import HyperConnections
from .model import V4_FAMILIES, V41_FAMILIES, streams_layer
from .settings import CompressedAttention, Settings, unsupported
from .tensors import Tensors

MAX_BLOCK = 32
MAX_WINDOW = 4096


def build(source: DraftSource) -> Draft:
    checkpoint, weights = source.checkpoint, source.weights
    gguf = checkpoint.container == "gguf"
    s, block, mask, tapped = (_from_gguf if gguf else _from_transformers)(source)
    s, shape = s.for_drafter(), s.attention
    assert isinstance(shape, CompressedAttention)
    if not tapped:
        raise CheckpointError(f"{checkpoint.name} names none of the target's layers for DSpark")
    if shape.window > MAX_WINDOW:
        raise unsupported(f"DSpark with a window of more than {MAX_WINDOW} tokens")
    families = V41_FAMILIES if shape.sharing else V4_FAMILIES
    taps = target_taps(
        source, families=families, width=s.hidden_size, vocabulary=s.vocab_size, tapped=tapped
    )
    model = Tensors.of(checkpoint, weights, s.eps)
    # No setting counts the stages: num_nextn_predict_layers may say 1.
    numbered = map(model.layer if gguf else model.stage, count())
    stages = [next(numbered), *takewhile(lambda stage: "attn_norm" in stage, numbered)]
    first, last = (model, model) if gguf else (stages[0], stages[-1])
    table = "embed" if shape.sharing else "markov_w1"
    markov = "markov_w1.weight" if gguf else f"{last.prefix}markov_head.{table}.weight"
    weights.shape(markov)  # refuses a missing head, or last stage

    features = concat([taps.layers[index] for index in tapped])
    memory = first.norm(first.linear(features, "fc", s.hidden_size), "enc.output_norm")
    connections = HyperConnections(shape.streams)
    streams, earlier = connections.spread(embed(taps.embedding)), _earlier(shape.window, block)
    context: list[Value] = []
    for stage in stages:
        own = _BlockAttention(stage, s.hidden_size, shape, earlier)
        context += own.remember(memory)
        streams = streams_layer(streams, stage, s, connections, 0, own.attend)
    hidden = connections.merge(streams, last)  # the confidence head takes it before the norm
    logits = linear(last.norm(hidden, "output_norm"), taps.head)
    masks = [mask] * (block - 1)
    return block_draft(weights, hidden, logits, context=context, masks=masks, prefix=last.prefix)


def _earlier(window: int, block: int) -> Value:
    """The entries from `window` before the block up to a row's own, and negative numbers."""
    row = as_value(0)
    for _ in range(block - 1):
        row = previous(row + 1)
    distances, here = Tensor.constant("distances", np.arange(1, window + block)), position()
    return here - distances - less(row + window, distances) * here


class _BlockAttention:
    """Every row sees the same window, whereas a cache's starts from each row's own position. So
    earlier entries are listed, and a second cache, with a window of 1, gives the block's others."""

    def __init__(self, layer: Tensors, width: int, s: CompressedAttention, earlier: Value) -> None:
        if "attn_compressor_kv" in layer:
            raise unsupported("a DSpark stage with a compressor")
        size = s.head_dim
        self._shape, self._earlier = s, earlier
        self._rotary = compressed.at_end(s.window_rotary, size)
        self._projection = layer.matrix("attn_kv", size, width, True)
        self._gain, self._eps = layer.tensor("attn_kv_a_norm", size), layer.eps
        self._caches = [KVCache(1, size, size, Window(n), True) for n in (earlier.width + 1, 1)]

    def remember(self, x: Value) -> list[Value]:
        entry = rms_norm(linear(x, self._projection), self._gain, self._eps)
        return [cache_write(rope(entry, self._rotary), None, cache) for cache in self._caches]

    def attend(self, x: Value, layer: Tensors) -> Value:
        (_, queries), rotary = compressed.make_queries(x, layer, self._shape), self._rotary
        behind, ahead = self.remember(x)
        parts = [
            attention(rope(queries, rotary), behind, entries=self._earlier, log_total=True),
            attention(rope(queries, rotary), ahead, reach="span", log_total=True),
        ]
        return compressed.output(parts, layer, self._shape, rotary, x.width)


_Options = tuple[Settings, int, int, Sequence[int]]
"""The settings, the block's size, the mask and the tapped layers."""


def _from_transformers(source: DraftSource) -> _Options:
    config = from_transformers.text_config(source.checkpoint)
    s = from_transformers.read_settings(source.checkpoint)
    if s.experts:
        experts = config.count("dspark_n_routed_experts", default=s.experts.count)
        active = config.count("dspark_num_experts_per_tok", default=s.experts.top_k)
        s = evolve(s, experts=evolve(s.experts, count=experts, top_k=active))
    # V4 names layers for their output, and V4.1 for their input.
    back = int(source.checkpoint.family == from_transformers.V41)
    return (
        s,
        config.count("dspark_block_size", least=2, most=MAX_BLOCK),
        config.count("dspark_noise_token_id", least=0),
        [each.count("item", least=back) - back for each in config.items("dspark_target_layer_ids")],
    )


def _from_gguf(source: DraftSource) -> _Options:
    """The file has its target's kind of settings under another name, and no token table."""
    checkpoint = source.checkpoint
    config, markov = Config(checkpoint.config, "dflash."), "markov_w1.weight"
    single_pass = config.flag("hyper_connection.single_pass", default=False)
    family = from_gguf.V41 if single_pass else from_gguf.V4
    renamed = {key.replace("dflash.", f"{family}.", 1): v for key, v in checkpoint.config.items()}
    for key, usual in (("sample_from_anchor", True), ("attention.causal", False)):
        if config.flag(key, default=usual) != usual:
            raise unsupported(f"DSpark with {key} {not usual}")
    sized = checkpoint.tensors.get(markov) or source.graph.built["logits"]
    vocabulary = next(iter(sized.shape), 0)
    return (
        from_gguf.read_settings(evolve(checkpoint, family=family, config=renamed), vocabulary),
        config.count("block_size", least=2, most=MAX_BLOCK),
        Config(checkpoint.config).count("tokenizer.ggml.mask_token_id", least=0),
        [each.count("item") - 1 for each in config.items("target_layers")],
    )


def _is_embedded(checkpoint: Checkpoint) -> bool:
    return checkpoint.family in (from_transformers.V4, from_transformers.V41) and any(
        name.endswith("mtp.0.main_proj.weight") for name in checkpoint.tensors
    )


def _is_file(checkpoint: Checkpoint) -> bool:
    return checkpoint.family == "dflash" and "dflash.hyper_connection.count" in checkpoint.config


DRAFTERS = (
    GraphDrafter(name="deepseek-dspark", reads=_is_embedded, build=build, own_head=True),
    GraphDrafter(name="deepseek-dspark-file", reads=_is_file, build=build),
)
