"""DFlash, DFlash2 and DSpark against their authors' code, in every packaging."""

import pytest

from magnitude.testing import ConformanceError
from tests.drafters.block_models import VARIANTS, changed_drafter, converted_drafter, tiny_drafter
from tests.support.edits import by_default
from tests.support.parity import quantize

EVERY_OP = ("dflash2", "dspark-speculators")
# llama.cpp's converter has no gated or recurrent head, and no DFlash2 from speculators.
CONVERTIBLE = [n for n in VARIANTS if not n.endswith(("gated", "rnn", "dflash2-speculators"))]
SWAPPED = ["full_attention", "sliding_attention"]


@pytest.mark.parametrize("name", by_default(EVERY_OP, VARIANTS))
def test_safetensors(name, backend):
    tiny_drafter(name).check(backend)


@pytest.mark.parametrize("name", by_default([*EVERY_OP, "dflash"], CONVERTIBLE))
def test_gguf(name):
    tiny_drafter(name).check(draft=converted_drafter(name))


@pytest.mark.full
@pytest.mark.parametrize("name", EVERY_OP)
def test_a_gguf_through_the_quantizer(name):
    """At 16 bits, so that no choice changes. The quantizer also drops axes of 1."""
    tiny_drafter(name).check(draft=quantize(converted_drafter(name), "f16"), tolerance=1e-2)


def test_codebooks_may_be_saved_as_embeddings(tmp_path):
    def renamed(tensors):
        return {name.replace("codebook", "codebook.weight"): t for name, t in tensors.items()}

    tiny_drafter("dflash2").check(draft=changed_drafter("dflash2", tmp_path, {}, renamed))


TRAPS = {
    "taps a layer late": ("dflash", {"target_layer_ids": [3, 1]}),
    "taps in sorted order": ("dflash", {"target_layer_ids": [0, 2]}),
    "taps of speculators as they are": (
        "dspark-speculators",
        {"aux_hidden_state_layer_ids": [4, 2]},
    ),
    # As many drafts, so that only their values can tell.
    "layout B for A": ("dflash", {"sample_from_anchor": True, "block_size": 4}),
    "layout A for B": ("dflash-deepspec", {"sample_from_anchor": False, "block_size": 6}),
    "sliding layers both ways": ("dflash", {"is_causal": False}),
    "full layers causal": ("dflash", {"is_causal": True}),
    "causal despite the config": ("dflash2", {"is_causal": None}),
    "a window too long by one": ("dflash", {"sliding_window": 13}),
    "the wrong layer slides": ("dflash", {"layer_types": SWAPPED}),
    "another mask": ("dflash", {"mask_token_id": 316}),
    "the target's theta": ("dflash", {"rope_parameters": {"rope_theta": 5000.0}}),
    "no YaRN": ("dspark", {"rope_parameters": {"rope_theta": 5000.0}}),
    "Gemma's embedding unscaled": ("dflash-gemma", {"input_embedding_scale": 1.0}),
    "no softcap": ("dflash-scaled", {"final_logit_softcapping": 0}),
    "a candidate too few": ("dflash2", {"selector_top_k": 3}),
}


@pytest.mark.full
@pytest.mark.parametrize("trap", TRAPS)
def test_the_check_notices(trap, tmp_path):
    """Each mistake is put into the settings, and must show even at the loosest tolerance."""
    name, changes = TRAPS[trap]
    wrong = changed_drafter(name, tmp_path, changes)
    with pytest.raises(ConformanceError, match=r"error .* exceeds|tokens are"):
        tiny_drafter(name).check(draft=wrong, tolerance=1e-2)
