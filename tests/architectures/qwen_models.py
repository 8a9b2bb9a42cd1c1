"""Tiny models of every Qwen variant. They share their sizes, and so their kernels."""

from copy import deepcopy
from functools import cache

import transformers
from attrs import evolve

from magnitude.checkpoint import open_checkpoint
from tests.support.full_size import build_graph
from tests.support.graphs import compiled, relative_error, run_chunks
from tests.support.parity import convert, tiny_model

COMMON = {
    "vocab_size": 320,
    "hidden_size": 256,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
    "rms_norm_eps": 1e-3,
}
ROPE = {"rope_type": "default", "rope_theta": 5000.0}
YARN = ROPE | {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
QWEN2 = COMMON | {"intermediate_size": 512, "rope_parameters": ROPE}
# The heads are together wider than the residual, as in Qwen3-0.6B.
QWEN3 = QWEN2 | {"num_attention_heads": 8, "head_dim": 64}
EXPERTS = {"num_experts": 8, "num_experts_per_tok": 3, "moe_intermediate_size": 64}
SHARED_EXPERT = EXPERTS | {"shared_expert_intermediate_size": 96}
PARTIAL = {"partial_rotary_factor": 0.25}
MULTI_AXIS = PARTIAL | {"mrope_section": [3, 3, 2], "mrope_interleaved": True}
HYBRID = QWEN3 | {
    "num_hidden_layers": 3,
    # Not the usual every fourth layer, so that the list has to be read.
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    # Unequal, so that grouped and tiled value heads cannot be confused, nor either's transpose.
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "rope_parameters": ROPE | MULTI_AXIS,
}
VISION = {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2}
VISION |= {"out_hidden_size": 256, "patch_size": 2, "num_position_embeddings": 4}
WINDOW = {"use_sliding_window": True, "sliding_window": 40}
TIED = {"tie_word_embeddings": True}

VARIANTS = {
    "qwen2": ("qwen2", QWEN2 | TIED),
    "qwen2-window": ("qwen2", QWEN2 | WINDOW | {"max_window_layers": 1}),
    "qwen2-yarn": ("qwen2", QWEN2 | {"rope_parameters": YARN}),
    "qwen3": ("qwen3", QWEN3),
    "qwen3-biased": ("qwen3", QWEN3 | {"attention_bias": True}),
    "qwen3-yarn-tuned": (
        "qwen3",
        QWEN3
        | {
            "rope_parameters": YARN
            | {"attention_factor": 1.3, "beta_fast": 4.0, "beta_slow": 2.0, "truncate": False}
        },
    ),
    # As DeepSeek-R1-0528-Qwen3-8B has it.
    "qwen3-yarn-distilled": (
        "qwen3",
        QWEN3 | {"rope_parameters": YARN | {"attn_factor": 0.8782488562869419}},
    ),
    "qwen3-moe": ("qwen3_moe", QWEN3 | EXPERTS | {"norm_topk_prob": True}),
    "qwen3-moe-partly-dense": (
        "qwen3_moe",
        QWEN3 | EXPERTS | WINDOW | {"norm_topk_prob": False, "mlp_only_layers": [0]},
    ),
    "qwen3-next": ("qwen3_next", HYBRID | SHARED_EXPERT | {"rope_parameters": ROPE | PARTIAL}),
    "qwen3.5": ("qwen3_5", {"text_config": HYBRID | TIED, "vision_config": VISION} | TIED),
    "qwen3.5-text-yarn": ("qwen3_5_text", HYBRID | {"rope_parameters": YARN | MULTI_AXIS}),
    "qwen3.5-narrow-keys": (
        "qwen3_5_text",
        HYBRID | {"linear_key_head_dim": 64, "linear_conv_kernel_dim": 3, "attention_bias": True},
    ),
    "qwen3.5-moe": (
        "qwen3_5_moe",
        {"text_config": HYBRID | SHARED_EXPERT, "vision_config": VISION},
    ),
    "qwen3.5-moe-text": ("qwen3_5_moe_text", HYBRID | SHARED_EXPERT),
}
WRAPPERS = {
    "qwen3_5": "Qwen3_5ForConditionalGeneration",
    "qwen3_5_moe": "Qwen3_5MoeForConditionalGeneration",
}


@cache
def tiny_qwen(variant, root):
    """`root` is pytest's base folder, so that each model is made once for all test files."""
    kind, settings = VARIANTS[variant]
    config = transformers.AutoConfig.for_model(kind, **deepcopy(settings))
    wrapper = getattr(transformers, WRAPPERS[kind]) if kind in WRAPPERS else None
    return tiny_model(config, root / variant, model_class=wrapper)


@cache
def converted_qwen(variant, root, *flags, prepare=None):
    # The converter expects a hybrid to have a prediction layer, which transformers never saves.
    hybrid = variant.startswith(("qwen3.5", "qwen3-next"))
    folder = tiny_qwen(variant, root).folder
    return convert(folder, *flags, *["--no-mtp"] * hybrid, prepare=prepare)


def with_settings(path, changes):
    """Changes the text model's settings. GGUF keys go without their family; None removes a key."""
    checkpoint = open_checkpoint(path)
    config = dict(checkpoint.config)
    if checkpoint.container == "gguf":
        config |= {f"{checkpoint.family}.{key}": value for key, value in changes.items()}
    elif "text_config" in config:
        config["text_config"] = config["text_config"] | changes
    else:
        config |= changes
    return evolve(checkpoint, config=config)


def assert_same_logits(tiny, checkpoint):
    """One pass on `reference`: enough for another way to store a model that is checked in full."""
    with compiled("reference", build_graph(checkpoint), kv="f32") as plan:
        assert relative_error(run_chunks(plan, tiny.tokens)["logits"], tiny.logits) <= 1e-4
