"""Replies drawn at random under the mask must parse, and pass the `jsonschema` package's check."""

import json
import random

import jsonschema
import numpy as np
import pytest

from magnitude.errors import RequestError
from tests.chat.families import (
    ASK,
    ONE_OF_EACH_SYNTAX,
    TEMPLATES,
    TEXT,
    TOOLS,
    as_written,
    dictate,
    guide_of,
    model_of,
    parse,
    prepare,
    sorted_out,
    tokens_of,
    turn,
    widened,
)

PROPERTIES = {
    "name": {"type": "string", "minLength": 2, "maxLength": 5},
    "code": {"type": "string", "pattern": "^[a-c]{2}-\\d$"},
    "mode": {"enum": ["a", "ab", 3, None]},
    "size": {"type": "integer", "minimum": 3, "maximum": 40},
    "note": {"anyOf": [TEXT, {"type": "null"}]},
    "flags": {"type": "array", "items": {"type": "boolean"}, "minItems": 1, "maxItems": 3},
    "tree": {"$ref": "#/$defs/tree"},
}
TREE = {
    "type": "object",
    "properties": {"leaf": TEXT, "next": {"$ref": "#/$defs/tree"}},
    "required": ["leaf"],
    "additionalProperties": False,
}
SCHEMA = {
    "type": "object",
    "properties": PROPERTIES,
    "required": ["code", "size"],
    "additionalProperties": False,
    "$defs": {"tree": TREE},
}


def taking(name, schema, **more):
    return {"type": "function", "function": {"name": name, "parameters": schema, **more}}


STRICT = [taking("make", SCHEMA, strict=True), taking("make_all", {}, strict=True)]


def walk(name, prompt, seed, start=""):
    """Random logits that favour whatever closes something, so that replies end."""
    tokenizer, stops = widened()[1], sorted(model_of(name).stop_tokens)
    rng, guide, parts = np.random.default_rng(seed), guide_of(prompt), []
    closers = ['"', "}", "]", ",", "</think>", "<channel|>", '<|"|>']
    closers += ["\n</parameter>", "</｜DSML｜parameter>", "<|channel>thought\n", "<think>"]
    closers += ["\n</parameter>\n<parameter=", "\n</parameter>\n</function>\n</tool_call>"]
    closers += [
        f"</｜DSML｜parameter>\n<{tag}" for tag in ('｜DSML｜parameter name="', "/｜DSML｜invoke>")
    ]
    closers = [tokenizer.encode(text, add_special=False) for text in closers]
    planned = tokenizer.encode(start, add_special=False)
    for _ in range(3000):
        if (mask := guide.mask()) is None:
            mask = np.arange(tokenizer.size + 5) < tokenizer.size
        assert len(mask) == tokenizer.size + 5 and not mask[tokenizer.size :].any()
        if not planned and rng.random() < 0.7:
            planned = list([*closers, stops[:1]][rng.integers(len(closers) + 1)])
        if planned and mask[planned[0]]:
            token = planned.pop(0)
        else:
            token, planned = int(rng.choice(np.flatnonzero(mask))), []
        token = token if guide.forced is None else guide.forced
        if not guide.rejects(token):
            delta = guide.read(token, (), last=False)
            parts += delta.parts
            if delta.finish_reason:
                return sorted_out(parts) if delta.finish_reason == "stop" else None
    raise AssertionError(f"no end to {sorted_out(parts)!r}")


def allows(name, prompt, reply):
    """Whether the grammar alone lets the model write all of this."""
    constraint = prompt.guide.keywords["constraint"].copy()
    for token in tokens_of(reply):
        if not constraint.mask()[token]:
            return False
        constraint.accept(token)
    return all(constraint.mask()[stop] for stop in model_of(name).stop_tokens)


@pytest.fixture
def nothing_relaxed(caplog):
    yield
    assert not caplog.get_records("call")


