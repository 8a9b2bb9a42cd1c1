"""SmolLM3-3B's published weights from both containers, against transformers. `-s` shows the
figures. The first run downloads 6 GB, and converts them to a GGUF of the same size."""

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import magnitude
from magnitude.catalog.resolve import open_checkpoint
from tests.accuracy.scoring import mean_divergence
from tests.checkpoint.test_tokenizer import AWKWARD, PROSE, jumbles
from tests.support.resources import SMOL3, hub_folder, peer_gguf

pytestmark = pytest.mark.full

TOKENS = 256
TEXT = "<|im_start|>assistant\n<think>\n</think><tool_call>{}</tool_call><code>x</code><|im_end|>\n"
CONTAINERS = {"safetensors": lambda: hub_folder(SMOL3), "gguf": lambda: peer_gguf("bf16", SMOL3)}


@pytest.fixture(scope="module")
def tokenizer():
    return AutoTokenizer.from_pretrained(hub_folder(SMOL3))


@pytest.fixture(scope="module")
def original(tokenizer):
    """The tokens, and their logits in float32. Widening one layer at a time halves the memory."""

    def widen(layer, *_):
        layer.float()

    def narrow(layer, *_):
        layer.to("meta")

    tokens = tokenizer.encode(PROSE)[:TOKENS]
    model = AutoModelForCausalLM.from_pretrained(hub_folder(SMOL3), dtype=torch.bfloat16)
    for part in (model.model.embed_tokens, model.model.norm, model.lm_head):
        widen(part)
    for layer in model.model.layers:
        layer.register_forward_pre_hook(widen)
        layer.register_forward_hook(narrow)
    with torch.no_grad():
        return tokens, model(torch.tensor([tokens]), use_cache=False).logits[0].numpy()


@pytest.mark.parametrize("container", CONTAINERS)
def test_token_ids(container, tokenizer):
    ours = open_checkpoint(CONTAINERS[container]()).load_tokenizer()
    # Merging never reaches some words of this vocabulary, which are found only whole.
    words = "".join(tokenizer.decode([token]) + "\n" for token in range(100_000, 128_000))
    for text in [*AWKWARD, *jumbles(300), TEXT, PROSE, words]:
        assert ours.encode(text) == tokenizer.encode(text)


@pytest.mark.parametrize(
    ("container", "quantize", "kv", "limit"),
    [
        ("safetensors", "none", "f16", 0.002),
        ("gguf", "none", "f16", 0.002),
        ("safetensors", "q8_0", "f16", 0.01),
        ("safetensors", "auto", "auto", 0.02),
    ],
)
def test_mean_divergence_from_transformers(original, container, quantize, kv, limit):
    tokens, want = original
    options = {"backend": "cpu", "quantize": quantize, "kv": kv, "draft": "none", "context": 512}
    with magnitude.load(CONTAINERS[container](), **options) as engine:
        got = engine.logits(tokens)
    divergence, same = mean_divergence(want, got), (want.argmax(1) == got.argmax(1)).mean()
    print(f"\nmean KL divergence {divergence:.2g} (limit {limit}), same top token {same:.1%}")
    assert divergence <= limit
