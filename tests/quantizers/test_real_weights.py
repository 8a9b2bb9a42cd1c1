"""SmolLM2 in each safetensors scheme, against transformers on the same decoded weights."""

import pytest
import torch
import transformers
from safetensors.torch import load_file

import magnitude
from tests.accuracy.scoring import mean_divergence
from tests.quantizers.test_safetensors import SCHEMES
from tests.support.parity import rewritten
from tests.support.resources import hub_folder, pinned_prose

pytestmark = pytest.mark.full


@pytest.mark.parametrize("scheme", ["block-fp8", "mxfp4", "nvfp4", "mlx-4"])
def test_divergence(tmp_path, scheme, native):
    """-s prints it."""
    text = pinned_prose()
    original = load_file(hub_folder() / "model.safetensors")
    export = SCHEMES[scheme]({name: tensor.float() for name, tensor in original.items()})
    folder = rewritten(
        hub_folder(), tmp_path / scheme, lambda _: export.stored, lambda c: c | export.settings
    )
    tokens = transformers.AutoTokenizer.from_pretrained(hub_folder()).encode(text)[:256]
    with magnitude.load(folder, backend=native, kv="f16") as engine:
        ours = engine.logits(tokens)
    model = transformers.AutoModelForCausalLM.from_pretrained(hub_folder(), dtype=torch.float32)
    assert not model.load_state_dict(export.decoded, strict=False).unexpected_keys
    with torch.no_grad():
        theirs = model(torch.tensor([tokens])).logits[0].numpy()
    divergence = mean_divergence(theirs, ours)
    print(f"\n{scheme}: {divergence:.4f}")
    assert divergence < 0.01
