"""A schema is a promise: it is refused if invalid, and a reply that breaks it is an error."""

import os
import signal

import psutil
import pytest

from magnitude import Engine, MagnitudeError, RequestError
from magnitude.chat.grammar import constraint
from magnitude.chat.json_schema.validation import BreachError
from magnitude.chat.syntax import to_json
from tests.chat.families import ASK, TEXT, Forbidden, as_written, dictate, prepare, tool
from tests.support.fake_model import fake_model

AGE = {"type": "integer", "minimum": 1000, "maximum": 1005}
EMAIL = {"type": "string", "pattern": r"^(?!\.)(?!.*\.\.)[a-z.]+@[a-z]+\.[a-z]{2,}$"}
INVALID = {
    "/properties/x": "string",
    "/properties/x/type": {"type": "str"},
    "/properties/x/$ref": {"$ref": "#/$defs/missing"},
    "/properties/x/enum": {"enum": []},
    "/properties/x/minimum": {"type": "integer", "minimum": 3, "maximum": 2},
    "/properties/x/items/minLength": {"items": {"minLength": 3, "maxLength": 2}},
    "/properties/x/pattern": {"type": "string", "pattern": "(/\n"},
    "/properties/x/required": {"type": "object", "required": 3},
    "/properties/x/anyOf/1/$ref": {"anyOf": [TEXT, {"$ref": "urn:example:elsewhere"}]},
}
UNENFORCED = {
    "look-ahead": (EMAIL, "a@b.cd", ".a@b.cd"),
    "unique": ({"type": "array", "items": TEXT, "uniqueItems": True}, ["a", "b"], ["a", "a"]),
    "not": ({"type": "string", "not": {"const": "a"}}, "b", "a"),
    "if": ({"type": "integer", "if": {"minimum": 5}, "then": {"multipleOf": 2}}, 6, 7),
    "long": ({"type": "string", "minLength": 5000}, "ab " * 1700, "short"),
    "old tuple": ({"type": "array", "items": [{"not": {"const": 1}}]}, [2], [1]),
    "letters": ({"type": "string", "pattern": r"^(?=.)\p{L}+$"}, "é", "1"),
}


def beside_age(schema):
    return {"type": "object", "properties": {"age": AGE, "x": schema}, "required": ["age"]}


def as_tool(schema, **more):
    return [{"type": "function", "function": {"name": "make", "parameters": schema, **more}}]


def call_of(name, **arguments):
    return as_written(name, [("make", arguments)])


@pytest.mark.parametrize("place", INVALID)
def test_an_invalid_schema_is_refused_and_its_place_named(place):
    schema = beside_age(INVALID[place])
    for fields in ({"answer_schema": schema}, {"tools": as_tool(schema, strict=True)}):
        with pytest.raises(RequestError) as raised:
            prepare("Qwen3", **fields)
        assert f"invalid at {place}:" in str(raised.value)


@pytest.mark.parametrize("name", ["Qwen3", "Qwen3.6"])
@pytest.mark.parametrize("schema", [*INVALID.values(), EMAIL, {"allOf": [TEXT, {"minLength": 1}]}])
def test_a_tool_that_is_not_strict_loses_only_the_keyword_at_fault(name, schema):
    prompt = prepare(name, ASK, as_tool(beside_age(schema)), tool_choice="required", thinking=False)
    assert dictate(prompt, call_of(name, age=1003))[2] == [("make", '{"age": 1003}')]
    with pytest.raises(Forbidden):
        dictate(prompt, call_of(name, age=10))


@pytest.mark.parametrize("kind", UNENFORCED)
def test_what_a_grammar_cannot_enforce_is_checked_afterwards(kind):
    inner, good, bad = UNENFORCED[kind]
    schema = beside_age(inner)
    answering = prepare("Qwen3.6", answer_schema=schema, thinking=False)
    calling = prepare("Qwen3.6", ASK, as_tool(schema, strict=True), thinking=False)
    for prompt, write in ((answering, to_json), (calling, lambda v: call_of("Qwen3.6", **v))):
        assert dictate(prompt, write({"age": 1001, "x": good}))[3] == "stop"
        with pytest.raises(BreachError, match="the value at /x"):
            dictate(prompt, write({"age": 1001, "x": bad}))
        with pytest.raises(Forbidden):
            dictate(prompt, write({"age": 10, "x": good}))


@pytest.mark.parametrize("name", ["Qwen3.6", "gemma-4-31B-it"])
@pytest.mark.parametrize(
    ("schema", "value"),
    [
        ({"type": "string", "pattern": "^a|b$"}, "axx"),
        ({"type": "array", "prefixItems": [TEXT], "items": AGE}, ["a", 1000]),
        ({"type": "object", "additionalProperties": TEXT}, {"two words": "a"}),
        ({"$ref": "#/properties/x/$defs/A%5BB%5D", "$defs": {"A[B]": TEXT}}, "a"),
    ],
)
def test_the_grammar_allows_what_the_schema_does(name, schema, value):
    prompt = prepare(name, ASK, as_tool(beside_age(schema), strict=True), thinking=False)
    assert dictate(prompt, call_of(name, age=1000, x=value))[3] == "stop"


