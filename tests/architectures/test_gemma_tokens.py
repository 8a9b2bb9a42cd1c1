"""The tokens that start a text, end a turn or are never sampled, whatever a file leaves out."""

import json
from contextlib import closing

import pytest
import tokenizers
from tokenizers import decoders, normalizers

import magnitude
from magnitude import MagnitudeError
from magnitude.catalog.resolve import open_checkpoint
from magnitude.loader.load import load_model
from magnitude.loader.options import EngineOptions
from tests.architectures import gemma_models as gemma
from tests.support.edits import assert_same_logits
from tests.support.parity import convert, rewritten

SIZE = gemma.SIZES["vocab_size"]
COMMON = {0: "<pad>", 1: "<eos>", 2: "<bos>", 3: "<unk>"}
MARKERS = {
    "3-1B": COMMON | {106: "<end_of_turn>", 212: "</s>"},
    "4-12B": COMMON | {50: "<|tool_response>", 106: "<turn|>", 212: "</s>"},
}


def with_tokenizer(name, folder):
    """It declares only `<eos>` as an end, and says that texts have no BOS."""
    folder, markers = rewritten(gemma.tiny(name).folder, folder), MARKERS[name]
    rest = iter(["a", "b", "ab", "▁", *(f"<0x{byte:02X}>" for byte in range(256))])
    pieces = [markers.get(token) or next(rest, f"<unused{token}>") for token in range(SIZE)]
    vocabulary = {piece: token for token, piece in enumerate(pieces)}
    backend = tokenizers.Tokenizer(
        tokenizers.models.BPE(vocabulary, [("a", "b")], byte_fallback=True)
    )
    backend.normalizer = normalizers.Replace(" ", "▁")
    backend.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback()])
    backend.add_special_tokens(list(markers.values()))
    backend.save(str(folder / "tokenizer.json"))
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "add_bos_token": False}
    settings |= {"bos_token": "<bos>", "eos_token": "<eos>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return folder


def as_early_conversions(conversion):
    """With the real vocabulary step, but saying that there is no BOS."""
    writer = conversion.base.gguf.GGUFWriter
    writer.add_add_bos_token = lambda self, _: self.add_bool("tokenizer.ggml.add_bos_token", False)
    conversion.base.TextModel._set_vocab_none = lambda self: type(self).set_vocab(self)


@pytest.mark.parametrize(
    ("name", "container", "stops"),
    [
        ("3-1B", "safetensors", {1, 106}),
        ("4-12B", "safetensors", {1, 50, 106}),
        ("4-12B", "gguf", {1, 50, 106}),
    ],
)
def test_texts_start_with_one_bos_and_turns_end(name, container, stops, tmp_path):
    path = with_tokenizer(name, tmp_path / "model")
    if container == "gguf":
        path = convert(path, prepare=as_early_conversions)
        assert open_checkpoint(path).config["tokenizer.ggml.add_bos_token"] is False
    with closing(load_model(path, EngineOptions(backend="reference", kv="f32"))) as model:
        assert model.stop_tokens == stops
        expected = [2, model.tokenizer.token_id("ab")]
        assert model.tokenizer.encode("ab") == model.tokenizer.encode("<bos>ab") == expected


@pytest.mark.parametrize("name", MARKERS)
def test_sampling_defaults_give_way_to_the_checkpoints(name, tmp_path):
    folder = rewritten(gemma.tiny(name).folder, tmp_path / "model")
    usual = {"temperature": 1.0, "top_p": 0.95, "top_k": 64}
    for stated, expected in [({}, usual), ({"top_k": 5}, {"top_k": 5})]:
        (folder / "generation_config.json").write_text(json.dumps(stated))
        with closing(load_model(folder, EngineOptions(backend="reference"))) as model:
            assert model.sampling == expected


def suppressing(tokens, folder):
    folder = rewritten(gemma.tiny("4-12B").folder, folder)
    (folder / "generation_config.json").write_text(json.dumps({"suppress_tokens": tokens}))
    return folder


@pytest.mark.parametrize("container", ["safetensors", "gguf"])
def test_suppressed_tokens_keep_their_logits_but_are_never_sampled(container, tmp_path):
    tiny = gemma.tiny("4-12B")
    ranked = (-tiny.logits[7]).argsort().tolist()
    suppressed, allowed = ranked[:-5], ranked[-5:]
    path = suppressing([*suppressed, SIZE + 9], tmp_path / "model")
    path = convert(path) if container == "gguf" else path
    assert_same_logits(tiny, path)
    with magnitude.load(path, backend="reference", kv="f32", quantize="none") as engine:

        def generate(**options):
            return engine.generate(tiny.tokens[:8], **options).tokens

        assert generate(temperature=0, max_tokens=1) == allowed[:1]
        favoured = {"logit_bias": {suppressed[0]: 100}, "presence_penalty": 1}
        assert set(generate(temperature=1, seed=0, max_tokens=30, **favoured)) <= set(allowed)


@pytest.mark.parametrize(
    ("tokens", "message"), [(["<eos>"], "must hold token ids"), ([*range(SIZE)], "every token")]
)
def test_bad_suppress_tokens_are_refused(tokens, message, tmp_path):
    with pytest.raises(MagnitudeError, match=f"suppress_tokens .*{message}"):
        magnitude.load(suppressing(tokens, tmp_path / "model"), backend="reference")
