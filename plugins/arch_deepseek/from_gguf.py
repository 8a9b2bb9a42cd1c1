"""Reads a DeepSeek's settings from GGUF metadata."""

from attrs import evolve

from magnitude.api import Checkpoint, CheckpointError, Config, gguf_rotary, scaled_rotary

from . import sharing
from .settings import (
    MAX_CHOSEN_ENTRIES,
    MAX_HEAD_DIM,
    MAX_SINKHORN_ITERATIONS,
    MAX_STREAMS,
    CompressedAttention,
    Experts,
    Indexer,
    LatentAttention,
    Scoring,
    Settings,
    Streams,
    compression,
    each_layer,
    layer_count,
    scale_gain,
    unsupported,
)

V2_OR_V3, V32, V4, V41 = FAMILIES = ("deepseek2", "deepseek32", "deepseek4", "deepseek41")
_SCORINGS: dict[int, Scoring] = {1: "softmax", 2: "sigmoid", 4: "sqrtsoftplus"}
# Files from before llama.cpp routed by groups do not mention them. These are the full-size V2 and
# V3: (hidden size, experts, active experts) -> (groups, active groups).
_UNSTATED_GROUPS = {(5120, 160, 6): (8, 3), (7168, 256, 8): (8, 4)}


def read_settings(checkpoint: Checkpoint, vocab_size: int) -> Settings:
    family = checkpoint.family
    config = Config(checkpoint.config, f"{family}.")
    _refuse_unimplemented(checkpoint, config)
    blocks = layer_count(config, "block_count", checkpoint)
    predictions = config.count("nextn_predict_layers", default=0, least=0)
    # Some V4 files declare a prediction layer that they neither hold nor count.
    projection = f"blk.{blocks - predictions}.nextn.eh_proj.weight"
    if family in (V4, V41) and projection not in checkpoint.tensors:
        predictions = 0
    if (layers := blocks - predictions) < 1:
        raise CheckpointError(f"nextn_predict_layers leaves none of the model's {blocks} layers")
    intermediate_sizes = config.items("feed_forward_length", length=layers) or [Config({})] * layers
    has_experts = config.count("expert_count", default=0, least=0) > 0
    return Settings(
        vocab_size=vocab_size,
        context=config.count("context_length", least=2),
        hidden_size=config.count("embedding_length"),
        layers=layers,
        prediction_layers=predictions,
        eps=config.positive("attention.layer_norm_rms_epsilon"),
        attention=_compressed(checkpoint, config, layers)
        if family in (V4, V41)
        else _latent(config, family),
        intermediate_sizes=tuple(
            each.count("item", default=1, least=0) for each in intermediate_sizes
        ),
        experts=_experts(checkpoint, config, layers) if has_experts else None,
        may_tie=True,
    )


def _refuse_unimplemented(checkpoint: Checkpoint, config: Config) -> None:
    if any(key.startswith("prism.hadamard.") for key in checkpoint.config):
        raise unsupported("rotating activations (prism.hadamard)")
    if not config.flag("attention.causal", default=True):
        raise unsupported("turning attention.causal off")
    single_pass = checkpoint.family == V41
    if config.flag("hyper_connection.single_pass", default=single_pass) != single_pass:
        raise unsupported(f"hyper_connection.single_pass {not single_pass} in {checkpoint.family}")
    if "attention.indexer.types" in config:
        raise unsupported("attention.indexer.types")
    for key, usual in (
        ("attention.temperature_scale", 0),
        ("rope.scaling.attn_factor", 1),
    ):
        if config.number(key, default=usual) != usual:
            raise unsupported(f"{key} other than {usual}")


def _latent(config: Config, family: str) -> LatentAttention:
    if config.count("attention.sliding_window", default=0, least=0):
        raise unsupported("an attention.sliding_window over latent attention")

    def head_size(key: str) -> int:
        """Newer files give the latent's size under the plain key."""
        return config.count(f"{key}_mla" if f"{key}_mla" in config else key, most=MAX_HEAD_DIM)

    key_dim, rotated = head_size("attention.key_length"), _rotated(config)
    if key_dim <= rotated:
        raise CheckpointError(f"RoPE cannot rotate {rotated} values of {key_dim}")
    rotary, gain = gguf_rotary(rotated, config, adjacent=True), 1.0
    # The number already includes YaRN's 0.1. It scales the scores, in place of cos and sin.
    if weight := config.number("rope.scaling.yarn_log_multiplier", default=0):
        rotary = evolve(rotary, magnitude=_stated_magnitude(config))
        gain = scale_gain(config.number("rope.scaling.factor", default=1), weight)
    return LatentAttention(
        heads=_uniform(config, "attention.head_count"),
        query_rank=config.count("attention.q_lora_rank", default=0, least=0),
        rank=config.count("attention.kv_lora_rank", most=MAX_HEAD_DIM),
        content_dim=key_dim - rotated,
        value_dim=head_size("attention.value_length"),
        rotary=rotary,
        scale_gain=gain,
        indexer=_indexer(config) if family == V32 else None,
    )


