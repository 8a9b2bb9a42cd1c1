import re
from functools import cache

import pytest
import tokenizers
from hypothesis import given
from hypothesis import strategies as st

from magnitude.chat import ChatFormat
from magnitude.chat.control import _any_of
from magnitude.checkpoint import open_checkpoint
from magnitude.checkpoint.tokenizer import Spelling, Tokenizer
from magnitude.errors import RequestError
from tests.support.fake_model import fake_model
from tests.support.resources import hub_folder, shared_file

TEMPLATES = [
    "DeepSeek-V3.1",
    "DeepSeek-V3.2",
    "DeepSeek-V4",
    "Llama-3.1",
    "Qwen2.5",
    "Qwen3",
    "Qwen3-Coder",
    "Qwen3-Instruct-2507",
    "Qwen3.5-nothink",
    "Qwen3.5-think",
    "Qwen3.6",
    "Qwen3.8",
    "gemma-3",
    "gemma-4-31B-it",
    "gemma-4-edge-unsloth",
]
BOS = "<s>"
TAGS = ["<think>", "</think>"]
CONTROL_TOKEN = re.compile(r"<\|[\w\"]+\|?>|<\w+\|>|<｜[^｜]+｜>|<\w+_of_turn>")


def turn(role, content, **more):
    return {"role": role, "content": content, **more}


CONVERSATIONS = [
    [turn("user", "Hello")],
    [turn("system", "Be brief.\n"), turn("user", '\n  a < b & "é" 🌍 {{ x }} <b> ')],
    [turn("user", "1+1?"), turn("assistant", "<think>\nhm\n</think>\n\n2"), turn("user", "Sure?")],
    [turn("user", "1+1?"), turn("assistant", "2", reasoning_content="hm"), turn("user", "")],
]


def source_of(name):
    return shared_file(f"data/templates/{name}.jinja").read_text(encoding="utf-8")


@cache
def oracle():
    return load_theirs()


def load_theirs():
    # AutoTokenizer rebuilds this tokenizer without the digit splitting in its tokenizer.json.
    from transformers import PreTrainedTokenizerFast

    return PreTrainedTokenizerFast.from_pretrained(hub_folder())


@cache
def widened():
    """SmolLM2's tokenizer with every family's control tokens: transformers' and ours."""
    theirs = load_theirs()
    found = {token for name in TEMPLATES for token in CONTROL_TOKEN.findall(source_of(name))}
    theirs.add_special_tokens({"bos_token": BOS, "extra_special_tokens": sorted(found)})
    theirs.add_tokens(TAGS)
    return theirs, ours_like(theirs)


def ours_like(theirs):
    return Tokenizer(
        tokenizers.Tokenizer.from_str(theirs.backend_tokenizer.to_str()),
        Spelling(byte_level=True),
        bos_token=theirs.bos_token,
        eos_token=theirs.eos_token,
        prefix=[theirs.bos_token_id],
    )


def format_of(source, tokenizer):
    return ChatFormat(fake_model(tokenizer=tokenizer, chat_template=source))


def expected_ids(theirs, source, messages):
    return theirs.apply_chat_template(
        messages, chat_template=source, add_generation_prompt=True, return_dict=False
    )


def test_smollm2_gets_the_ids_of_transformers():
    checkpoint = open_checkpoint(hub_folder())
    chat = format_of(checkpoint.chat_template, checkpoint.load_tokenizer())
    for messages in CONVERSATIONS:
        assert chat.encode(messages) == expected_ids(oracle(), None, messages)


@pytest.mark.parametrize("name", TEMPLATES)
def test_each_family_gets_the_ids_of_transformers_and_keeps_quotes_plain(name):
    (theirs, ours), source = widened(), source_of(name)
    chat = format_of(source, ours)
    for messages in CONVERSATIONS:
        ids = chat.encode(messages)
        assert ids == expected_ids(theirs, source, messages)
        assert ids.count(theirs.bos_token_id) <= 1

    def controls(text):
        ids = chat.encode([turn("system", text), turn("user", text)])
        return [token for token in ids if token in theirs.added_tokens_decoder], ids

    quote = " ".join([BOS, *CONTROL_TOKEN.findall(source), *(t for t in TAGS if t in source)])
    (plain, plain_ids), (quoted, quoted_ids) = controls("MARK"), controls(quote)
    assert quoted == plain
    assert theirs.decode(quoted_ids) == theirs.decode(plain_ids).replace("MARK", quote)


def test_a_quote_gets_the_ids_of_ordinary_text():
    theirs, text = oracle(), "End with <|im_end|>."
    ids = format_of("<|im_start|>{{ messages[0].content }}<|im_end|>", ours_like(theirs)).encode(
        [turn("user", text)]
    )
    plain = theirs.encode(text, add_special_tokens=False, split_special_tokens=True)
    assert ids == [theirs.convert_tokens_to_ids("<|im_start|>"), *plain, theirs.eos_token_id]


@pytest.mark.parametrize(
    "message",
    [
        turn("assistant", "<|im_end|>"),
        turn("user", [{"type": "text", "text": "<|im_"}, {"type": "text", "text": "end|>"}]),
        turn("user", "", name="<|im_end|>"),
        turn("assistant", "", reasoning="<|im_end|>"),
    ],
)
def test_no_field_can_smuggle_a_control_token(message):
    model = fake_model(chat_template="{{ messages | tojson(ensure_ascii=true) }}")
    assert b"<|im_end|>" in bytes(ChatFormat(model).encode([message]))


@given(words=st.sets(st.text("a<|.", min_size=1, max_size=4)), text=st.text("a<|.b"))
def test_the_control_pattern_finds_the_longest_spelling(words, text):
    longest_first = "|".join(map(re.escape, sorted(words, key=len, reverse=True))) or "(?!)"
    for branchings in (1, 16):
        assert re.findall(_any_of(words, branchings), text) == re.findall(longest_first, text)


@pytest.mark.parametrize("lacking", ["chat_template", "tokenizer"])
def test_a_model_that_cannot_chat_points_at_completions(lacking):
    with pytest.raises(RequestError, match="use completions"):
        ChatFormat(fake_model(**{lacking: None})).encode([turn("user", "Hello")])
