"""Reads a DeepSeek's settings from config.json, as published or as transformers rewrites it."""

from typing import cast, get_args

from attrs import evolve

from magnitude.api import Checkpoint, Config, Rotary, scaled_rotary

from . import sharing
from .settings import (
    MAX_CHOSEN_ENTRIES,
    MAX_HEAD_DIM,
    MAX_RATIO,
    MAX_SINKHORN_ITERATIONS,
    MAX_STREAMS,
    CompressedAttention,
    Compression,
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

V2, V3, V32, V4 = "deepseek_v2", "deepseek_v3", "deepseek_v32", "deepseek_v4"
V41, GLM = "deepseek_v41", "glm4_moe_lite"
FAMILIES = (V2, V3, V32, V4, V41, GLM)
_INDEXED, _DENSE = "compressed_sparse_attention", "heavily_compressed_attention"
_LAYER_TYPES = {"sliding_attention": 0, _INDEXED: 4, _DENSE: 128}


def text_config(checkpoint: Checkpoint) -> Config:
    """V4.1 has a vision tower, and nests the settings of its text model."""
    config = Config(checkpoint.config)
    return config.section("text_config") if "text_config" in config else config


def read_settings(checkpoint: Checkpoint) -> Settings:
    config, family = text_config(checkpoint), checkpoint.family
    _refuse_unimplemented(config)
    layers = layer_count(config, "num_hidden_layers", checkpoint)
    # Known by their tensors, since the settings often go on naming one that has been removed.
    predictions = 0
    while f"model.layers.{layers + predictions}.eh_proj.weight" in checkpoint.tensors:
        predictions += 1
    return Settings(
        vocab_size=config.count("vocab_size"),
        context=config.count("max_position_embeddings", least=2),
        hidden_size=config.count("hidden_size"),
        layers=layers,
        prediction_layers=predictions,
        eps=config.positive("rms_norm_eps", default=1e-5 if family == GLM else 1e-6),
        attention=_compressed(config, family, layers)
        if family in (V4, V41)
        else _latent(config, family),
        intermediate_sizes=(config.count("intermediate_size", default=1),) * layers,
        experts=_experts(config, family, layers) if "n_routed_experts" in config else None,
        may_tie=config.flag("tie_word_embeddings", default=False),
    )


def _refuse_unimplemented(config: Config) -> None:
    if (activation := config.text("hidden_act", default="silu")) not in ("silu", "swish"):
        raise unsupported(f"the hidden_act {activation!r}")
    for key in ("attention_bias", "mlp_bias", "indexer_rope_interleave"):
        if config.flag(key, default=False):
            raise unsupported(key)
    for key in ("use_mla", "is_causal"):
        if not config.flag(key, default=True):
            raise unsupported(f"turning {key} off")
    for key in ("index_topk_freq", "gate_temp"):
        if config.number(key, default=1) != 1:
            raise unsupported(f"{key} other than 1")
    for key in ("llama_4_scaling", "compress_rate_csa", "compress_rate_hca"):
        if key in config:
            raise unsupported(key)


def _latent(config: Config, family: str) -> LatentAttention:
    if "sliding_window" in config:
        raise unsupported("a sliding_window over latent attention")
    scaling, rotated = _scaling(config), config.count("qk_rope_head_dim", most=MAX_HEAD_DIM)
    sources = scaling, config.section("rope_parameters")
    if any(each.number("partial_rotary_factor", default=1) != 1 for each in (config, *sources)):
        raise unsupported("a partial_rotary_factor over latent attention")
    base = next((source for source in sources if "rope_theta" in source), config)
    stretched = scaling.text("rope_type", "type", default="default") != "default"
    factor = scaling.positive("factor", default=1) if stretched else 1
    adjacent = family not in (V3, GLM) or config.flag("rope_interleave", default=True)
    return LatentAttention(
        heads=config.count("num_attention_heads"),
        query_rank=config.count("q_lora_rank", default=0, least=0),
        rank=config.count("kv_lora_rank", most=MAX_HEAD_DIM),
        content_dim=config.count("qk_nope_head_dim", most=MAX_HEAD_DIM),
        value_dim=config.count("v_head_dim", most=MAX_HEAD_DIM),
        rotary=scaled_rotary(
            rotated, rotated, base.positive("rope_theta", default=1e4), scaling, adjacent
        ),
        scale_gain=scale_gain(factor, 0.1 * scaling.number("mscale_all_dim", default=0)),
        indexer=_indexer(config) if family == V32 else None,
    )


def _scaling(config: Config) -> Config:
    return config.section("rope_scaling", "rope_parameters")


def _indexer(config: Config) -> Indexer:
    return Indexer(
        heads=config.count("index_n_heads"),
        head_dim=config.count("index_head_dim", most=MAX_HEAD_DIM),
        chosen=config.count("index_topk", most=MAX_CHOSEN_ENTRIES),
    )


def _compressed(config: Config, family: str, layers: int) -> CompressedAttention:
    if config.count("num_key_value_heads", default=1) != 1:
        raise unsupported("a num_key_value_heads other than 1")
    head_dim = config.count("head_dim", most=MAX_HEAD_DIM)
    window_rotary, compressed_rotary = _rotaries(config, head_dim)
    if family == V41:
        ratios = each_layer(config, "compress_ratios", layers)
        kinds = tuple(sharing.compression(each.count("item", least=0)) for each in ratios)
    else:
        kinds = _compressions(config, layers)
    return CompressedAttention(
        heads=config.count("num_attention_heads"),
        head_dim=head_dim,
        query_rank=config.count("q_lora_rank"),
        output_groups=config.count("o_groups"),
        output_rank=config.count("o_lora_rank"),
        window=config.count("sliding_window"),
        compressions=kinds,
        window_rotary=window_rotary,
        compressed_rotary=compressed_rotary,
        indexer=_indexer(config),
        sharing=sharing.read_sharing(config, sharing.TRANSFORMERS, kinds)
        if family == V41
        else None,
        streams=_streams(config, single_pass=family == V41),
    )


def _rotaries(config: Config, head_dim: int) -> tuple[Rotary, Rotary]:
    """RoPE for layers without and with a compressor. As published, only the latter have YaRN."""
    rotated = config.count("qk_rope_head_dim", default=head_dim // 8)
    usual_share = config.positive("partial_rotary_factor", default=rotated / head_dim)

    def rotary(scaling: Config, base: float) -> Rotary:
        share = scaling.positive("partial_rotary_factor", default=usual_share)
        turning = scaled_rotary(head_dim, int(head_dim * share + 1e-6), base, scaling, True)
        magnitude = scaling.positive("attention_factor", default=1)  # YaRN's own does not apply
        return evolve(turning, head_dim=2 * len(turning.frequencies), magnitude=magnitude)

    scaling = _scaling(config)
    if "main" in scaling and "compress" in scaling:
        main, compress = (scaling.section(key) for key in ("main", "compress"))
        bases = main.positive("rope_theta"), compress.positive("rope_theta")
    else:
        main, compress = Config({}), scaling
        bases = config.positive("rope_theta", default=1e4), config.positive("compress_rope_theta")
    return rotary(main, bases[0]), rotary(compress, bases[1])


def _compressions(config: Config, layers: int) -> tuple[Compression | None, ...]:
    def kind_of(name: str) -> int:
        if name not in _LAYER_TYPES:
            raise unsupported(f"{name!r} in layer_types")
        return _LAYER_TYPES[name]

    def at_stated_ratio(usual: Compression) -> Compression:
        rates, key = config.section("compress_rates"), _INDEXED if usual.indexed else _DENSE
        return evolve(usual, ratio=rates.count(key, default=usual.ratio, least=2, most=MAX_RATIO))

    kinds = [kind_of(each.text("item")) for each in config.items("layer_types", length=layers)]
    # The published list goes on past the model's own layers, for those that predict further tokens.
    kinds = kinds or [
        each.count("item", least=0) for each in each_layer(config, "compress_ratios", layers)
    ]
    return tuple(usual and at_stated_ratio(usual) for usual in map(compression, kinds))


def _streams(config: Config, single_pass: bool) -> Streams:
    return Streams(
        count=config.count("hc_mult", most=MAX_STREAMS),
        iterations=config.count("hc_sinkhorn_iters", most=MAX_SINKHORN_ITERATIONS),
        eps=config.positive("hc_eps"),
        single_pass=single_pass,
    )


def _experts(config: Config, family: str, layers: int) -> Experts:
    usual_scoring = {V2: "softmax", V4: "sqrtsoftplus", V41: "sqrtsoftplus"}.get(family, "sigmoid")
    if (scoring := config.text("scoring_func", default=usual_scoring)) not in get_args(Scoring):
        raise unsupported(f"the scoring_func {scoring!r}")
    method = config.text("topk_method", default="greedy" if family == V2 else "noaux_tc")
    if method not in ("greedy", "group_limited_greedy", "noaux_tc"):
        raise unsupported(f"the topk_method {method!r}")
    renormalized = config.flag("norm_topk_prob", default=family != V2)
    # Here the publisher's code and transformers give different answers.
    if (family, renormalized) in ((V2, True), (V4, False)):
        raise unsupported(f"a norm_topk_prob of {str(renormalized).lower()} in {family}")
    experts = Experts(
        count=config.count("n_routed_experts"),
        top_k=config.count("num_experts_per_tok"),
        intermediate_size=config.count("moe_intermediate_size"),
        shared=config.count("n_shared_experts", default=0, least=0),
        scoring=cast(Scoring, scoring),
        renormalized=renormalized,
        single_as_scored=family == V41,
        scale=config.positive("routed_scaling_factor", default=1 if family == V2 else None),
        biased=method == "noaux_tc",
    )
    if family in (V4, V41):
        limit = config.positive("swiglu_limit")
        hashed = _hashed_layers(config, layers) if family == V4 else frozenset()
        return evolve(experts, hashed_layers=hashed, limits=((limit, limit),) * layers)
    if method == "greedy":
        return experts
    return evolve(experts, groups=config.count("n_group"), active_groups=config.count("topk_group"))


def _hashed_layers(config: Config, layers: int) -> frozenset[int]:
    kinds = [kind.text("item") for kind in config.items("mlp_layer_types", length=layers)]
    if odd := [kind for kind in kinds if kind not in ("hash_moe", "moe")]:
        raise unsupported(f"{odd[0]!r} in mlp_layer_types")
    if kinds:
        return frozenset(index for index, kind in enumerate(kinds) if kind == "hash_moe")
    return frozenset(range(min(config.count("num_hash_layers", least=0), layers)))