def nested(depth):
    return {"type": "array", "items": nested(depth - 1)} if depth else TEXT


def chain(length, link):
    steps = {f"d{i}": link({"$ref": f"#/properties/x/$defs/d{i + 1}"}) for i in range(length)}
    return {"$ref": "#/properties/x/$defs/d0", "$defs": steps | {f"d{length}": TEXT}}


HARD = {
    "huge length": {"type": "string", "maxLength": 524288},
    "huge counts": {"type": "array", "minItems": 10**9, "maxItems": 10**30},
    "huge repeats": {"type": "string", "pattern": "^(((a{1,999}){1,999}){1,999}){1,999}$"},
    "not a number": {"type": "number", "minimum": float("nan"), "multipleOf": 0},
    "circular": {"$ref": "#/properties/x"},
    "deep": nested(90),
    "long chain": chain(2500, lambda ref: ref),
    "doubling": chain(40, lambda ref: {"allOf": [ref, {"anyOf": [ref, ref]}]}),
    "wide": {"type": "object", "properties": {f"p{i}": TEXT for i in range(5000)}},
    "huge enum": {"enum": [f"value {i}" for i in range(50_000)]},
    "options": {"type": "string", "x-guidance": {"whitespace_pattern": "("}},
}
SLOW = ("doubling", "long chain", "wide")


@pytest.mark.parametrize(
    "name",
    ["Qwen3.6", *(pytest.param(n, marks=pytest.mark.full) for n in ("Qwen3", "gemma-4-31B-it"))],
)
@pytest.mark.parametrize(
    "kind", [pytest.param(k, marks=[pytest.mark.full] * (k in SLOW)) for k in HARD]
)
def test_a_hard_schema_costs_no_other_tool_its_grammar(name, kind):
    tools = [tool("hard", {"x": HARD[kind]}, ["x"]), *as_tool(beside_age(TEXT))]
    prompt = prepare(name, ASK, tools, thinking=False, tool_choice="required")
    assert dictate(prompt, call_of(name, age=1000))[3] == "stop"
    with pytest.raises(Forbidden):
        dictate(prompt, call_of(name, age=10))


@pytest.mark.parametrize(
    "kind", [pytest.param(k, marks=[pytest.mark.full] * (k in SLOW)) for k in HARD]
)
def test_a_hard_answer_schema_is_refused_or_kept(kind):
    try:
        prompt = prepare("Qwen2.5", answer_schema=beside_age(HARD[kind]))
    except RequestError as error:
        assert "/properties/x" in str(error) or "too complex" in str(error)
        return
    assert dictate(prompt, '{"age": 1000}')[3] == "stop"
    with pytest.raises((Forbidden, BreachError)):
        dictate(prompt, '{"age": 10}')


@pytest.mark.skipif(os.name == "nt", reason="sends POSIX signals")
@pytest.mark.parametrize("number", ["SIGKILL", "SIGSTOP"])
def test_a_lost_child_process_leaves_no_schema_unenforced(number, monkeypatch):
    monkeypatch.setattr(constraint, "MAX_SECONDS", 2)
    prepare("Qwen2.5", answer_schema=beside_age({"const": f"warm {number}"}))
    living = (c for c in psutil.Process().children() if c.status() != psutil.STATUS_ZOMBIE)
    compilers = [child for child in living if "compile_worker" in " ".join(child.cmdline())]
    assert compilers
    for child in compilers:
        child.send_signal(getattr(signal, number))
    schema = beside_age({"const": number})
    with pytest.raises((Forbidden, BreachError)):
        dictate(prepare("Qwen2.5", answer_schema=schema), '{"age": 10}')
    with pytest.raises(Forbidden):
        dictate(prepare("Qwen2.5", answer_schema=schema), '{"age": 10}')
    for child in psutil.Process().children():
        if child.status() == psutil.STATUS_STOPPED:
            child.kill()


def test_python_raises_on_a_breach_and_on_an_answer_cut_by_a_stop_string():
    unique = {"type": "array", "uniqueItems": True}
    with Engine(fake_model("[1, 1]")) as engine:
        with pytest.raises(MagnitudeError, match="/uniqueItems"):
            engine.chat(ASK, schema=unique)
        with pytest.raises(MagnitudeError, match="/uniqueItems"):
            list(engine.chat(ASK, schema=unique, stream=True))
        with pytest.raises(MagnitudeError, match="not JSON"):
            engine.chat(ASK, schema={"type": "array"}, stop=",")
        assert engine.chat(ASK, schema=unique, max_tokens=3).finish_reason == "length"
