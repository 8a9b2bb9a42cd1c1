"""Reads a Qwen's rotary embedding, and the context that it reaches.

For text, every axis of the multi-axis RoPE of Qwen3.5 holds the same position, so its sections
change nothing and are not read.
"""

from magnitude.api import Config, Rotary, gguf_rotary, scaled_rotary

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
    context = config.count("max_position_embeddings", least=2)
    if scaling.text("rope_type", "type", default="default") == "yarn":
        original = scaling.count("original_max_position_embeddings")
        context = _stretched(context, original, scaling.positive("factor"))
    # The million-token models need dual chunk attention only past the length they were trained on.
    chunked = config.section("dual_chunk_attention_config")
    trained = chunked.count("original_max_position_embeddings", default=context, least=2)
    return rotary, min(context, trained)


def gguf_positions(config: Config, head_dim: int) -> tuple[Rotary, int]:
    context = config.count("context_length", least=2)
    if config.text("rope.scaling.type", default="none") == "yarn":
        factor = config.number("rope.scaling.factor", default=1)
        trained = config.count("rope.scaling.original_context_length", default=context)
        context = _stretched(context, trained, factor)
    return gguf_rotary(head_dim, config), context


def _stretched(stated: int, trained: int, factor: float) -> int:
    """Qwen's instructions for turning YaRN on leave the stated context as it was."""
    return max(stated, int(min(trained * factor, MAX_CONTEXT)))
