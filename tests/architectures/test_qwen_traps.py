"""Each known way to misread a Qwen changes the tiny models' logits, so parity rules it out.

A mistake is made here in the checkpoint, where it has the effect that it would in the plugin.
"""

import numpy as np
import pytest
from attrs import evolve

from magnitude.catalog.resolve import open_checkpoint
from tests.architectures.qwen_models import MULTI_AXIS, ROPE, YARN, converted_qwen, tiny_qwen
from tests.support.edits import assert_noticed, with_settings, with_values


def regrouped(*shape):
    """Rows that are grouped as [a, b, ...] are taken to be [b, a, ...]."""
    return lambda w: w.reshape(*shape, -1).swapaxes(0, 1)


def halves_swapped(w):
    return np.roll(w, len(w) // 2, 0)


def as_llama_permutes(w):
    return w.reshape(-1, 2, 32, w.shape[-1]).swapaxes(1, 2)


IN_SAFETENSORS = {
    "no QKV bias": ("qwen2", r"_proj\.bias", np.zeros_like),
    "adjacent RoPE pairs": ("qwen2", r"[qk]_proj\.weight", as_llama_permutes),
    "1 added to Qwen3's gains": ("qwen3", r"norm\.weight", lambda w: w + 1),
    "no 1 added to layer norms": ("qwen3.5", r"layernorm\.weight", lambda w: w - 1),
    "no 1 added to head norms": ("qwen3.5", r"[qk]_norm", lambda w: w - 1),
    "1 added to the DeltaNet's norm": ("qwen3.5", r"linear_attn\.norm", lambda w: w + 1),
    "all queries before all gates": ("qwen3.5", "q_proj", regrouped(8, 2)),
    "taps in reverse": ("qwen3.5", "conv1d", lambda w: w[..., ::-1]),
    "no dt_bias": ("qwen3.5", "dt_bias", np.zeros_like),
    "no A_log": ("qwen3.5", "A_log", np.zeros_like),
    "b and a not interleaved": ("qwen3-next", "in_proj_ba", regrouped(2, 2)),
    "shared expert not gated": ("qwen3.5-moe", "shared_expert_gate", np.zeros_like),
}
IN_GGUF = {
    "1 added again": ("qwen3.5", r"attn_[qk]_norm", lambda w: w + 1),
    "ssm_a taken for A_log": ("qwen3.5", r"ssm_a$", lambda w: -np.exp(w)),
    "a before b": ("qwen3.5", "ssm_beta_alpha", halves_swapped),
    "z first": ("qwen3.5", "attn_qkv_gate", lambda w: np.roll(w, -6 * 128, 0)),
    "ssm_ba taken as untangled": ("qwen3-next", "ssm_ba", regrouped(2, 2)),
}
IN_SETTINGS = {
    "no renormalizing": ("qwen3.5-moe", {"norm_topk_prob": False}),
    "renormalizing always": ("qwen3-moe-partly-dense", {"norm_topk_prob": True}),
    "whole heads rotated": ("qwen3.5", {"rope_parameters": ROPE | {"partial_rotary_factor": 1}}),
    "no YaRN": ("qwen3.5-text-yarn", {"rope_parameters": ROPE | MULTI_AXIS}),
    "no YaRN magnitude": ("qwen2-yarn", {"rope_parameters": YARN | {"attention_factor": 1}}),
    "a window too long by one": ("qwen2-window", {"sliding_window": 41}),
}


@pytest.mark.parametrize("mistake", IN_SAFETENSORS)
def test_in_safetensors(mistake):
    variant, pattern, change = IN_SAFETENSORS[mistake]
    assert_noticed(tiny_qwen(variant), with_values(tiny_qwen(variant).folder, pattern, change))


@pytest.mark.parametrize("mistake", IN_GGUF)
def test_in_gguf(mistake):
    variant, pattern, change = IN_GGUF[mistake]
    assert_noticed(tiny_qwen(variant), with_values(converted_qwen(variant), pattern, change))


@pytest.mark.parametrize("mistake", IN_SETTINGS)
def test_in_settings(mistake):
    variant, changes = IN_SETTINGS[mistake]
    assert_noticed(tiny_qwen(variant), with_settings(tiny_qwen(variant).folder, changes))


@pytest.mark.parametrize(
    ("variant", "other"), [("qwen3.5-moe", "qwen3next"), ("qwen3-next", "qwen35moe")]
)
def test_the_other_order_of_value_heads(variant, other):
    gguf = open_checkpoint(converted_qwen(variant))
    config = {key.replace(gguf.family, other): value for key, value in gguf.config.items()}
    assert_noticed(tiny_qwen(variant), evolve(gguf, family=other, config=config))
