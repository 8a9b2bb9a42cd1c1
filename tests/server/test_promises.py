"""What a request asks of its reply holds in every protocol, or the client is told."""

import json

import pytest

from magnitude.server.controls.options import Controls
from tests.server.conftest import (
    CHAT,
    HELLO,
    HELLO_PROMPT,
    MESSAGES,
    RESPONSES,
    THINKING_TEMPLATE,
    body_for,
    call_text,
    events_of,
)
from tests.support.fake_model import fake_model

UNIQUE = {"type": "object", "properties": {"a": {"type": "array", "uniqueItems": True}}}
TOOLS = {
    CHAT: {"type": "function", "function": {"name": "f", "parameters": UNIQUE, "strict": True}},
    RESPONSES: {"type": "function", "name": "f", "parameters": UNIQUE, "strict": True},
    MESSAGES: {"name": "f", "input_schema": UNIQUE, "strict": True},
}


FORMATS = {
    CHAT: {"response_format": {"type": "json_schema", "json_schema": {"schema": UNIQUE}}},
    RESPONSES: {"text": {"format": {"type": "json_schema", "schema": UNIQUE}}},
    MESSAGES: {"output_config": {"format": {"type": "json_schema", "schema": UNIQUE}}},
}


@pytest.mark.parametrize("path", FORMATS)
def test_an_answer_that_breaks_its_schema_is_an_error(site, path):
    site.puppet.reply = '{"a": [1, 1]}'
    body = body_for(path, max_tokens=500) | FORMATS[path]
    response = site.http.post(path, json=body)
    assert response.status_code == 500 and "uniqueItems" in response.text
    *_, last = events_of(site.http.post(path, json=body | {"stream": True}).iter_lines())
    assert "uniqueItems" in str(last) and site.health == "ok"


@pytest.mark.parametrize("path", TOOLS)
def test_a_call_that_breaks_its_schema_never_looks_whole_in_a_stream(site, path):
    site.puppet.reply = f"{call_text('f', a=[1, 1])}\n{call_text('f', a=[2])}"
    body = body_for(path, tools=[TOOLS[path]], max_tokens=500)
    assert site.http.post(path, json=body).status_code == 500
    response = site.http.post(path, json=body | {"stream": True})
    *before, last = events_of(response.iter_lines())
    assert "/a breaks /properties/a/uniqueItems" in str(last)
    assert not any(word in str(before) for word in ("1]}", ".done", "content_block_stop", "[2"))


@pytest.mark.parametrize("path", TOOLS)
def test_an_invalid_strict_tool_is_refused_and_the_same_tool_otherwise_served(site, path):
    broken = json.loads(json.dumps(TOOLS[path]).replace('"array"', '"list"'))
    response = site.http.post(path, json=body_for(path, tools=[broken], max_tokens=9))
    assert response.status_code == 400 and "/properties/a/type" in response.text
    broken.get("function", broken)["strict"] = False
    assert site.http.post(path, json=body_for(path, tools=[broken], max_tokens=9)).is_success


def thinking_without_end(prompt):
    return "Done." if "</think>" in prompt.rpartition("assistant")[2] else "<think>\n" + "m" * 900


@pytest.mark.parametrize(
    ("path", "fields", "spent"),
    [
        (MESSAGES, {"thinking": {"type": "enabled", "budget_tokens": 40}}, 40),
        (CHAT, {"thinking_token_budget": 40}, 40),
        (RESPONSES, {"reasoning": {"max_tokens": 40}}, 40),
        (CHAT, {"reasoning_effort": "minimal"}, 512),
        (CHAT, {}, 100),
    ],
)
def test_reasoning_ends_at_its_budget_and_an_answer_follows(serve, path, fields, spent):
    model = fake_model(thinking_without_end, context=4096, chat_template=THINKING_TEMPLATE)
    site = serve(model, controls=Controls(reasoning_budget=100))
    text = site.http.post(path, json=body_for(path, max_tokens=3000, **fields)).text
    assert "m" * (spent - 2) in text and "m" * (spent + 1) not in text and "Done." in text


def test_apply_template_gives_the_prompt(scripted):
    assert scripted.http.post("/apply-template", json={"messages": HELLO}).json() == {
        "prompt": HELLO_PROMPT
    }
    assert scripted.http.post("/apply-template", json={"messages": 1}).status_code == 400
