"""Chat through the engine: scripted replies, and real SmolLM2-135M under constraints."""

import json

import jsonschema
import pytest
from attrs import evolve

import magnitude
from magnitude import Engine, RequestError
from magnitude.api import Architecture, CallSyntax
from tests.chat.families import ASK, TOOLS, tool, turn
from tests.support.fake_model import CHATML, fake_model
from tests.support.resources import hub_folder

THINKING = CHATML + "{# </think> #}"
CALL = '<tool_call>\n{"name": "read", "arguments": {"path": "a"}}\n</tool_call>'
CITY = {"type": "string", "maxLength": 20}
WEATHER = tool("weather", {"city": CITY, "unit": {"enum": ["C", "F"]}}, ["city", "unit"])
QUESTION = [turn("user", "What is the weather in Paris?")]


def test_reasoning_and_calls_are_set_apart_streamed_or_not():
    reply = f"<think>\nHm.\n</think>\n\nLooking.\n{CALL}"
    with Engine(fake_model(reply, chat_template=THINKING)) as engine:
        whole = engine.chat(ASK, tools=TOOLS)
        deltas = list(engine.chat(ASK, tools=TOOLS, stream=True))
    assert whole.reasoning == "".join(delta.reasoning for delta in deltas) == "Hm."
    assert whole.text == "".join(delta.text for delta in deltas) == "Looking."
    calls = [*whole.tool_calls, *(call for delta in deltas for call in delta.tool_calls)]
    assert [call["function"] for call in calls] == [
        {"name": "read", "arguments": '{"path": "a"}'}
    ] * 2
    assert calls[0]["id"] != calls[1]["id"]


def test_fault_13_a_call_cut_short_ends_with_length_and_can_be_sent_back():
    with Engine(fake_model(CALL)) as engine:
        cut = engine.chat(ASK, tools=TOOLS, max_tokens=CALL.index('"}}'))
        (call,) = cut.tool_calls
        assert (cut.finish_reason, call["function"]["arguments"]) == ("length", '{"path": "a')
        history = [turn("assistant", cut.text, tool_calls=[call]), turn("tool", "Bad JSON.")]
        assert engine.chat([*ASK, *history], tools=TOOLS).finish_reason == "stop"


def test_a_plugin_needs_only_to_spell_out_its_syntax():
    template = CHATML.replace(
        "{% endfor %}",
        "{% for c in message.tool_calls %}<do {{ c.function.name }}>"
        "{% for k, v in c.function.arguments.items() %}<{{ k }}>{{ v }}</>{% endfor %}"
        "<done>{% endfor %}{% endfor %}{# [/plan] #}",
    )
    syntax = CallSyntax(call="<do $name>$arguments<done>", argument="<$key>$value</>")
    family = Architecture(
        name="new", families=(), build=None, reasoning="[plan]$text[/plan]", calls=(syntax,)
    )
    model = fake_model(
        "[plan]Hm.[/plan]<do read><path>1</><lines>2</><done>", chat_template=template
    )
    with Engine(evolve(model, architecture=family)) as engine:
        for choice in ("auto", "required"):
            reply = engine.chat(ASK, tools=TOOLS, tool_choice=choice)
            assert (reply.reasoning, reply.text) == ("Hm.", "")
            assert reply.tool_calls[0]["function"]["arguments"] == '{"path": "1", "lines": 2}'


@pytest.mark.parametrize(("ending", "stop"), [('"lines": 1234}}', "34"), ('"text": "half', None)])
def test_a_call_that_was_ended_early_never_looks_whole(ending, stop):
    with Engine(
        fake_model('<tool_call>\n{"name": "read", "arguments": {' + ending, context=4096)
    ) as engine:
        whole = engine.chat(ASK, tools=TOOLS, stop=stop)
        *_, last = engine.chat(ASK, tools=TOOLS, stop=stop, stream=True)
    for reply in (whole, last):
        assert reply.finish_reason == "length"
        assert not reply.tool_calls[0]["function"]["arguments"].endswith("}")


@pytest.mark.parametrize(
    "fields",
    [{"call": "<$arguments $name>"}, {"call": "$name($arguments)"}, {"argument": "<$key$value>"}],
)
def test_a_pattern_that_cannot_be_parsed_is_refused(fields):
    with pytest.raises(ValueError, match=f"{next(iter(fields))} must"):
        CallSyntax(**{"call": "<$name $arguments>"} | fields)


@pytest.mark.parametrize("option", ["tools", "tool_choice", "schema", "thinking"])
def test_a_bad_option_is_named(option):
    with Engine(fake_model()) as engine, pytest.raises(RequestError) as raised:
        engine.chat(ASK, **{option: "yes"})
    assert raised.value.param == option


@pytest.fixture(scope="module")
def smol():
    with magnitude.load(hub_folder(), kv="f16", context=2048) as engine:
        yield engine


@pytest.mark.parametrize("temperature", [0, 1.5])
def test_a_real_model_makes_a_required_call_and_reads_its_result(smol, temperature):
    options = {"tools": [WEATHER], "temperature": temperature, "seed": 1}
    reply = smol.chat(QUESTION, tool_choice="required", max_tokens=400, **options)
    assert reply.finish_reason == "stop" and reply.tool_calls and not reply.text
    for call in reply.tool_calls:
        arguments = json.loads(call["function"]["arguments"])
        jsonschema.validate(arguments, WEATHER["function"]["parameters"])
    history = [turn("assistant", "", tool_calls=reply.tool_calls), turn("tool", "Rain, 11 C.")]
    answer = smol.chat([*QUESTION, *history], tool_choice="none", max_tokens=20, **options)
    assert answer.text and not answer.tool_calls and "<tool_call>" not in answer.text


@pytest.mark.parametrize("temperature", [0, 1.5])
def test_a_real_model_answers_within_a_schema(smol, temperature):
    properties = {"capital": CITY, "in_europe": {"type": "boolean"}}
    schema = {"properties": properties, "required": [*properties], "additionalProperties": False}
    question = [turn("user", "What is the capital of France?")]
    reply = smol.chat(question, schema=schema | {"type": "object"}, temperature=temperature, seed=1)
    jsonschema.validate(answer := json.loads(reply.text), schema)
    assert temperature or answer["capital"] == "Paris"