@pytest.mark.usefixtures("nothing_relaxed")
@pytest.mark.parametrize("name", ONE_OF_EACH_SYNTAX)
class TestEachSyntax:
    def test_a_required_call_fits_its_schema(self, name):
        finished = 0
        for seed in range(10):
            fields = {"thinking": bool(seed % 2), "parallel_calls": seed < 2}
            only = None if seed < 2 else ["make"]
            prompt = prepare(
                name, ASK, STRICT, tool_choice="required", callable_tools=only, **fields
            )
            # A walk that quotes the syntax in a string may leave its call unfinished.
            if not (reply := walk(name, prompt, seed)):
                continue
            (_, answer, calls), finished = reply, finished + 1
            assert not answer.strip() and (len(calls) == 1 or (calls and not only))
            for called, arguments in calls:
                assert called in (only or ["make", "make_all"])
                jsonschema.validate(
                    json.loads(arguments), SCHEMA if called == "make" else {"const": {}}
                )
        assert finished >= (5 if name in ("Qwen3.6", "DeepSeek-V4") else 10)

    def test_a_strict_tool_is_optional_but_exact(self, name):
        prompt = prepare(name, ASK, STRICT, thinking=False)
        good = {
            "code": "ab-1",
            "mode": "ab",
            "size": 40,
            "tree": {"leaf": "x", "next": {"leaf": ""}},
        }
        assert allows(name, prompt, "No need: 1 < 2.") and allows(name, prompt, "")
        assert allows(
            name, prompt, as_written(name, [("make", good)], "" if "Llama" in name else "Ok.")
        )
        for bad in ({"size": 41}, {"code": "ab-x"}, {"mode": "b"}, {"tree": {}}, {"zoo": 1}):
            assert not allows(name, prompt, as_written(name, [("make", good | bad)]))
        assert not allows(name, prompt, as_written(name, [("make", {"code": "ab-1"})]))
        assert not allows(name, prompt, as_written(name, [("unknown", {})]))

    def test_a_single_call_keeps_its_arguments_free(self, name):
        prompt = prepare(
            name, ASK, TOOLS, thinking=False, parallel_calls=False, callable_tools=["edit"]
        )
        one = ("edit", {"text": "a\n", "path": "b", "options": {"x": [1, "y"]}, "new": 2})
        assert allows(name, prompt, as_written(name, [one]))
        assert not allows(name, prompt, as_written(name, [one]) * 2)
        if name != "Llama-3.1":
            assert not allows(name, prompt, as_written(name, [one, one]))
            several = prepare(name, ASK, TOOLS, thinking=False, callable_tools=["edit"])
            assert allows(name, several, as_written(name, [one, one]))
            assert not allows(name, several, as_written(name, [one, ("read", {})]))

    def test_no_call_can_start_when_none_is_wanted(self, name):
        prompt = prepare(name, ASK, TOOLS, thinking=False, tool_choice="none")
        assert prompt.tokens == prepare(name, ASK, TOOLS, thinking=False).tokens
        assert allows(name, prompt, "Some <b>text</b>.")
        assert not allows(name, prompt, as_written(name, [("read", {"path": "a"})]))

    def test_a_schema_leaves_room_for_calls(self, name):
        prompt = prepare(name, ASK, TOOLS, thinking=False, answer_schema={"type": "object"})
        assert allows(name, prompt, as_written(name, [("read", {"path": "a"})]))
        assert not allows(name, prompt, "Words.") and not allows(name, prompt, "[]")
        for answer in ('{"nail": "<tool_call>"}', '{\n  "a": [1]\n}', "{}"):
            assert allows(name, prompt, answer) and parse(prompt, answer) == ("", answer, [])


@pytest.mark.usefixtures("nothing_relaxed")
@pytest.mark.parametrize(
    ("name", "opening", "closing"),
    [
        ("Qwen3", "<think>\n", "\n</think>\n\n"),
        ("Qwen3.6", "", "\n</think>\n\n"),
        ("DeepSeek-V4", "", "</think>"),
        ("gemma-4-31B-it", "<|channel>thought\n", "\n<channel|>"),
    ],
)
def test_fault_16_a_schema_constrains_the_answer_and_not_the_reasoning(name, opening, closing):
    prompt, answer = (
        prepare(name, thinking=True, answer_schema=SCHEMA),
        '{"code": "ab-1", "size": 3}',
    )
    assert allows(name, prompt, f"{opening}Any {{ words <tool_call>.{closing}{answer}")
    assert not allows(name, prompt, f"{opening}{answer}")
    assert not allows(name, prompt, f"{opening}Words.{closing}More words.")
    for seed in range(3):
        reasoning, answer, _ = walk(name, prompt, seed, start=f"{opening}Words")
        assert reasoning.startswith("Words")
        jsonschema.validate(json.loads(answer), SCHEMA)


