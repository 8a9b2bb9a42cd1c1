"""Faults that users report against other local servers."""

import json
import logging
import re
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from magnitude.server.http import sse
from magnitude.server.models import pool
from magnitude.server.models.library import ModelLibrary
from tests.server.conftest import (
    CHAT,
    COMPLETIONS,
    MESSAGES,
    RESPONSES,
    body_for,
    call_text,
    estimate_of,
    events_of,
    eventually,
)
from tests.server.talks import READ, TALKS, MessagesTalk
from tests.support.fake_model import ALL_RETENTIONS, fake_model

CHATS = [CHAT, RESPONSES, MESSAGES]


def is_heartbeat(event):
    if "choices" in event:
        return event["choices"] == [
            {"index": 0, "delta": {}, "logprobs": None, "finish_reason": None}
        ]
    return event["type"] in ("response.in_progress", "ping")


@pytest.mark.parametrize("protocol", TALKS)
def test_a_late_system_reminder_stays_in_place(site, protocol):
    talk = TALKS[protocol](site, False, system="Rules. " * 20)
    first = talk.say("One").ask()
    second = talk.say("", "system").say("Reminder", "system").say("Two").ask()
    before, after = site.puppet.prompts
    assert after.startswith(f"{before}ok") and after.index("Reminder") < after.index("Two")
    assert second.cached_tokens >= first.prompt_tokens


@pytest.mark.parametrize("as_blocks", [False, True])
def test_a_changing_billing_line_is_dropped(site, as_blocks):
    for version in (1, 2):
        lines = [f"x-anthropic-billing-header: cc_version={version};", "Rules. " * 20]
        system = [{"type": "text", "text": t} for t in lines] if as_blocks else "\n".join(lines)
        turn = MessagesTalk(site, False, system=system).say("One").ask()
    assert all("system\nRules." in prompt for prompt in site.puppet.prompts)
    assert turn.cached_tokens == turn.prompt_tokens - 1


def test_no_reply_holds_another_clients_text_even_during_eviction(serve):
    def echo(prompt):
        return " ".join(re.findall(r"marker\d+", prompt) * 20)

    site = serve(fake_model(echo, retentions=ALL_RETENTIONS, context=512, state_budget=30_000))
    _, released = site.hold_engine()

    def ask(number):
        talk = [*TALKS.values()][number % 3](site, number % 2 == 0, system="Shared. " * 12)
        return talk.say(f"marker{number}").ask().text

    with ThreadPoolExecutor(16) as threads:
        answers = threads.map(ask, range(16))
        eventually(lambda: len(site.core._unfinished) == 16)
        released.set()
        assert list(answers) == [echo(f"marker{n}") for n in range(16)]
    assert site.core.stats().prefixes < 16


def test_a_call_cut_short_ends_with_length_and_can_be_replayed(site, talk_to):
    site.puppet.reply = call_text("read", path="x" * 200)
    talk = talk_to(site, tools=[READ]).say("Write it")
    cut = talk.ask(limit=100)
    assert (cut.ending, [name for name, _ in cut.calls]) == ("length", ["read"])
    assert 'x"}' not in cut.calls[0][1]
    talk.answer(*cut.ids, "bad arguments")
    site.puppet.reply = "Sorry"
    assert talk.ask().text == "Sorry"


def test_two_calls_in_one_turn_have_their_own_indexes_and_ids(site, talk_to):
    site.puppet.reply = f"{call_text('read', path='a')}\n{call_text('read', path='b')}"
    talk = talk_to(site, tools=[READ]).say("Both")
    first, second = talk.ask(), talk.say("Again").ask()
    assert first.calls == [("read", '{"path": "a"}'), ("read", '{"path": "b"}')]
    assert len({*first.ids, *second.ids}) == 4


def test_a_calls_first_chunk_names_it(site):
    site.puppet.reply = f"{call_text('read', path='a')}\n{call_text('read', path='b')}"
    chunks = site.chat(tools=[{"type": "function", "function": READ}], stream=True)
    deltas = [call for chunk in chunks for call in chunk.choices[0].delta.tool_calls or ()]
    for index in (0, 1):
        first, *rest = (delta for delta in deltas if delta.index == index)
        assert (first.type, first.function.name) == ("function", "read") and first.id
        assert {(delta.id, delta.function.name) for delta in rest} == {(None, None)}


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("path", CHATS)
def test_an_oversized_prompt_is_refused_with_true_counts(babbling, path, stream):
    response = babbling.http.post(path, json=body_for(path, "x" * 200, stream=stream))
    if stream and path == RESPONSES:
        *_, last = events_of(response.iter_lines())
        assert (response.status_code, last["type"]) == (200, "response.failed")
        error = last["response"]["error"]
    else:
        error = response.json()["error"]
        assert (response.status_code, error["type"]) == (400, "invalid_request_error")
    assert error["code"] == "context_length_exceeded"
    assert error["message"] == "prompt is too long: 219 tokens > 95 maximum"


