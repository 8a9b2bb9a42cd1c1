"""Folders as tools other than a model's publisher save them."""

from contextlib import closing

import pytest
import tokenizers
from attrs import evolve
from transformers import LlamaConfig, PreTrainedTokenizerFast, SmolLM3Config

from magnitude.api import CheckpointError
from magnitude.catalog.resolve import open_checkpoint
from magnitude.loader.load import load_model
from magnitude.loader.options import EngineOptions
from tests.architectures import gemma_models
from tests.architectures.deepseek_models import tiny_deepseek
from tests.architectures.qwen_models import tiny_qwen
from tests.support.edits import assert_same_logits, by_default, scratch
from tests.support.full_size import build_graph
from tests.support.parity import tiny_model

SIZES = {"vocab_size": 64, "hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1}
SIZES |= {"num_attention_heads": 2, "num_key_value_heads": 1, "pad_token_id": None}
TIED = {
    "llama": lambda folder: tiny_model(LlamaConfig(**SIZES, tie_word_embeddings=True), folder),
    "smollm3": lambda folder: tiny_model(SmolLM3Config(**SIZES), folder),
    "qwen2": lambda _: tiny_qwen("qwen2"),
    "qwen3.5": lambda _: tiny_qwen("qwen3.5"),
    "gemma3": lambda _: gemma_models.tiny("3-1B"),
    "gemma4": lambda _: gemma_models.tiny("4-E2B"),
    "deepseek": lambda _: tiny_deepseek("v2", scratch()),
}


def with_only_the_head(folder):
    """`safetensors.torch.save_model` keeps the first in the alphabet of a tensor's names."""
    checkpoint = open_checkpoint(folder)
    tensors = dict(checkpoint.tensors)
    (name,) = (name for name in tensors if name.endswith("embed_tokens.weight"))
    head = (
        "language_model.lm_head.weight" if name.startswith("language_model") else "lm_head.weight"
    )
    assert head not in tensors
    tensors[head] = evolve(tensors.pop(name), name=head)
    return evolve(checkpoint, tensors=tensors)


@pytest.mark.parametrize("family", by_default(["llama", "qwen2", "gemma3"], TIED))
def test_a_tied_model_may_store_only_its_head(family, tmp_path):
    tiny = TIED[family](tmp_path)
    checkpoint = with_only_the_head(tiny.folder)
    assert_same_logits(tiny, checkpoint)
    untied = {**checkpoint.config, "tie_word_embeddings": False}
    if "text_config" in untied:
        untied["text_config"] = untied["text_config"] | {"tie_word_embeddings": False}
    with pytest.raises(CheckpointError, match=r"lacks the tensor .*embed_tokens"):
        build_graph(evolve(checkpoint, config=untied))


def test_the_tokenizers_eos_stops_too_and_a_chats_bos_is_left_to_the_template(tmp_path):
    tiny_model(LlamaConfig(**SIZES, eos_token_id=2), tmp_path)
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({"a": 0, "<s>": 1, "</s>": 2}, []))
    roles = {"bos_token": "<s>", "eos_token": "<|end|>", "add_bos_token": True}
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, **roles)
    tokenizer.save_pretrained(tmp_path)
    assert "added_tokens_decoder" not in (tmp_path / "tokenizer_config.json").read_text()
    options = EngineOptions(backend="reference", kv="f32", quantize="none")
    with closing(load_model(tmp_path, options, tune=False)) as model:
        assert model.stop_tokens == {2, tokenizer.eos_token_id} == {2, 3}
        assert (model.tokenizer.adds_bos, model.chat_bos) == (True, False)
