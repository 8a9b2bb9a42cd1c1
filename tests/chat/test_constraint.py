"""Replies drawn at random under the mask must parse, and pass the `jsonschema` package's check."""

import json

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
    model_of,
    parse,
    prepare,
    spelled,
    tool,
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
    rng, constraint, tokens = np.random.default_rng(seed), prompt.constraint(), []
    closers = ['"', "}", "]", ",", "</think>", "<channel|>", '<|"|>']
    closers += ["\n</parameter>", "</｜DSML｜parameter>", "<|channel>thought\n", "<think>"]
    closers = [tokenizer.encode(text, add_special=False) for text in closers]
    planned = tokenizer.encode(start, add_special=False)
    for _ in range(3000):
        mask = constraint.mask()
        assert len(mask) == tokenizer.size + 5 and not mask[tokenizer.size :].any()
        if not planned and rng.random() < 0.7:
            planned = list([*closers, stops[:1]][rng.integers(len(closers) + 1)])
        if planned and mask[planned[0]]:
            token = planned.pop(0)
        else:
            token, planned = int(rng.choice(np.flatnonzero(mask))), []
        if token in stops:
            return parse(
                prompt,
                [
                    spelled(
                        [t for t in tokens if not tokenizer.is_special(t) or t in prompt.markers]
                    )
                ],
            )
        constraint.accept(token)
        tokens.append(token)
    raise AssertionError(f"no end to {spelled(tokens)!r}")


def allows(name, prompt, reply):
    constraint = prompt.constraint()
    for token in widened()[1].encode(reply, add_special=False):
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
        for seed in range(6):
            fields = {"thinking": bool(seed % 2), "parallel_calls": seed < 2}
            only = None if seed < 2 else ["make"]
            prompt = prepare(
                name, ASK, STRICT, tool_choice="required", callable_tools=only, **fields
            )
            _, answer, calls = walk(name, prompt, seed)
            assert not answer.strip() and (len(calls) == 1 or (calls and not only))
            for called, arguments in calls:
                assert called in (only or ["make", "make_all"])
                jsonschema.validate(
                    json.loads(arguments), SCHEMA if called == "make" else {"const": {}}
                )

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
        prompt = prepare(name, ASK, TOOLS, thinking=False, parallel_calls=False)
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
        (f"{fits}\n{fits}", fits, 1),
    ]:
        reply = f"{opening}{thought}\n</think>\n\n"
        assert allows(name, prompt, reply)
        found = parse(prompt, reply)
        assert (found[0], len(found[2])) == (reasoning, count)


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


def chain(length, link):
    steps = {f"d{i}": link({"$ref": f"#/properties/x/$defs/d{i + 1}"}) for i in range(length)}
    return {"$ref": "#/properties/x/$defs/d0", "$defs": steps | {f"d{length}": TEXT}}


HARD = {
    "look-ahead": {"type": "array", "items": {"type": "string", "pattern": "^(?!a)(b)\\1$"}},
    "bad pattern": {"type": "string", "pattern": "(/\n"},
    "huge length": {"type": "string", "maxLength": 524288},
    "huge counts": {"type": "array", "minItems": 10**9, "maxItems": 10**30},
    "huge repeats": {"type": "string", "pattern": "^(((a{1,999}){1,999}){1,999}){1,999}$"},
    "unsatisfiable": {"type": "integer", "minimum": 3, "maximum": 2},
    "not a number": {"type": "number", "minimum": float("nan"), "multipleOf": 0},
    "unknown type": {"type": "path", "required": 3, "properties": [], "enum": 4},
    "unsupported": {"not": TEXT, "uniqueItems": True, "format": "odd", "if": {}, "then": {}},
    "remote": {"$ref": "https://example.invalid/schema.json"},
    "circular": {"$ref": "#/properties/x"},
    "deep": nested(90),
    "long chain": chain(2500, lambda ref: ref),
    "doubling": chain(40, lambda ref: {"allOf": [ref, {"anyOf": [ref, ref]}]}),
    "wide": {"type": "object", "properties": {f"p{i}": TEXT for i in range(5000)}},
    "huge enum": {"enum": [f"value {i}" for i in range(50_000)]},
    "options": {"type": "string", "x-guidance": {"whitespace_pattern": "("}},
}


@pytest.mark.parametrize(
    "name",
    ["Qwen3.6", *(pytest.param(n, marks=pytest.mark.full) for n in ("Qwen3", "gemma-4-31B-it"))],
)
@pytest.mark.parametrize("kind", HARD)
def test_fault_15_what_cannot_be_compiled_is_relaxed_and_served(name, kind):
    tools = [tool("hard", {"x": HARD[kind]}, ["x"], strict=True), *STRICT]
    prompt = prepare(name, ASK, tools, thinking=False)
    assert allows(name, prompt, "Hi!")
    assert allows(name, prompt, as_written(name, [("make", {"code": "ab-1", "size": 3})]))
    assert not allows(name, prompt, as_written(name, [("make", {"code": "ab-1", "size": 2})]))


@pytest.mark.parametrize("kind", HARD)
def test_fault_15_a_hard_answer_schema_still_gives_an_object(kind):
    schema = {"type": "object", "properties": {"x": HARD[kind]}}
    prompt = prepare("Qwen2.5", answer_schema=schema)
    assert allows("Qwen2.5", prompt, "{}") and not allows("Qwen2.5", prompt, "1")


def test_relaxing_keeps_the_structure_and_says_so(caplog):
    schema = {"type": "object", "properties": {"x": HARD["look-ahead"]}, "required": ["x"]}
    prompt = prepare("Qwen2.5", answer_schema=schema)
    assert allows("Qwen2.5", prompt, '{"x": ["a"]}') and not allows("Qwen2.5", prompt, '{"x": [1]}')
    assert "too complex" in caplog.text


@pytest.mark.parametrize("name", TEMPLATES)
def test_nothing_is_constrained_unasked(name):
    assert prepare(name, ASK, TOOLS).constraint is None
    assert prepare(name, tool_choice="none", parallel_calls=False).constraint is None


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