@pytest.mark.parametrize("steps", [1, 20], ids=["prefill", "decode"])
@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("path", [*CHATS, COMPLETIONS])
def test_a_disconnect_stops_the_work_within_a_step(serve, caplog, path, stream, steps):
    caplog.set_level(logging.INFO, "magnitude")
    site = serve(fake_model())
    held, released = site.hold_engine(at_step=steps)
    with site.start_request(path, body_for(path, "x" * 200, max_tokens=500, stream=stream)):
        assert held.wait(30)
    assert eventually(lambda: "the client disconnected" in caplog.text)
    released.set()
    assert eventually(lambda: not site.core.stats().running)
    assert len(site.model.executor.steps) == steps


@pytest.mark.parametrize("path", CHATS)
def test_heartbeats_follow_a_clock_through_loading_and_prefill(serve, monkeypatch, path):
    monkeypatch.setattr(sse, "HEARTBEAT_SECONDS", 0.01)
    model, loaded = fake_model("ok"), threading.Event()
    library = ModelLibrary([estimate_of("slow", lambda: loaded.wait(30) and model)], 10**6)
    site = serve(library, wait=False)
    site.model = model
    held, released = site.hold_engine()
    with site.http.stream("POST", path, json=body_for(path, stream=True)) as response:
        events = events_of(response.iter_lines())
        next(events)
        assert all(is_heartbeat(next(events)) for _ in range(3)) and site.health == "loading"
        loaded.set()
        assert held.wait(30)
        assert all(is_heartbeat(next(events)) for _ in range(30))
        released.set()
        assert '"k"' in json.dumps(list(events))


def test_heartbeats_flow_while_an_argument_is_buffered(serve, monkeypatch):
    monkeypatch.setattr(sse, "HEARTBEAT_SECONDS", 0.01)
    site = serve(fake_model(call_text("patch", input="x" * 100), max_rows=1024))
    _, released = site.hold_engine(at_step=90)
    tools = [{"type": "custom", "name": "patch"}]
    events = site.client.responses.create(model="m", input="Go", tools=tools, stream=True)
    next(event for event in events if event.type == "response.output_item.added")
    assert {next(events).type for _ in range(3)} == {"response.in_progress"}
    released.set()
    assert list(events)[-1].response.output[0].input == "x" * 100


def test_a_dead_engine_fails_its_requests_shows_in_health_and_recovers(serve, monkeypatch):
    monkeypatch.setattr(pool, "CHECK_SECONDS", 0.01)
    dying, may_reload = fake_model("first"), threading.Event()
    loads = iter([lambda: dying, lambda: 1 / 0, lambda: may_reload.wait(30) and fake_model("new")])
    site = serve(ModelLibrary([estimate_of("m", lambda: next(loads)())], 10**6))
    doomed = threading.Event()

    def die(spans):
        doomed.wait(30)
        raise SystemExit

    dying.executor.before_step = die
    streams = [site.client.responses.create(model="m", input=t, stream=True) for t in "ab"]
    doomed.set()
    assert [list(stream)[-1].response.error.code for stream in streams] == ["server_error"] * 2
    assert site.http.get("/health").status_code == 503 and site.health == "failed"
    may_reload.set()
    assert eventually(lambda: site.health == "ok")
    assert site.chat().choices[0].message.content == "new" and dying.executor.closed


def test_alternating_two_models_keeps_their_caches_apart(serve):
    named = [estimate_of(name, lambda name=name: fake_model(name, name=name)) for name in "ab"]
    site = serve(ModelLibrary(named, 2 * 10**6))
    turns = [TALKS["chat"](site, True, model=name).say("x" * 100).ask() for name in "abab"]
    assert [turn.text for turn in turns] == list("abab")
    assert [turn.cached_tokens > 0 for turn in turns] == [False, False, True, True]
