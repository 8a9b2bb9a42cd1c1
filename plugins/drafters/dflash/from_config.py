"""Reads config.json in its three packagings: z-lab's and SpecForge's, with `dflash_config`;
DeepSpec's, with every key at the top; and that of speculators."""

from collections.abc import Mapping
from fnmatch import fnmatchcase
from typing import Any

from magnitude.api import (
    Checkpoint,
    CheckpointError,
    Config,
    Paged,
    Rotary,
    Window,
    scaled_rotary,
)

from . import names
from .settings import LIMIT, LayerKind, Refinements, Settings, refuse

_CLASSES = ("DFlashDraftModel", "DFlash2DraftModel", "DSparkDraftModel", "Qwen3DSparkModel")
_OTHER_BACKBONES = ("gemma", "deepseek")
_CHOICES: Mapping[str, tuple[object, ...]] = {
    "attention_mode": ("gqa", "mha"),
    "attention_sink_bias": (False,),
    "attention_value_scale": (1,),
    "enable_qwen35_gated_q_proj": (False,),
    "hidden_act": ("silu", "swish"),
    "log_snr_conditioning": (False,),
    "markov_head_type": ("vanilla", "gated", "rnn"),
    "projector_type": ("dspark",),
    "speculators_model_type": ("dflash", "dflash2", "dspark"),
    "swa_window_size": (0,),
    "use_swa": (False,),
}
"""The values that are implemented, besides null."""
_NESTED_KEYS = (
    *_CHOICES,
    *("block_size", "mask_token_id", "target_layer_ids", "num_target_layers", "sample_from_anchor"),
    *("causal", "is_causal", "rope_is_neox_style", "draft_vocab_size"),
    *("input_embedding_scale", "output_multiplier", "final_logit_softcapping"),
    *("conv_kernel_size", "conv_group_size", "selector_rank", "selector_top_k"),
    *("markov_rank", "enable_confidence_head", "confidence_head_with_markov"),
    *("*_alpha", "*loss*", "num_anchors"),  # These only steer training.
)


def reads(checkpoint: Checkpoint) -> bool:
    config = Config(checkpoint.config)
    if "speculators_model_type" in config:
        return True
    classes = [item.text("item") for item in config.items("architectures")]
    marked = "dflash_config" in config or any(name in _CLASSES for name in classes)
    return marked and not checkpoint.family.startswith(_OTHER_BACKBONES)


