"""Each known way to misread a Gemma changes the tiny models' logits, so parity rules it out.

A mistake is made here in the checkpoint, where it has the effect that it would in the plugin.
"""

import numpy as np
import pytest

from tests.architectures import gemma_models as gemma
from tests.support.edits import assert_noticed, with_settings, with_values

IN_SAFETENSORS = {
    "no 1 added to Gemma 3's gains": ("3-4B", r"language_model.*norm\.", lambda w: w - 1),
    "1 added to Gemma 4's gains": ("4-12B", r"language_model.*norm\.", lambda w: w + 1),
    "Gemma 4's scores scaled": ("4-12B", "q_norm", lambda w: w * len(w) ** -0.5),
    "no layer scalar": ("4-12B", "layer_scalar", np.ones_like),
    "no router scale": ("4-26B", r"router\.scale", np.ones_like),
    "no router factor": ("4-26B", r"router\.scale", lambda w: w * len(w) ** 0.5),
    "no expert scales": ("4-26B", "per_expert_scale", np.ones_like),
    "up before gate": ("4-26B", "gate_up_proj", lambda w: np.roll(w, w.shape[1] // 2, 1)),
    "no gain before the experts": ("4-26B", "pre_feedforward_layernorm_2", np.ones_like),
    "no gain after the experts": ("4-26B", "post_feedforward_layernorm_2", np.ones_like),
    "no gain after the dense MLP": ("4-26B", "post_feedforward_layernorm_1", np.ones_like),
    "per-layer table not scaled": ("4-E2B", "embed_tokens_per_layer", lambda w: w / 32**0.5),
    "no per-layer projection": ("4-E2B", "per_layer_model_projection", np.zeros_like),
}
IN_GGUF = {
    "1 added again": ("3-4B", r"norm\.weight", lambda w: w + 1),
    "whole global heads rotated": ("4-12B", "rope_freqs", np.ones_like),
    "frequencies of a partial RoPE": (
        "4-12B",
        "rope_freqs",
        lambda w: np.where(w > 1, w, 3e4 ** (3 * np.arange(32) / 32)),
    ),
}
IN_SETTINGS = {
    "no linear scaling": ("3-4B", {"rope.scaling.factor": 1.0}),
    "one RoPE base": ("3-4B", {"rope.freq_base_swa": 3e4}),
    "a window too long by one": ("4-12B", {"attention.sliding_window": gemma.WINDOW + 1}),
    "no softcap": ("4-12B", {"final_logit_softcapping": None}),
}


@pytest.mark.parametrize("mistake", IN_SAFETENSORS)
def test_in_safetensors(mistake):
    name, pattern, change = IN_SAFETENSORS[mistake]
    assert_noticed(gemma.tiny(name), with_values(gemma.tiny(name).folder, pattern, change))


@pytest.mark.parametrize("mistake", IN_GGUF)
def test_in_gguf(mistake):
    name, pattern, change = IN_GGUF[mistake]
    assert_noticed(gemma.tiny(name), with_values(gemma.gguf(name), pattern, change))


@pytest.mark.parametrize("mistake", IN_SETTINGS)
def test_in_settings(mistake):
    name, changes = IN_SETTINGS[mistake]
    assert_noticed(gemma.tiny(name), with_settings(gemma.gguf(name), changes))
