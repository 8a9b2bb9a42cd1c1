"""How a Qwen's texts start, end and are sampled, whatever a file leaves out."""

import json
from contextlib import closing

import pytest
import tokenizers
from tokenizers import decoders, pre_tokenizers

from magnitude.loader.load import load_model
from magnitude.loader.options import EngineOptions
from tests.architectures.qwen_models import tiny_qwen
from tests.support.parity import rewritten

END_OF_TEXT, END_OF_TURN = 256, 258


def loaded(folder):
    return closing(load_model(folder, EngineOptions(backend="reference", kv="f32")))


def test_a_turn_ends_though_the_config_lists_only_the_end_of_text(tmp_path):
    def as_published(config):
        ids = {"bos_token_id": END_OF_TEXT, "eos_token_id": END_OF_TEXT}
        return config | {"text_config": config["text_config"] | ids}

    folder = rewritten(tiny_qwen("qwen3.5").folder, tmp_path / "model", config=as_published)
    letters = {letter: i for i, letter in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(letters, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(["<|endoftext|>", "<|im_start|>", "<|im_end|>"])
    backend.save(str(folder / "tokenizer.json"))
    with loaded(folder) as model:
        assert model.stop_tokens == {END_OF_TEXT, END_OF_TURN}
        assert model.tokenizer.encode("a") == [letters["a"]]  # and there is no BOS


@pytest.mark.parametrize(
    ("variant", "stated", "expected"),
    [
        ("qwen2", {}, {"temperature": 0.7, "top_p": 0.8, "top_k": 20}),
        ("qwen3.5", {}, {"temperature": 0.6, "top_p": 0.95, "top_k": 20}),
        ("qwen3.5", {"top_p": 0.5}, {"top_p": 0.5}),
    ],
)
def test_sampling_defaults_give_way_to_the_checkpoints(variant, stated, expected, tmp_path):
    folder = rewritten(tiny_qwen(variant).folder, tmp_path / "model")
    (folder / "generation_config.json").write_text(json.dumps(stated))
    with loaded(folder) as model:
        assert model.sampling == expected
