"""Real models on the `cpu` backend, against transformers in float32. `-s` shows the figures."""

import pytest
import torch
from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast

import magnitude
from tests.accuracy.scoring import mean_divergence
from tests.support.resources import hub_folder, pinned_prose

TOKENS = 1024
SIZES = ["135M", *(pytest.param(size, marks=pytest.mark.full) for size in ("360M", "1.7B"))]


@pytest.fixture(scope="module", params=SIZES)
def original(request):
    """A model's folder, the tokens, and transformers' logits for them."""
    text = pinned_prose()
    folder = hub_folder(f"HuggingFaceTB/SmolLM2-{request.param}-Instruct")
    # AutoTokenizer rebuilds this tokenizer without its splitting of digits.
    tokens = PreTrainedTokenizerFast.from_pretrained(folder).encode(text)[:TOKENS]
    assert len(tokens) == TOKENS
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    with torch.inference_mode():
        return folder, tokens, model(torch.tensor([tokens]), use_cache=False).logits[0].numpy()


@pytest.mark.parametrize(
    ("quantize", "kv", "limit"),
    [
        pytest.param("none", "f16", 0.002, marks=pytest.mark.full),
        pytest.param("none", "k8v4", 0.005, marks=pytest.mark.full),
        pytest.param("none", "k8v8", 0.001, marks=pytest.mark.full),
        pytest.param("q8_0", "f16", 0.005, marks=pytest.mark.full),
        ("q8_0", "k8v4", 0.01),
    ],
)
def test_mean_divergence_from_transformers(original, quantize, kv, limit):
    folder, tokens, want = original
    with magnitude.load(folder, backend="cpu", quantize=quantize, kv=kv, draft="none") as engine:
        divergence = mean_divergence(want, engine.logits(tokens))
    print(f"\nmean KL divergence {divergence:.2g} (limit {limit})")
    assert divergence <= limit
