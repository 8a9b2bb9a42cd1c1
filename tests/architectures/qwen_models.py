"""Tiny models of every Qwen variant. They share their sizes, and so their kernels."""

import re
from copy import deepcopy
from functools import cache

import torch
import transformers

from tests.support.edits import scratch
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
SHARED_EXPERT = EXPERTS | {"shared_expert_intermediate_size": 192}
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
    # The heads of the 0.8B: one value head for each key head, and 64 of 256 values rotated.
    "qwen3.5-published-heads": (
        "qwen3_5_text",
        HYBRID
        | {"head_dim": 256, "linear_num_value_heads": 2}
        | {"rope_parameters": ROPE | MULTI_AXIS | {"mrope_section": [11, 11, 10]}},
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
def tiny_qwen(variant):
    kind, settings = VARIANTS[variant]
    config = transformers.AutoConfig.for_model(kind, **deepcopy(settings))
    wrapper = getattr(transformers, WRAPPERS[kind]) if kind in WRAPPERS else None
    return tiny_model(config, scratch() / variant, model_class=wrapper)


@cache
def converted_qwen(variant, *flags, prepare=None):
    # The converter expects a hybrid to have a prediction layer, which transformers never saves.
    hybrid = variant.startswith(("qwen3.5", "qwen3-next"))
    folder = tiny_qwen(variant).folder
    return convert(folder, *flags, *["--no-mtp"] * hybrid, prepare=prepare)


def fused_experts(tensors):
    """As Qwen3.5 is published. transformers saves one tensor for each expert."""
    result = {name: t for name, t in tensors.items() if ".experts." not in name}
    for layer in {name.split(".experts.")[0] for name in tensors.keys() - result.keys()}:
        gate, up, down = (
            torch.stack([tensors[f"{layer}.experts.{i}.{part}_proj.weight"] for i in range(8)])
            for part in ("gate", "up", "down")
        )
        result[f"{layer}.experts.gate_up_proj"] = torch.cat([gate, up], 1)
        result[f"{layer}.experts.down_proj"] = down
    return result


def as_mlx_converts(tensors):
    result = {}
    hybrid = any("linear_attn" in name for name in tensors)
    wrapped = any("language_model" in name for name in tensors)
    for name, tensor in fused_experts(tensors).items():
        if wrapped:
            name = re.sub(r"^model\.visual", "vision_tower", name)
            name = re.sub(r"^model\.language_model", "language_model.model", name)
            name = re.sub(r"^lm_head", "language_model.lm_head", name)
        if "conv1d" in name:
            tensor = tensor.transpose(1, 2)
        elif hybrid and name.endswith("norm.weight") and "linear_attn" not in name:
            tensor = tensor + 1
        if name.endswith("experts.gate_up_proj"):
            for part, half in zip(("gate", "up"), tensor.chunk(2, 1), strict=True):
                stacked = name.replace("experts.gate_up_proj", f"switch_mlp.{part}_proj.weight")
                result[stacked] = half
        else:
            result[name.replace("experts.down_proj", "switch_mlp.down_proj.weight")] = tensor
    return result