@pytest.mark.parametrize("name", ["Qwen3", "Qwen3.6"])
def test_fault_8_a_call_that_ends_the_reasoning_counts_if_the_grammar_allows_it(name):
    prompt, good = prepare(name, ASK, STRICT, parallel_calls=False), {"code": "ab-1", "size": 3}
    opening = "<think>\n" if name == "Qwen3" else ""
    fits, breaks = (as_written(name, [("make", good | {"size": size})]) for size in (3, 2))
    for thought, reasoning, count in [
        (fits, "", 1),
        (breaks, breaks, 0),
        (f"{fits}\n{fits}", f"{fits}\n{fits}", 0),
    ]:
        reply = f"{opening}{thought}\n</think>\n\n"
        assert allows(name, prompt, reply)
        found = parse(prompt, reply)
        assert (found[0], len(found[2])) == (reasoning, count)


def random_schema(rng, depth=0):
    """With a value that fits it."""
    kind = rng.randrange(7 if depth > 1 else 10) if depth else 9
    if kind < 7:
        return [
            (TEXT, "a b"),
            (TEXT | {"minLength": 1}, "a\nb"),
            (TEXT | {"maxLength": 9}, "ab"),
            ({"type": "integer"}, 7),
            ({"enum": ["on", "off"]}, "off"),
            ({"anyOf": [{"type": "boolean"}, {"type": "null"}]}, True),
            ({"type": "object"}, {"k": 1}),
        ][kind]
    if kind == 7:
        items, value = random_schema(rng, depth + 1)
        return {"type": "array", "items": items}, [value, value]
    members = {
        f"k{n}": random_schema(rng, depth + 1)
        for n in range(rng.choice([0, 1, 3, 70 >> 6 * depth]))
    }
    required = [key for key in members if rng.random() < rng.choice([0, 0.5, 1])]
    written = [key for key in members if key in required or rng.random() < 0.5]
    schema = {"type": "object", "properties": {key: each[0] for key, each in members.items()}}
    schema |= rng.choice([{}, {"additionalProperties": False}]) | {"required": required}
    return schema, {key: members[key][1] for key in rng.sample(written, len(written))}


@pytest.mark.usefixtures("nothing_relaxed")
@pytest.mark.parametrize("name", ONE_OF_EACH_SYNTAX)
def test_ordinary_schemas_compile_whole_and_allow_their_values_in_any_order(name):
    rng = random.Random(name)
    for _ in range(25):
        schema, value = random_schema(rng)
        prompt = prepare(name, ASK, [taking("make", schema, strict=True)], thinking=False)
        *_, [(_, arguments)], reason = dictate(prompt, as_written(name, [("make", value)]))
        assert (json.loads(arguments), reason) == (value, "stop")


def test_white_space_cannot_go_on_for_ever():
    prompt = prepare("Qwen2.5", answer_schema={"type": "object"})
    for reply in (" " * 50 + "{}", "{" + " " * 50 + "}", "{" + "\n" * 50 + "}", "{}" + "\n" * 50):
        assert not allows("Qwen2.5", prompt, reply)


def test_a_begun_answer_is_continued_within_its_schema():
    def continuing(text):
        messages = [*ASK, turn("assistant", text)]
        return prepare("Qwen3", messages, continues_reply=True, answer_schema=SCHEMA)

    assert allows("Qwen3", continuing('{"code": "ab'), '-1", "size": 3}')
    with pytest.raises(RequestError, match="does not fit"):
        continuing("Well,")


def nested(depth):
    return {"type": "array", "items": nested(depth - 1)} if depth else TEXT


@pytest.mark.parametrize("name", TEMPLATES)
def test_nothing_is_constrained_unasked(name):
    for tools, choice in ((TOOLS, "auto"), (None, "none")):
        prompt = prepare(name, ASK, tools, tool_choice=choice, parallel_calls=False)
        assert guide_of(prompt)._constraint is None


@pytest.mark.parametrize(
    ("tools", "fields", "complaint"),
    [
        (None, {"tool_choice": "required"}, "there is no tool"),
        (TOOLS, {"callable_tools": ["write"]}, "unknown tool: 'write'"),
        ([taking("f", nested(200))], {}, "nested more than 100 deep"),
        (None, {"answer_schema": {"const": {1}}}, "must be JSON"),
    ],
)
def test_an_impossible_request_is_refused(tools, fields, complaint):
    with pytest.raises(RequestError, match=complaint):
        prepare("Qwen3", ASK, tools, **fields)
