"""Replies as each published template writes them come back whole, with no plugin's help."""

import json
import random

import pytest

from magnitude.chat.parsing.parser import ReplyParser
from tests.chat.families import TEXT, dictate, marked, read, sorted_out, tool, turn
from tests.chat.published import (
    NAMES,
    NO_CHAT,
    chat_of,
    prepare,
    source_of,
    their_reply,
    tokenizers_of,
)
from tests.support.edits import by_default

PROPERTIES = {
    "path": TEXT,
    "text": TEXT,
    "count": {"type": "integer"},
    "force": {"type": "boolean"},
    "items": {"type": "array"},
    "options": {"type": "object", "additionalProperties": TEXT},
}
PROPERTIES = {key: schema | {"description": key} for key, schema in PROPERTIES.items()}
TOOLS = [tool("edit", PROPERTIES, ["path"]), tool("edit_all", {"path": PROPERTIES["path"]})]
STRICT = [tool("edit", PROPERTIES, ["path"], strict=True), tool("edit_all", {"path": TEXT})]
AWKWARD = {
    "count": -12,
    "force": False,
    "items": ["it's", 'say "x"', 2.5, None, {"deep": [True]}],
    "options": {"a b": "c,d}"},
    "path": "007",
    "text": '  if a < b && c > "d":\n\tprint(\'é🌍\\n\', {"k": [1]}, <b>x</b>)\n\n',
}
ASK = [turn("user", "Go on.")]
NO_CALLS = {
    *("HuggingFaceTB-SmolLM3-3B", "LFM2-8B-A1B", "LFM2.5-Instruct", "Qwen3-ASR"),
    *("google-gemma-2-2b-it", "ibm-granite-granite-3.3-2B-Instruct", "llama-cpp-rwkv-world"),
    "microsoft-Phi-3.5-mini-instruct",
}
UNREADABLE = {"MiniMax-M3", "meetkai-functionary-medium-v3.2"}
UNESCAPED = {"LFM2.5-8B-A1B", "LFM2.5-VL"}
"""They put a string between Python's quotes without escaping it, so not every one can come back."""
NOT_AS_THE_GRAMMAR = {
    "CohereForAI-c4ai-command-r-plus-tool_use",  # It indents its JSON.
    "deepseek-ai-DeepSeek-R1-Distill-Llama-8B",  # It closes only a group of several calls.
}
DERIVED = sorted(set(NAMES) - NO_CALLS - NO_CHAT - UNREADABLE)


def test_enough_templates_are_covered():
    assert len(set(DERIVED) - UNESCAPED) >= 52


def written(name, calls, **more):
    return their_reply(name, ASK, TOOLS, calls, **more)


@pytest.mark.parametrize(
    "with_tags", [True, pytest.param(False, marks=pytest.mark.full)], ids=["tokens", "spelled"]
)
@pytest.mark.parametrize("name", by_default(DERIVED[::3], DERIVED))
def test_awkward_arguments_come_back_however_the_stream_is_cut(name, with_tags):
    prompt = prepare(name, ASK, TOOLS, with_tags, thinking=False)
    awkward = AWKWARD | ({"text": "a < b\n\t'é🌍' \"c\" d"} if name in UNESCAPED else {})
    calls = [("edit", awkward), ("edit_all", {"path": "b"})]
    if not (reply := written(name, calls)) or "edit_all" not in reply:
        reply = written(name, calls := calls[:1])
    reasoning, text, found = read(prompt, reply)
    assert (reasoning.strip(), text.strip(), found) == ("", "", calls)

    rng, units = random.Random(name), marked(prompt, reply)
    for end in rng.sample(range(len(units)), 25):
        parser = ReplyParser(prompt.expected)
        parts = parser.feed(units[:end]) + parser.finish(cut_short=True)
        for (_, arguments), (_, wanted) in zip(
            sorted_out(parts)[2][: parser.whole_calls], calls, strict=False
        ):
            assert json.loads(arguments) == wanted

    tokenizer = tokenizers_of(source_of(name), with_tags)[1]
    for choice in ("auto", "required"):
        prompt = prepare(name, ASK, STRICT, with_tags, thinking=False, tool_choice=choice)
        plain = [("edit", {"count": 3, "path": "a b"})]
        if name in NOT_AS_THE_GRAMMAR:
            continue
        *_, found, reason = dictate(prompt, written(name, plain), tokenizer)
        assert ([(n, json.loads(a)) for n, a in found], reason) == (plain, "stop")


@pytest.mark.parametrize("name", by_default(DERIVED[1::3], DERIVED))
def test_reasoning_and_an_answer_lose_their_frames(name):
    reply = their_reply(name, ASK, TOOLS, text="It is 4.", reasoning="Two and two.")
    reasoning, text, calls = read(prepare(name, ASK, TOOLS, effort="high"), reply)
    assert reasoning.strip() == ("Two and two." if "Two and two." in reply else "")
    assert (text.strip(), calls) == ("It is 4.", [])


@pytest.mark.parametrize("name", sorted(NO_CALLS | UNREADABLE))
def test_the_rest_say_that_they_get_the_generic_format(name, caplog):
    caplog.set_level("INFO", "magnitude")
    chat_of.cache_clear()
    prompt = prepare(name, ASK, TOOLS, thinking=False)
    assert "the generic format is used" in caplog.text
    reply = '<tool_call>\n{"name": "edit", "arguments": {"path": "a"}}\n</tool_call>'
    assert read(prompt, reply)[2] == [("edit", {"path": "a"})]


@pytest.mark.parametrize("name", ["openai-gpt-oss-120b", "upstage-Solar-Open-100B"])
def test_a_prompt_that_ends_like_reasoning_does_not_forbid_it(name):
    assert prepare(name, ASK, TOOLS, tool_choice="required").expected.reasoning == "possible"
