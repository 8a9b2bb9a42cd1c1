"""Reads a Qwen's rotary embedding, and the context that it reaches.

For text, every axis of the multi-axis RoPE of Qwen3.5 holds the same position, so its sections
change nothing and are not read.
"""

import math

from attrs import evolve

from magnitude.api import Config, Rotary, UnsupportedError, scaled_rotary

MAX_CONTEXT = 2**31 - 1


def transformers_positions(config: Config, head_dim: int, usual_share: float) -> tuple[Rotary, int]:
    # Users turn YaRN on by adding `rope_scaling`, even beside `rope_parameters`.
    scaling, usual = (
        config.section("rope_scaling", "rope_parameters"),
        config.section("rope_parameters"),
    )

    def setting(key: str, default: float) -> float:
        source = next((part for part in (scaling, usual) if key in part), config)
        return source.positive(key, default=default)

    rotated = int(head_dim * setting("partial_rotary_factor", usual_share))
    rotary = scaled_rotary(head_dim, rotated, setting("rope_theta", 1e4), scaling)
    context = _context(config.count("max_position_embeddings", least=2), scaling)
    # The million-token models need dual chunk attention only past the length they were trained on.
    chunked = config.section("dual_chunk_attention_config")
    trained = chunked.count("original_max_position_embeddings", default=context, least=2)
    return rotary, min(context, trained)


def gguf_positions(config: Config, head_dim: int) -> tuple[Rotary, int]:
    if config.number("rope.scaling.yarn_ext_factor", default=1) != 1:
        raise UnsupportedError("YaRN with a yarn_ext_factor other than 1 is not supported")
    context = config.count("context_length", least=2)
    scaling = Config(
        {
            "rope_type": config.text("rope.scaling.type", default="linear"),
            "factor": config.number("rope.scaling.factor", default=0) or 1.0,
            "original_max_position_embeddings": config.count(
                "rope.scaling.original_context_length", default=context
            ),
            "beta_fast": config.positive("rope.scaling.yarn_beta_fast", default=32),
            "beta_slow": config.positive("rope.scaling.yarn_beta_slow", default=1),
            "truncate": config.flag("rope.scaling.yarn_truncate", default=True),
        }
    )
    rotated = config.count("rope.dimension_count", default=head_dim)
    rotary = scaled_rotary(
        head_dim, rotated, config.positive("rope.freq_base", default=1e4), scaling
    )
    magnitude = config.positive("rope.scaling.yarn_attn_factor", default=rotary.magnitude)
    # That key holds either `attention_factor`, which replaces YaRN's magnitude, or the
    # `attn_factor` of DeepSeek's Qwen3, the magnitude's reciprocal, which transformers and
    # llama.cpp both ignore.
    if math.isclose(magnitude * rotary.magnitude, 1, rel_tol=1e-5):
        magnitude = rotary.magnitude
    magnitude *= config.positive("rope.scaling.attn_factor", default=1)
    return evolve(rotary, magnitude=magnitude), _context(context, scaling)


def _context(stated: int, scaling: Config) -> int:
    """Qwen's instructions for turning YaRN on leave the stated context as it was."""
    if scaling.text("rope_type", "type", default="default") != "yarn":
        return stated
    reach = scaling.positive("factor") * scaling.count("original_max_position_embeddings")
    return max(stated, int(min(reach, MAX_CONTEXT)))
