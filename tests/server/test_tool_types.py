"""Every tool that a client runs is offered or refused, and no half call passes for a whole one."""

import json

import anthropic
import openai
import pytest
from openai.lib.streaming.chat import ChatCompletionStreamState

from tests.server.asking import read_as, refusal
from tests.server.conftest import HELLO, call_text
from tests.server.talks import READ, STRICT, MessagesTalk
from tests.server.test_responses import GRAMMAR, PATCH, function, namespace
from tests.support.fake_model import fake_model

STREAMS = pytest.mark.parametrize("stream", [False, True])
CUSTOM = {
    "type": "custom",
    "custom": {"name": "patch", "format": {"type": "grammar", "grammar": GRAMMAR}},
}
FUNCTION = {"type": "function", "function": READ}
SEARCH = {
    "type": "tool_search",
    "execution": "client",
    "description": "Finds more tools.",
    "parameters": {"type": "object", "properties": {"query": {"type": "string"}}},
}
HALF_PATCH = call_text("patch", input=PATCH).partition("*** End")[0]


def chat(site, stream, **fields):
    answer = site.chat(stream=stream, **fields)
    if stream:
        state = ChatCompletionStreamState()
        for chunk in answer:
            state.handle_chunk(chunk)
        answer = state.current_completion_snapshot
    (choice,) = answer.choices
    return choice.message.to_dict(warnings=False), choice.finish_reason


def respond(site, stream=False, **fields):
    client = site.client.with_options(**STRICT)
    answer = client.responses.create(**{"model": "m", "input": "Go", **fields}, stream=stream)
    if not stream:
        return answer
    *events, last = answer
    done = [event.item for event in events if event.type == "response.output_item.done"]
    assert done == last.response.output  # Codex reads only these.
    return last.response


@STREAMS
def test_a_custom_tool_in_chat_completions(site, stream):
    patch, read = call_text("patch", input=PATCH), call_text("read", path="a")
    site.puppet.reply = reply = f"{patch}\n{read}\n{patch}"
    message, reason = chat(site, stream, tools=[CUSTOM, FUNCTION])
    calls = message["tool_calls"]
    assert [call["type"] for call in calls] == ["custom", "function", "custom"]
    assert calls[0]["custom"] == calls[2]["custom"] == {"name": "patch", "input": PATCH}
    assert (calls[1]["function"]["arguments"], reason) == ('{"path": "a"}', "tool_calls")
    assert GRAMMAR["definition"] in site.puppet.prompts[0]

    results = [{"role": "tool", "tool_call_id": call["id"], "content": "Done"} for call in calls]
    site.puppet.reply = "ok"
    chat(site, stream, tools=[CUSTOM, FUNCTION], messages=[*HELLO, message, *results])
    assert site.puppet.prompts[1].count(json.dumps(PATCH, ensure_ascii=False)) == reply.count(patch)


