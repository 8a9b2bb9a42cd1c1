"""DSpark on Gemma 4's global layers. A block of masks attends to itself, and to keys and values
that each layer makes from the target's taps."""

from attrs import evolve

from magnitude.api import (
    Checkpoint,
    CheckpointError,
    Config,
    Draft,
    DraftSource,
    GraphDrafter,
    Paged,
    UnsupportedError,
    Weights,
    block_draft,
    concat,
    embed,
    linear,
    rms_norm,
    target_taps,
)

from .model import Layer, capped_logits, read_settings
from .names import Names
from .settings import GEMMA4_FAMILIES, Settings
from .tensors import Tensors

_MAX_BLOCK = 1024
# Options of other block drafters, in either container.
_FLAGS = (
    *("is_causal", "causal", "attention.causal", "use_swa"),
    *("enable_moe_block", "log_snr_conditioning"),
)
_SCALES = (
    *("output_multiplier", "logit_scale", "input_embedding_scale"),
    *("attention_value_scale", "attention.value_scale"),
)


def reads(checkpoint: Checkpoint) -> bool:
    if checkpoint.container == "gguf":
        return checkpoint.family == "dflash" and "blk.0.post_ffw_norm.weight" in checkpoint.tensors
    return checkpoint.config.get("architectures") == ["Gemma4DSparkModel"]


def build(source: DraftSource) -> Draft:
    checkpoint, weights = source.checkpoint, source.weights
    gguf = checkpoint.container == "gguf"
    prefix = "model." if "model.fc.weight" in weights else ""
    head_name = "output.weight" if gguf else "lm_head.weight"
    names, config = Names(gguf, prefix, head_name), _options(checkpoint)
    s = _settings(checkpoint, names, weights, config)
    if gguf:
        tapped = [each.count("item", least=0) - 1 for each in config.items("target_layers")]
        mask = Config(checkpoint.config).count("tokenizer.ggml.mask_token_id", least=0)
    else:
        tapped = [each.count("item", least=-1) for each in config.items("target_layer_ids")]
        mask = config.count("mask_token_id", least=0)
    if not tapped:
        raise CheckpointError(f"{checkpoint.name} names none of the target's layers")
    own_table = names["embedding"] in weights
    rows = weights.shape(names["embedding"]) if own_table else source.graph.built["logits"].shape
    taps = target_taps(
        source,
        families=GEMMA4_FAMILIES,
        width=s.width,
        vocabulary=next(iter(rows), 0),
        layers=config.count("num_target_layers", default=0, least=0),
        tapped=[index for index in tapped if index != -1],
    )
    tensors, head = Tensors(s, names, weights), taps.head
    table = tensors.table("embedding", s.width) if own_table else taps.embedding
    if names.head in weights:
        head = weights.matrix(names.head, head.rows, s.width, sensitive=True)

    embedded = embed(taps.embedding) * taps.embedding_scale
    features = concat([embedded if index == -1 else taps.layers[index] for index in tapped])
    projection = weights.matrix(f"{prefix}fc.weight", s.width, features.width)
    gain = weights.tensor(f"{'enc.output' if gguf else prefix + 'hidden'}_norm.weight", s.width)
    memory = rms_norm(linear(features, projection), gain, s.epsilon)
    layers = [Layer(s, own, tensors.layer(i), reach="span") for i, own in enumerate(s.layers)]
    context = [layer.remember(memory) for layer in layers]

    x = embed(table) * taps.embedding_scale
    for layer in layers:
        x = layer(x, {})
    return block_draft(
        weights,
        rms_norm(x, tensors.gain("final_norm", s.width), s.epsilon),
        capped_logits(s, tensors, x, head),
        context=context,
        masks=[mask] * (min(config.count("block_size", least=2), _MAX_BLOCK) - 1),
        skips_first=not config.flag("sample_from_anchor", default=True),
        prefix=prefix,
    )


def _options(checkpoint: Checkpoint) -> Config:
    if checkpoint.container == "gguf":
        return Config(checkpoint.config, "dflash.")
    Config(checkpoint.config).section("dflash_config")  # refuses anything but an object
    return Config({**checkpoint.config, **(checkpoint.config.get("dflash_config") or {})})


def _settings(checkpoint: Checkpoint, names: Names, weights: Weights, config: Config) -> Settings:
    """The config is a copy of the target's, so it has settings that these layers never use."""
    if names.gguf:
        values = {"dflash.attention.sliding_window_pattern": 1, **checkpoint.config}
        values["dflash.attention.causal"] = None
        checkpoint = evolve(checkpoint, config=values)
    else:
        values = {**checkpoint.config, "num_kv_shared_layers": 0, "text_config": None}
        checkpoint = evolve(checkpoint, family="gemma4", config=values)
    for key in _FLAGS:
        if config.flag(key, default=False):
            raise UnsupportedError(f"{key} is not supported in a Gemma DSpark")
    for key in _SCALES:
        if config.number(key, default=1) != 1:
            raise UnsupportedError(f"{key} is not supported in a Gemma DSpark")
    if "d2t" in weights:
        raise UnsupportedError("a draft_vocab_size is not supported in a Gemma DSpark")
    if config.count("markov_rank", default=0, least=0):
        weights.shape(f"{names.prefix}markov_head.markov_w1.weight")  # refuses a file without it
    s = read_settings(checkpoint, names, weights)
    if any(layer.retention != Paged() for layer in s.layers):
        raise UnsupportedError("sliding_attention is not supported in a Gemma DSpark")
    return s


DRAFTER = GraphDrafter(name="gemma-dspark", reads=reads, build=build)