def _rotated(config: Config) -> int:
    return config.count("rope.dimension_count", most=MAX_HEAD_DIM)


def _stated_magnitude(config: Config) -> float:
    return config.positive("rope.scaling.yarn_attn_factor", default=1)


def _indexer(config: Config) -> Indexer:
    return Indexer(
        heads=config.count("attention.indexer.head_count"),
        head_dim=config.count("attention.indexer.key_length", most=MAX_HEAD_DIM),
        chosen=config.count("attention.indexer.top_k", most=MAX_CHOSEN_ENTRIES),
    )


def _compressed(checkpoint: Checkpoint, config: Config, layers: int) -> CompressedAttention:
    ratios, rotated = each_layer(config, "attention.compress_ratios", layers), _rotated(config)
    family, base = checkpoint.family, config.positive("rope.freq_base", default=1e4)
    kind_of = sharing.compression if family == V41 else compression
    kinds = tuple(kind_of(each.count("item", least=0)) for each in ratios)
    # The file's scaling belongs with the other base, and to layers with compressed entries alone.
    other = config.positive("attention.compress_rope_freq_base") if any(kinds) else base
    rebased = Config({**checkpoint.config, f"{family}.rope.freq_base": other}, f"{family}.")
    stretched = gguf_rotary(rotated, rebased, adjacent=True)
    return CompressedAttention(
        heads=_uniform(config, "attention.head_count"),
        head_dim=config.count("attention.key_length", most=MAX_HEAD_DIM),
        query_rank=config.count("attention.q_lora_rank"),
        output_groups=config.count("attention.output_group_count"),
        output_rank=config.count("attention.output_lora_rank"),
        window=config.count("attention.sliding_window"),
        compressions=kinds,
        window_rotary=scaled_rotary(rotated, rotated, base, Config({}), adjacent=True),
        compressed_rotary=evolve(stretched, magnitude=_stated_magnitude(config)),
        indexer=_indexer(config) if any(kinds) else None,
        sharing=sharing.read_sharing(config, sharing.GGUF, kinds) if family == V41 else None,
        streams=_streams(config, single_pass=family == V41),
    )


def _streams(config: Config, single_pass: bool) -> Streams:
    return Streams(
        count=config.count("hyper_connection.count", most=MAX_STREAMS),
        iterations=config.count(
            "hyper_connection.sinkhorn_iterations", most=MAX_SINKHORN_ITERATIONS
        ),
        eps=config.positive("hyper_connection.epsilon"),
        single_pass=single_pass,
    )


def _scoring(checkpoint: Checkpoint, config: Config) -> Scoring:
    optional = checkpoint.family == V2_OR_V3
    gating = config.count("expert_gating_func", default=0 if optional else None, least=0)
    if not gating:
        # Files of V2 and of GLM both leave it out. Only routers with a sigmoid have a bias.
        biased = any(name.endswith(".exp_probs_b.bias") for name in checkpoint.tensors)
        return "sigmoid" if biased else "softmax"
    if gating not in _SCORINGS:
        raise unsupported(f"the expert_gating_func {gating}")
    return _SCORINGS[gating]


def _experts(checkpoint: Checkpoint, config: Config, layers: int) -> Experts:
    family = checkpoint.family
    experts = Experts(
        count=config.count("expert_count"),
        top_k=_uniform(config, "expert_used_count"),
        intermediate_size=_uniform(config, "expert_feed_forward_length"),
        shared=config.count("expert_shared_count", default=0, least=0),
        scoring=_scoring(checkpoint, config),
        renormalized=config.flag("expert_weights_norm", default=False),
        single_as_scored=family == V41,
        scale=config.number("expert_weights_scale", default=0) or 1.0,
        biased=family != V2_OR_V3,
    )
    if family in (V4, V41):
        hashed = config.count("hash_layer_count", least=0) if family == V4 else 0
        routed = each_layer(config, "swiglu_clamp_exp", layers)
        shared = config.items("swiglu_clamp_shexp", length=layers) or routed
        limits = zip(routed, shared, strict=True)
        return evolve(
            experts,
            hashed_layers=frozenset(range(min(hashed, layers))),
            limits=tuple((a.positive("item"), b.positive("item")) for a, b in limits),
        )
    sizes = config.count("embedding_length"), experts.count, experts.top_k
    groups, active_groups = _UNSTATED_GROUPS.get(sizes, (1, 1))
    return evolve(
        experts,
        groups=config.count("expert_group_count", default=groups, least=0) or 1,
        active_groups=config.count("expert_group_used_count", default=active_groups, least=0) or 1,
    )


def _uniform(config: Config, key: str) -> int:
    """A number, which a file may repeat for each layer."""
    listed = each_layer(config, key, config.count("block_count"))
    if len(values := {each.count("item") for each in listed}) > 1:
        raise unsupported(f"{key} that differs between layers")
    return values.pop()
