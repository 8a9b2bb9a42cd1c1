import json

import openai
import pytest
from hypothesis import given
from hypothesis import strategies as st

from magnitude.chat.messages.custom_tools import freeform_input
from tests.server.conftest import RESPONSES, call_text
from tests.server.talks import READ, STRICT, checked_response

PATCH = '*** Begin Patch\n+  "é" \\n 🌍\n*** End Patch\n'
GRAMMAR = {"type": "grammar", "syntax": "lark", "definition": "start: begin hunk+"}


def function(name):
    return {"type": "function", **READ, "name": name}


def namespace(name, *tools):
    return {"type": "namespace", "name": name, "description": "", "tools": list(tools)}


def respond(site, stream=False, **fields):
    client = site.client.with_options(**STRICT)
    answer = client.responses.create(**{"model": "m", "input": "Go", **fields}, stream=stream)
    return checked_response(list(answer)) if stream else answer


@pytest.mark.parametrize("stream", [False, True])
def test_namespaced_tools_come_back_in_two_fields_even_when_names_collide(site, stream):
    tools = [
        function("a__b__c"),
        namespace("a", function("b__c")),
        namespace("a__b", function("c")),
        {"type": "web_search"},
    ]
    respond(site, tools=tools)
    listed = [line for line in site.puppet.prompts[0].splitlines() if "Reads a file" in line]
    names = [json.loads(line)["name"] for line in listed]
    site.puppet.reply = reply = "\n".join(call_text(name, path="p") for name in names)
    calls = respond(site, stream, tools=tools, input="Call").output
    assert [(c.namespace, c.name) for c in calls] == [
        (None, "a__b__c"),
        ("a", "b__c"),
        ("a__b", "c"),
    ]
    respond(site, tools=tools, input=[{"role": "user", "content": "Replay"}, *calls])
    assert reply in site.puppet.prompts[-1]


@pytest.mark.parametrize("stream", [False, True])
def test_a_freeform_tool(site, stream):
    tools = [{"type": "custom", "name": "apply_patch", "format": GRAMMAR}]
    site.puppet.reply = call_text("apply_patch", input=PATCH)
    (call,) = respond(site, stream, tools=tools).output
    assert (call.type, call.name, call.input) == ("custom_tool_call", "apply_patch", PATCH)
    assert GRAMMAR["definition"] in site.puppet.prompts[0]
    result = {"type": "custom_tool_call_output", "call_id": call.call_id, "output": "Applied"}
    respond(site, tools=tools, input=[{"role": "user", "content": "Go"}, call, result])
    assert json.dumps(PATCH, ensure_ascii=False) in site.puppet.prompts[1]
    assert "Applied" in site.puppet.prompts[1]


@given(st.text(), st.booleans(), st.data())
def test_freeform_text_is_whole_or_absent(text, ascii_only, data):
    arguments = json.dumps({"input": text}, ensure_ascii=ascii_only)
    assert freeform_input(arguments) == text
    assert freeform_input(arguments[: data.draw(st.integers(0, len(arguments) - 1))]) is None


def test_what_codex_sends(site):
    body = {
        "instructions": "Rules",
        "input": [
            {"type": "additional_tools", "role": "developer", "tools": [function("late")]},
            {"type": "message", "role": "developer", "content": "Sandbox"},
            {"role": "user", "content": [{"type": "input_text", "text": t} for t in "AB"]},
            {"type": "reasoning", "summary": [{"type": "summary_text", "text": "Hmm"}]},
            {"type": "web_search_call", "status": "completed"},
            {"role": "assistant", "content": [{"type": "output_text", "text": "Yes"}]},
            {"type": "reasoning", "summary": [], "content": None, "encrypted_content": "x"},
            {"role": "user", "content": "More"},
        ],
        "reasoning": {"effort": "low", "summary": "auto"},
        "include": ["reasoning.encrypted_content"],
        "text": {"verbosity": "low"},
        "store": False,
        "prompt_cache_key": "k",
        "client_metadata": {},
    }
    assert site.http.post(RESPONSES, json=body).json()["status"] == "completed"
    (prompt,) = site.puppet.prompts
    assert prompt.startswith("thinking=True;effort=low;<|im_start|>system\nRules\n\nSandbox")
    assert '"late"' in prompt and "A\n\nB" in prompt and "Hmm\n</think>\n\nYes" in prompt


@pytest.mark.parametrize("empty", ["", []])
def test_an_empty_probe(site, empty):
    assert respond(site, input=empty, max_output_tokens=1).usage.output_tokens == 1


def test_reasoning_tokens_are_counted(site):
    site.puppet.reply = f"<think>\n{'x' * 50}\n</think>\n\n{'y' * 50}"
    assert 50 <= respond(site).usage.output_tokens_details.reasoning_tokens <= 70


@pytest.mark.parametrize(
    "fields",
    [{"previous_response_id": "resp_1"}, {"input": [{"type": "item_reference", "id": "1"}]}],
)
def test_stored_responses_are_refused(site, fields):
    with pytest.raises(openai.BadRequestError, match="send the whole history"):
        respond(site, **fields)


def test_the_clients_own_stream_helper(site):
    site.puppet.reply = f"<think>\nHm\n</think>\n\nHi\n{call_text('read', path='a')}"
    with site.client.responses.stream(model="m", input="Go", tools=[function("read")]) as stream:
        output = stream.get_final_response().output
    assert [item.type for item in output] == ["reasoning", "message", "function_call"]
