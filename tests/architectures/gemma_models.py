"""Tiny Gemmas, one for each published variant. They share sizes, and so compiled kernels."""

from functools import cache

import transformers

from tests.support.edits import scratch
from tests.support.parity import convert, tiny_model

LOCAL, GLOBAL = "sliding_attention", "full_attention"
WINDOW = 40
SIZES = {
    "vocab_size": 320,
    "hidden_size": 256,
    "intermediate_size": 256,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "sliding_window": WINDOW,
    "max_position_embeddings": 2048,
}
GEMMA3 = {
    **SIZES,
    "num_hidden_layers": 6,
    "query_pre_attn_scalar": 32,
    "rope_theta": 3e4,
    "rope_local_base_freq": 500.0,
}
GEMMA4 = {
    **SIZES,
    "global_head_dim": 64,
    "final_logit_softcapping": 3.0,  # low enough to bend a tiny model's logits
    "rope_parameters": {
        LOCAL: {"rope_type": "default", "rope_theta": 500.0},
        GLOBAL: {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 3e4},
    },
}
LARGE = {
    **GEMMA4,
    "num_hidden_layers": 3,
    "layer_types": [LOCAL, LOCAL, GLOBAL],
    "attention_k_eq_v": True,
    "num_global_key_value_heads": 1,
}
# The last two share caches, and the first is a local layer that they must not read.
EDGE = {
    **GEMMA4,
    "num_hidden_layers": 5,
    "layer_types": [LOCAL, LOCAL, GLOBAL, LOCAL, GLOBAL],
    "num_kv_shared_layers": 2,
    "hidden_size_per_layer_input": 32,
    "vocab_size_per_layer_input": SIZES["vocab_size"],
}
EXPERTS = {
    "enable_moe_block": True,
    "num_experts": 8,
    "top_k_experts": 3,
    "moe_intermediate_size": 64,
}
TOWER = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
VISION = {**TOWER, "num_attention_heads": 2}


def gemma3_wrapped(**text):
    vision = {**VISION, "image_size": 28, "patch_size": 14}
    return transformers.Gemma3Config(text_config=text, vision_config=vision, mm_tokens_per_image=4)


def gemma4_wrapped(audio=None, **text):
    vision = {**VISION, "num_key_value_heads": 2, "head_dim": 8, "position_embedding_size": 4}
    text = {"hidden_size_per_layer_input": 0, **text}
    return transformers.Gemma4Config(text_config=text, vision_config=vision, audio_config=audio)


def gemma4_unified(**text):
    vision = {"mm_embed_dim": 16, "output_proj_dims": 16, "mm_posemb_size": 4, "patch_size": 2}
    return transformers.Gemma4UnifiedConfig(text_config=text, vision_config=vision, audio_config={})


CONFIGS = {
    "3-1B": lambda: transformers.Gemma3TextConfig(**GEMMA3),
    "3-4B": lambda: gemma3_wrapped(**GEMMA3, rope_scaling={"rope_type": "linear", "factor": 8.0}),
    "4-12B": lambda: gemma4_unified(**LARGE),
    "4-12B-published-heads": lambda: gemma4_unified(
        **LARGE | {"head_dim": 256, "global_head_dim": 512}
    ),
    "4-26B": lambda: gemma4_wrapped(**LARGE, **EXPERTS),
    "4-31B": lambda: gemma4_wrapped(**LARGE),
    "4-E2B": lambda: gemma4_wrapped(**EDGE, use_double_wide_mlp=True),
    "4-E4B": lambda: gemma4_wrapped({**VISION, "output_proj_dims": 16}, **EDGE),
}


def temper_scores(model):
    """Gemma 4 does not scale its scores, so trained gains are small, and these must be too."""
    for name, gain in model.named_parameters():
        if name.endswith("q_norm.weight") and model.config.model_type.startswith("gemma4"):
            gain *= 2 * len(gain) ** -0.5


def make(config, folder):
    wrapped = hasattr(config, "text_config")
    name = type(config).__name__.replace("Config", "ForConditionalGeneration")
    model_class = getattr(transformers, name) if wrapped else None
    return tiny_model(config, folder, adjust=temper_scores, model_class=model_class)


@cache
def tiny(name):
    return make(CONFIGS[name](), scratch() / name)


@cache
def gguf(name):
    return convert(tiny(name).folder)
