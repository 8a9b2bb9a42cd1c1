"""Reads llama.cpp's architecture `dflash`, which stands for all three methods."""

from collections.abc import Sized

from magnitude.api import Checkpoint, Config, Paged, Window, gguf_rotary

from . import names
from .settings import LIMIT, LayerKind, Refinements, Settings, refuse

_UNSUPPORTED = (
    "attention.kv_lora_rank",
    "attention.rope_pattern",
    "attention.scale",
    "expert_count",
)


def reads(checkpoint: Checkpoint) -> bool:
    """DeepSeek's and Gemma's layers are left to the plugins of those families."""
    return (
        checkpoint.family == "dflash"
        and "dflash.hyper_connection.count" not in checkpoint.config
        and "blk.0.post_ffw_norm.weight" not in checkpoint.tensors
    )


def read(checkpoint: Checkpoint) -> Settings:
    config = Config(checkpoint.config, "dflash.")
    _refuse_options(checkpoint, config)
    hidden_size, heads = config.count("embedding_length"), config.count("attention.head_count")
    head_dim = config.count("attention.key_length", default=hidden_size // heads, most=LIMIT)
    dspark = "sample_from_anchor" in config or "markov_w1.weight" in checkpoint.tensors
    # DSpark's trainer copies a partial rotation from the target's settings, and ignores it.
    if not dspark and config.count("rope.dimension_count", default=head_dim) != head_dim:
        refuse(checkpoint, "rope.dimension_count")
    whole_heads = Config({**checkpoint.config, "dflash.rope.dimension_count": None}, "dflash.")
    tokens = checkpoint.config.get("tokenizer.ggml.tokens")
    listed = len(tokens) if isinstance(tokens, Sized) else 0
    return Settings(
        names=names.GGUF,
        hidden_size=hidden_size,
        intermediate_size=config.count("feed_forward_length"),
        heads=heads,
        kv_heads=config.count("attention.head_count_kv", default=heads),
        eps=config.positive("attention.layer_norm_rms_epsilon"),
        rotary=gguf_rotary(head_dim, whole_heads),
        layers=_layers(config),
        block=config.count("block_size", least=2, most=LIMIT),
        mask=Config(checkpoint.config).count("tokenizer.ggml.mask_token_id", least=0),
        skips_first=not config.flag("sample_from_anchor", default=dspark),
        taps=tuple(item.count("item", least=0) - 1 for item in config.items("target_layers")),
        target_layers=None,
        vocab_size=config.count("vocab_size", default=listed, least=0) or None,
        embedding_scale=config.positive("embedding_scale") if "embedding_scale" in config else None,
        logit_scale=config.positive("logit_scale", default=1),
        softcap=max(config.number("final_logit_softcapping", default=0), 0),
        refinements=Refinements.read(config),
    )


def _refuse_options(checkpoint: Checkpoint, config: Config) -> None:
    for key in _UNSUPPORTED:
        if key in config:
            refuse(checkpoint, key)
    if config.number("attention.value_scale", default=1) != 1:
        refuse(checkpoint, "attention.value_scale")
    if (activation := config.text("hidden_activation", default="silu")) != "silu":
        refuse(checkpoint, f"hidden_activation {activation!r:.80}")


def _layers(config: Config) -> tuple[LayerKind, ...]:
    count = config.count("block_count", most=LIMIT)
    full = LayerKind(Paged(), config.flag("attention.causal", default=False))
    if not (window := config.count("attention.sliding_window", default=0, least=0)):
        return (full,) * count
    # Causal unless it says otherwise, as in the authors' code, though not in llama.cpp's.
    sliding = LayerKind(Window(window), config.flag("attention.causal", default=True))
    pattern = config.items("attention.sliding_window_pattern", length=count)
    return tuple(sliding if each.flag("item") else full for each in pattern) or (full,) * count
