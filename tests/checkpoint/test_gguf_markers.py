"""Turn tokens that a GGUF file has typed as ordinary ones, against llama.cpp's reading of it."""

import json
import re
import subprocess
from itertools import takewhile
from subprocess import PIPE

import pytest
from tokenizers.pre_tokenizers import ByteLevel

from magnitude.catalog.resolve import open_checkpoint
from tests.checkpoint.samples import write_gguf
from tests.support.resources import peer

LETTERS = sorted(ByteLevel.alphabet())
ENDS = "<|eot_id|> <|eom_id|> <|eot|> <|im_end|> <|end|> <end_of_turn> <|endoftext|> <EOT> [EOT]"
ENDS += " [EOS] <|end_of_text|> <eos> <turn|> <|tool_response> <｜end▁of▁sentence｜> [e~["
INFILL = "<|fim_prefix|> <|fim_suffix|> <|fim_middle|> <|fim_pad|> <|repo_name|> <|file_sep|>"
HARMONY = "<|start|> <|channel|> <|message|> <|constrain|> <|end|> <|return|> <|call|>"


def vocabulary(folder, tags, template=None, kind=1, **keys):
    """Its one tag that merging reaches is `<b>`."""
    tokens = ["<s>", "<stop>", *LETTERS, "<b", "<b>", *tags]
    kinds = [3, 3, *[1] * (len(LETTERS) + 2), *[kind] * len(tags)]
    keys = {"model": "gpt2", "pre": "gpt-2", "bos_token_id": 0, "eos_token_id": 1} | keys
    keys |= {"tokens": tokens, "token_type": kinds, "merges": ["< b", "<b >"]}
    metadata = {f"tokenizer.ggml.{key}": value for key, value in keys.items() if value is not None}
    metadata |= {"tokenizer.chat_template": template} if template else {}
    return write_gguf(folder / "vocabulary.gguf", metadata, {})


def llama_cpp(path, text):
    """Its ids for the text, and its end-of-generation tokens."""
    command = [peer("bin/llama-tokenize"), "-m", path, "--stdin", "--ids", "--no-escape", "-v"]
    with subprocess.Popen(command, stdin=PIPE, stdout=PIPE, stderr=PIPE) as process:
        # It drops the rest of its log as it exits, so the text waits until the list is read.
        log = b"".join(takewhile(lambda line: b"max token length" not in line, process.stderr))
        ids, _ = process.communicate(text.encode())
    return json.loads(ids), set(map(int, re.findall(rb"EOG token += (\d+)", log)))


def stops(path):
    checkpoint = open_checkpoint(path)
    return {checkpoint.config["tokenizer.ggml.tokens"][token] for token in checkpoint.stop_tokens}


@pytest.mark.parametrize(
    ("tags", "keys"), [(ENDS, {}), (INFILL, {}), (HARMONY, {}), ("<a>", {"fim_sep_token_id": 9})]
)
@pytest.mark.full
def test_ids_and_stops_agree_with_llama_cpp(tags, keys, tmp_path):
    path = vocabulary(tmp_path, [*tags.split(), "<|unknown|>"], **keys)
    checkpoint, text = open_checkpoint(path), f"a{tags}<|unknown|>b"
    ours = checkpoint.load_tokenizer().encode(text), checkpoint.stop_tokens
    assert ours == llama_cpp(path, text)


@pytest.mark.parametrize("adds", [None, False, True])
@pytest.mark.parametrize("pre", ["llama-bpe", "smaug-bpe", "dbrx", "qwen2", "tekken"])
@pytest.mark.full
def test_a_bos_is_added_as_llama_cpp_adds_it(pre, adds, tmp_path):
    path = vocabulary(tmp_path, [], pre=pre, add_bos_token=adds)
    assert open_checkpoint(path).load_tokenizer().adds_bos == (llama_cpp(path, "a")[0][0] == 0)


@pytest.mark.full
def test_sentencepiece_has_its_usual_bos_and_eos_where_a_file_names_none(tmp_path):
    tokens = ["<unk>", "<s>", "</s>", "▁", "a", *(f"<0x{byte:02X}>" for byte in range(256))]
    keys = {"model": "llama", "tokens": tokens, "token_type": [2, 3, 3, 1, 1, *[6] * 256]}
    path = write_gguf(tmp_path / "a.gguf", {f"tokenizer.ggml.{k}": v for k, v in keys.items()}, {})
    checkpoint = open_checkpoint(path)
    assert (checkpoint.load_tokenizer().encode("a"), checkpoint.stop_tokens) == llama_cpp(path, "a")


@pytest.mark.parametrize("pre", ["gpt-2", "llama-bpe"])
def test_the_tags_that_a_template_writes_are_one_token_each(pre, tmp_path):
    written = ["<|im_start|>", "<｜User｜>", "[INST]", "[/INST]", "<think>", "<start_of_turn>"]
    path = vocabulary(tmp_path, [*written, "<|other|>", "[i]"], " ".join(written) + "[i]", pre=pre)
    tokenizer = open_checkpoint(path).load_tokenizer()
    ids = tokenizer.encode("".join(written), add_special=False)
    assert [tokenizer.token_bytes(token).decode() for token in ids] == written
    assert tokenizer.decode(ids) == "<think><start_of_turn>"
    assert tokenizer.encode("[INST]", parse_special=False) != tokenizer.encode("[INST]")
    assert not any(tokenizer.is_marker(tokenizer.token_id(tag)) for tag in ("<|other|>", "[i]"))


def test_a_template_may_build_its_tags_from_roles(tmp_path):
    path = vocabulary(tmp_path, ["<|user|>"], "{{ '<|' + message.role + '|>' }}")
    assert len(open_checkpoint(path).load_tokenizer().encode("<|user|>")) == 1


def test_a_tag_that_merging_reaches_stays_an_ordinary_token(tmp_path):
    tokenizer = open_checkpoint(vocabulary(tmp_path, [], "<b>", model="gemma4")).load_tokenizer()
    assert tokenizer.encode("<b>", add_special=False) == [tokenizer.token_id("<b>")]
    assert not tokenizer.is_marker(tokenizer.token_id("<b>"))


@pytest.mark.parametrize(
    ("kind", "template", "ends"),
    [(1, None, False), (4, None, False), (3, None, True), (1, "</s>", True)],
)
def test_a_closing_tag_of_html_ends_no_answer(kind, template, ends, tmp_path):
    assert ("</s>" in stops(vocabulary(tmp_path, ["</s>"], template, kind))) == ends
