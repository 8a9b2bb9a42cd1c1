import pytest
import torch
from transformers import Olmo2Config, Olmo2ForCausalLM

from magnitude.testing import check_architecture, check_plugin


def test_it_registers():
    assert check_plugin("olmo2") == {"architectures": ["olmo2"]}


@pytest.mark.parametrize(
    ("backend", "kv", "tolerance"), [("reference", "f32", 1e-4), ("cpu", "f16", 1e-2)]
)
def test_it_matches_transformers(backend, kv, tolerance, tmp_path):
    torch.manual_seed(0)
    config = Olmo2Config(
        vocab_size=320,
        hidden_size=128,
        intermediate_size=256,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        eos_token_id=0,
        initializer_range=0.1,
    )
    model, tokens = Olmo2ForCausalLM(config).eval(), torch.randint(320, (1, 150))
    with torch.no_grad():
        for name, gain in model.named_parameters():
            if "norm" in name:
                gain.uniform_(0.5, 1.5)
        logits = model(tokens).logits[0].numpy()
    model.save_pretrained(tmp_path)
    check_architecture(
        tmp_path, tokens[0].tolist(), logits, backend=backend, kv=kv, tolerance=tolerance
    )