def test_a_custom_tool_can_be_chosen(site):
    site.puppet.reply = call_text("patch", input="a")
    named = {"type": "custom", "custom": {"name": "patch"}}
    allowed = {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": [named]}}
    for choice in (named, allowed):
        asked = read_as(site, "chat", tools=[FUNCTION, CUSTOM], tool_choice=choice).conversation
        assert (asked.tool_choice, asked.callable_tools) == ("required", ["patch"])


@STREAMS
def test_tools_that_the_client_finds_become_callable(site, stream):
    site.puppet.reply = call_text("tool_search", query="files")
    (call,) = respond(site, stream, tools=[SEARCH]).output
    assert (call.type, call.execution, call.status) == ("tool_search_call", "client", "completed")
    assert call.arguments == {"query": "files"} and "Finds more tools." in site.puppet.prompts[0]

    tools = [namespace("files", function("read"))]
    found = {"type": "tool_search_output", "call_id": call.call_id, "tools": tools}
    site.puppet.reply = call_text("files__read", path="a")
    (call,) = respond(site, stream, tools=[SEARCH], input=[*HELLO, call, found]).output
    assert (call.type, call.namespace, call.name) == ("function_call", "files", "read")
    for text in ("Reads a file.", '{"query": "files"}', "can now be called: files__read"):
        assert text in site.puppet.prompts[1]


def test_the_search_can_be_chosen_beside_a_function_of_its_name(site):
    site.puppet.reply = call_text("tool_search_1", query="a")
    tools = [function("tool_search"), SEARCH]
    choice = {"type": "allowed_tools", "mode": "required", "tools": [{"type": "tool_search"}]}
    (call,) = respond(site, tools=tools, tool_choice=choice).output
    assert call.type == "tool_search_call"


def test_a_providers_search_is_left_out_but_not_what_it_found(site):
    history = [
        *HELLO,
        {"type": "tool_search_call", "execution": "server", "arguments": {}},
        {"type": "tool_search_output", "execution": "server", "tools": [function("found")]},
    ]
    tools = [{"type": "tool_search"}, {**function("deferred"), "defer_loading": True}]
    asked = read_as(site, "responses", input=history, tools=tools).conversation
    assert ([tool.name for tool in asked.tools], len(asked.messages)) == (["deferred", "found"], 1)


def test_one_codex_agents_message_reaches_another(site):
    parts = [
        {"type": "input_text", "text": "Payload:"},
        {"type": "encrypted_content", "encrypted_content": "Count the files"},
    ]
    respond(site, input=[{"type": "agent_message", "author": "/root", "content": parts}])
    assert "user\nPayload:\n\nCount the files" in site.puppet.prompts[0]


def test_messages_add_and_remove_tools(site):
    added = {"type": "tool_definition", "definition": {"name": "new", "input_schema": {}}}
    changes = [
        {"type": "tool_addition", "tool": added},
        {"type": "tool_removal", "tool": {"type": "tool_reference", "name": "old"}},
    ]
    messages = [*HELLO, {"role": "system", "content": changes}]
    tools = [{"name": name, "input_schema": {}} for name in ("old", "kept")]
    asked = read_as(site, "messages", messages=messages, tools=tools).conversation
    assert [tool.name for tool in asked.tools] == ["kept", "new"]
    assert "The tool old is no longer available." in site.puppet.prompts[0]


@pytest.mark.parametrize(
    ("route", "kinds"),
    [
        ("chat", "shell file_search"),
        ("responses", "apply_patch local_shell shell computer_use_preview mcp file_search"),
        ("messages", "bash_20250124 text_editor_20250728 computer_20251124 memory_20250818"),
    ],
)
def test_a_tool_that_cannot_be_offered_is_refused_by_name(site, route, kinds):
    for kind in kinds.split():
        tools = [{"type": "web_search", "name": "search"}, {"type": kind, "name": "a"}]
        assert refusal(site, route, tools=tools).startswith(f"tools[1].type is '{kind}'")


@pytest.mark.parametrize("kind", ["local_shell_call", "apply_patch_call_output", "compaction"])
def test_an_item_that_cannot_be_shown_is_refused_by_name(site, kind):
    said = refusal(site, "responses", input=[*HELLO, {"type": kind}])
    assert said.startswith(f"input[1].type is '{kind}'")


@STREAMS
def test_half_a_custom_call_is_left_out_of_a_chat_completion(site, stream):
    site.puppet.reply = f"{call_text('read', path='a')}\n{HALF_PATCH}"
    message, reason = chat(site, stream, tools=[CUSTOM, FUNCTION])
    assert ([call["type"] for call in message["tool_calls"]], reason) == (["function"], "length")


@STREAMS
def test_half_a_call_in_responses_is_incomplete_and_unusable(site, stream):
    tools = [{"type": "custom", "name": "patch"}, SEARCH, function("read")]

    def cut_call(reply):
        site.puppet.reply = reply
        answer = respond(site, stream, tools=tools, input=reply[20:50])
        (call,) = answer.output
        assert answer.status == call.status == "incomplete"
        return call

    assert cut_call(HALF_PATCH).input == ""
    assert cut_call(call_text("tool_search", query="a b").partition(" b")[0]).arguments == {}
    with pytest.raises(json.JSONDecodeError):
        json.loads(cut_call(call_text("read", path="a b").partition(" b")[0]).arguments)


@STREAMS
def test_half_a_value_is_not_in_a_messages_call(site, stream):
    site.puppet.reply = call_text("read", path="a b").partition(" b")[0]
    turn = MessagesTalk(site, stream, [READ]).say("Go").ask()
    assert (turn.calls, turn.ending) == ([("read", "{}")], "length")


@pytest.fixture
def failing(serve):
    """Fails once the arguments of its call have closed, as a check of their schema can."""
    reply = call_text("patch", input="a")
    site = serve(fake_model(reply, context=2048, max_rows=2048))
    executor = site.model.executor
    executor.before_step = lambda _: len(executor.steps) > len(reply) - 4 and 1 / 0
    return site


def test_a_failure_leaves_a_chat_completions_custom_call_unsent(failing):
    chunks = []
    with pytest.raises(openai.APIError):
        chunks.extend(failing.chat(tools=[CUSTOM], stream=True))
    assert chunks and not any(c.choices[0].delta.tool_calls for c in chunks)


def test_a_failure_leaves_a_responses_call_open(failing):
    tools = [{"type": "custom", "name": "patch"}]
    events = failing.client.responses.create(model="m", input="Go", tools=tools, stream=True)
    kinds = [event.type for event in events if event.type != "response.in_progress"]
    assert kinds == ["response.created", "response.output_item.added", "response.failed"]


def test_a_failure_leaves_a_messages_call_open(failing):
    tools, events = [{"name": "patch", "input_schema": {"type": "object"}}], []
    request = {"model": "m", "messages": HELLO, "max_tokens": 500, "tools": tools}
    with pytest.raises(anthropic.APIStatusError):
        events.extend(e.type for e in failing.claude.messages.create(**request, stream=True))
    assert "content_block_start" in events and "content_block_stop" not in events
