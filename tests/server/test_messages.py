import threading
from concurrent.futures import ThreadPoolExecutor
from itertools import groupby

import anthropic
import pytest

from magnitude.chat.chat_format import ChatFormat
from tests.server.conftest import HELLO, MESSAGES, call_text, events_of
from tests.server.talks import READ, STRICT, MessagesTalk
from tests.support.fake_model import fake_model


def create(site, **fields):
    request = {"model": "m", "messages": HELLO, "max_tokens": 500, **fields}
    return site.claude.with_options(**STRICT).messages.create(**request)


def test_the_order_of_events(site):
    site.puppet.reply = f"<think>\nHm\n</think>\n\nHi\n{call_text('read', path='a')}"
    events = create(site, **MessagesTalk(site, True, [READ]).say("Go").request(), stream=True)
    kinds = (
        (getattr(e, "index", None), e.delta.type if e.type == "content_block_delta" else e.type)
        for e in events
    )
    start, stop = "content_block_start", "content_block_stop"
    assert [kind for kind, _ in groupby(kinds)] == [
        (None, "message_start"),
        *((0, kind) for kind in (start, "thinking_delta", "signature_delta", stop)),
        *((1, kind) for kind in (start, "text_delta", stop)),
        *((2, kind) for kind in (start, "input_json_delta", stop)),
        (None, "message_delta"),
        (None, "message_stop"),
    ]


def test_what_claude_code_sends(site):
    cached = {"cache_control": {"type": "ephemeral"}}
    schema = {"type": "object", "properties": {"text": {"type": "string", "maxLength": 524_288}}}
    found = [{"type": "tool_reference", "tool_name": "Write"}]
    body = {
        "system": [{"type": "text", "text": "Rules", **cached}],
        "messages": [
            {"role": "user", "content": [{"type": "text", "text": "Go", **cached}]},
            {
                "role": "assistant",
                "content": [
                    {"type": "redacted_thinking", "data": "x"},
                    {"type": "thinking", "thinking": "Hmm", "signature": "another server's"},
                    {"type": "tool_use", "id": "any id!", "name": "Find", "input": {}},
                ],
            },
            {
                "role": "user",
                "content": [
                    {"type": "tool_result", "tool_use_id": "any id!", "content": found},
                    {"type": "tool_result", "tool_use_id": "2", "content": "No", "is_error": True},
                    {"type": "document", "source": {"type": "text", "data": "Notes"}},
                    {"type": "document", "source": {"type": "base64", "data": "AAAA"}},
                ],
            },
            {"role": "system", "content": []},
        ],
        "tools": [
            {"name": "Write", "input_schema": schema, "defer_loading": True, **cached},
            {"type": "web_search_20250305", "name": "web_search"},
        ],
        "max_tokens": 32_000,
        "thinking": {"type": "enabled", "budget_tokens": 31_999},
        "output_config": {"effort": "high"},
        "context_management": {"edits": []},
    }
    response = site.http.post(f"{MESSAGES}?beta=true", json=body, headers={"anthropic-beta": "x"})
    assert response.json()["content"] == [{"type": "text", "text": "ok"}]
    (prompt,) = site.puppet.prompts
    for text in ("True;effort=high", "Hmm", "Write is available", "Error: No", "Notes\n\n[file"):
        assert text in prompt
    assert "web_search" not in prompt


def test_neighbouring_assistant_messages_are_one_reply(site):
    calls = [{"type": "tool_use", "id": id, "name": "read", "input": {"path": id}} for id in "ab"]
    blocks = [{"type": "thinking", "thinking": "Hm", "signature": ""}, *calls]
    results = [{"type": "tool_result", "tool_use_id": id, "content": id} for id in "ba"]
    for replies in ([blocks], [[block] for block in blocks]):
        history = [{"role": "assistant", "content": content} for content in replies]
        site.model.executor._rest_of_reply.clear()
        create(site, messages=[*HELLO, *history, {"role": "user", "content": results}])
    together, apart = site.puppet.prompts
    assert apart == together


def test_thinking_is_off_unless_asked_for(site):
    create(site)
    assert site.puppet.prompts[0].startswith("thinking=False")


def test_a_last_assistant_message_is_continued(site):
    create(site, messages=[*HELLO, {"role": "assistant", "content": "Well,"}])
    assert site.puppet.prompts[0].endswith("assistant\nWell,")


def test_a_stop_sequence_is_named(site):
    site.puppet.reply = "one, two"
    answer = create(site, stop_sequences=["!", ","])
    assert answer.content[0].text == "one"
    assert (answer.stop_reason, answer.stop_sequence) == ("stop_sequence", ",")


def test_counting_agrees_with_usage_and_passes_the_context(site):
    talk = MessagesTalk(site, False, [READ], system="Rules").say("x")
    count = site.claude.messages.count_tokens(**talk.request()).input_tokens
    assert count == talk.ask().prompt_tokens
    talk.history = [{"role": "user", "content": "x" * 10_001}]
    assert site.claude.messages.count_tokens(**talk.request()).input_tokens == count + 10_000


def test_counting_and_answering_do_not_wait_for_each_other(serve, monkeypatch):
    site = serve(fake_model("ok"))
    _, engine_released = site.hold_engine()
    stream = create(site, stream=True)
    assert site.claude.messages.count_tokens(model="m", messages=HELLO).input_tokens
    engine_released.set()
    list(stream)

    counting, released = threading.Event(), threading.Event()
    monkeypatch.setattr(ChatFormat, "count", lambda *_: (counting.set(), released.wait(30))[1])
    with ThreadPoolExecutor(4) as threads:
        path = f"{MESSAGES}/count_tokens"
        burst = [threads.submit(site.http.post, path, json={"messages": HELLO}) for _ in range(4)]
        assert counting.wait(30) and create(site).content[0].text == "ok"
        assert not any(count.done() for count in burst)
        released.set()


def test_errors_have_anthropics_shape(serve):
    site = serve(fake_model(), api_key="secret")
    with pytest.raises(anthropic.AuthenticationError) as raised:
        site.claude.with_options(api_key="wrong").models.list()
    assert raised.value.body["type"] == "error"
    assert raised.value.body["error"]["type"] == "authentication_error"
    with pytest.raises(anthropic.BadRequestError, match=r"messages\[0\].role must be one of"):
        create(site, messages=[{"role": "robot", "content": "x"}])
    site.model.executor.before_step = lambda spans: 1 / 0
    body = {"messages": HELLO, "stream": True}
    response = site.http.post(MESSAGES, json=body, headers={"x-api-key": "secret"})
    *_, last = events_of(response.iter_lines())
    assert (last["type"], last["error"]["type"]) == ("error", "api_error")