def read(checkpoint: Checkpoint) -> Settings:
    top = Config(checkpoint.config)
    backbone, nested = (
        _object(checkpoint, k) for k in ("transformer_layer_config", "dflash_config")
    )
    values = {**checkpoint.config, **backbone, **nested}
    config = Config(values)
    _refuse_options(checkpoint, values, nested)
    _require_tensors(checkpoint, config)

    speculators = "speculators_model_type" in top
    classes = [item.text("item") for item in top.items("architectures")]
    dspark = "projector_type" in config or any("DSpark" in name for name in classes)
    if "aux_hidden_state_layer_ids" in config:
        # These count the embedding as 0, where `target_layer_ids` counts it as -1.
        taps = [i.count("item", least=0) - 1 for i in config.items("aux_hidden_state_layer_ids")]
    else:
        taps = [item.count("item", least=-1) for item in config.items("target_layer_ids")]
    hidden_size, heads = config.count("hidden_size"), config.count("num_attention_heads")
    if config.count("target_hidden_size", default=hidden_size) != hidden_size:
        refuse(checkpoint, "a target_hidden_size other than its own")
    # speculators trains without the target's own scale of embeddings, such as Gemma's.
    scaled = speculators or "input_embedding_scale" in config
    return Settings(
        names=names.SAFETENSORS,
        hidden_size=hidden_size,
        intermediate_size=config.count("intermediate_size"),
        heads=heads,
        kv_heads=config.count("num_key_value_heads", default=heads),
        eps=config.positive("rms_norm_eps", default=1e-6),
        rotary=_rotary(checkpoint, config, hidden_size // heads, dspark or speculators),
        layers=_layers(checkpoint, config),
        block=config.count("block_size", default=16, least=2, most=LIMIT),
        mask=config.count("mask_token_id", least=0),
        skips_first=not config.flag("sample_from_anchor", default=dspark and not speculators),
        taps=tuple(taps),
        target_layers=config.count("num_target_layers") if "num_target_layers" in config else None,
        vocab_size=config.count("vocab_size"),
        embedding_scale=config.positive("input_embedding_scale", default=1) if scaled else None,
        logit_scale=config.positive("output_multiplier", default=1),
        softcap=max(config.number("final_logit_softcapping", default=0), 0),
        refinements=Refinements.read(config),
    )


def _object(checkpoint: Checkpoint, key: str) -> dict[str, Any]:
    Config(checkpoint.config).section(key)
    values = checkpoint.config.get(key) or {}
    return {name: value for name, value in values.items() if value is not None}


def _refuse_options(
    checkpoint: Checkpoint, values: Mapping[str, Any], nested: Mapping[str, Any]
) -> None:
    for key, choices in _CHOICES.items():
        if values.get(key) not in (None, *choices):
            refuse(checkpoint, f"{key} {values[key]!r:.80}")
    for key, value in nested.items():
        if value and not any(fnmatchcase(key, known) for known in _NESTED_KEYS):
            refuse(checkpoint, f"{key!r:.80} in dflash_config")
    if any(file.with_name("mask_embedding.pt").exists() for file in checkpoint.files):
        refuse(checkpoint, "mask_embedding.pt")


def _require_tensors(checkpoint: Checkpoint, config: Config) -> None:
    """Requires the optional tensors that the config names: one missing would just worsen drafts."""
    markov = config.count("markov_rank", default=0, least=0) > 0
    kind = config.text("markov_head_type", default="vanilla")
    vocabulary = config.count("vocab_size")
    needed = {
        "markov_head.markov_w1.weight": markov,
        "markov_head.gate_proj.weight": markov and kind == "gated",
        "markov_head.joint_proj.weight": markov and kind == "rnn",
        "confidence_head.proj.weight": config.flag("enable_confidence_head", default=False),
        "d2t": config.count("draft_vocab_size", default=vocabulary) < vocabulary,
    }
    if config.flag("attention_bias", default=False):
        layers = range(config.count("num_hidden_layers", most=LIMIT))
        needed |= {f"layers.{i}.self_attn.{x}_proj.bias": True for i in layers for x in "qkvo"}
    for name in needed:
        if needed[name] and name not in checkpoint.tensors:
            raise CheckpointError(f"{checkpoint.name} lacks the tensor {name}")


def _rotary(checkpoint: Checkpoint, config: Config, head_dim: int, inherited: bool) -> Rotary:
    """With `inherited`, the trainer copied the target's settings, and ignored a partial factor."""
    head_dim = config.count("head_dim", default=head_dim, most=LIMIT)
    scaling = config.section("rope_scaling", "rope_parameters")
    if scaling.sections():
        refuse(checkpoint, "rope_parameters for each type of layer")
    holders = (scaling, config.section("rope_parameters"), config)
    if not inherited and any(h.number("partial_rotary_factor", default=1) != 1 for h in holders):
        refuse(checkpoint, "partial_rotary_factor")
    base = next((h for h in holders if "rope_theta" in h), config).positive("rope_theta")
    adjacent = not config.flag("rope_is_neox_style", default=True)
    return scaled_rotary(head_dim, head_dim, base, scaling, adjacent)


def _layers(checkpoint: Checkpoint, config: Config) -> tuple[LayerKind, ...]:
    count = config.count("num_hidden_layers", most=LIMIT)
    windowed = "sliding_window" in config and config.flag("use_sliding_window", default=True)
    second = config.text("speculators_model_type", default="") == "dflash2"
    causal = not config.flag("sliding_window_non_causal", default=second)
    known = {
        "full_attention": LayerKind(Paged(), config.flag("is_causal", "causal", default=False)),
        "sliding_attention": LayerKind(
            Window(config.count("sliding_window")) if windowed else Paged(),
            config.flag("is_causal", "causal", default=causal),
        ),
    }
    kinds = [kind.text("item") for kind in config.items("layer_types", length=count)]
    if unknown := set(kinds) - known.keys():
        refuse(checkpoint, f"the layer type {min(unknown)!r:.80}")
    full = config.count("max_window_layers", default=count, least=0) if windowed else count
    kinds = kinds or ["full_attention" if i < full else "sliding_attention" for i in range(count)]
    return tuple(known[kind] for kind in kinds)
