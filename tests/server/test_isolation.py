"""One request neither holds up the others nor leaves the server broken."""

import asyncio
import errno
import re
import socket
import threading
from contextlib import suppress

import pytest

from magnitude.server.http import body, connections
from magnitude.utils import worker
from tests.server.conftest import (
    CHAT,
    COMPLETIONS,
    RESPONSES,
    THINKING_TEMPLATE,
    body_for,
    call_text,
    eventually,
)
from tests.server.talks import READ, TALKS
from tests.support.fake_model import fake_model

COUNT = "/v1/messages/count_tokens"


@pytest.mark.parametrize(
    ("path", "turns"), [(CHAT, 1), (CHAT, 101), (COUNT, 101), (COMPLETIONS, 1)]
)
def test_a_huge_prompt_is_judged_by_its_start(serve, monkeypatch, path, turns):
    site, size, read = serve(fake_model()), 6_000_000, []
    encode = site.model.tokenizer.encode
    monkeypatch.setattr(
        site.model.tokenizer,
        "encode",
        lambda text, **how: read.append(len(text)) or encode(text, **how),
    )
    texts = [f"{turn} ".ljust(size // turns, "x") for turn in range(turns)]
    fields = body_for(path, texts[0])
    if turns > 1:
        roles = ["user", "assistant"] * turns
        fields["messages"] = [{"role": r, "content": t} for r, t in zip(roles, texts, strict=False)]
    response = site.http.post(path, json=fields)
    assert response.status_code == (200 if path == COUNT else 400)
    tokens = int(re.search(r'(?:too long: |"input_tokens":)(\d+)', response.text)[1])
    assert tokens == pytest.approx(size, rel=0.01) and sum(read) < size / 4


@pytest.mark.parametrize(("deaths", "status"), [(1, 200), (2, 500)])
def test_a_renderer_that_is_killed_mid_render_is_not_the_requests_fault(
    site, monkeypatch, deaths, status
):
    ask, left = worker._Child.ask, [*range(deaths)]

    def dying(child, *arguments):
        if left:
            left.pop()
            child._process.kill()
        return ask(child, *arguments)

    monkeypatch.setattr(worker._Child, "ask", dying)
    assert site.http.post(CHAT, json=body_for(CHAT)).status_code == status and not left
    assert site.chat().choices[0].message.content == "ok"


def test_a_renderer_that_cannot_start_is_tried_again(serve, monkeypatch):
    def refuse(*arguments):
        raise OSError(errno.ENOMEM, "Cannot allocate memory")

    with monkeypatch.context() as patch:
        patch.setattr(worker, "_Child", refuse)
        site = serve(fake_model("ok"))
        response = site.http.post(CHAT, json=body_for(CHAT))
    assert response.status_code == 500 and "did not start: Cannot allocate" in response.text
    assert site.chat().choices[0].message.content == "ok"


@pytest.mark.parametrize("protocol", TALKS)
def test_calls_repeated_in_reasoning_cost_linear_work(serve, protocol):
    """Work is counted in calls of functions, on all of the server's threads."""
    calls, reply = [0], [""]

    def count(frame, event, argument):
        calls[0] += event == "call" and "magnitude" in frame.f_globals.get("__name__", "")

    def work(times):
        reply[0] = f"<think>\n{call_text('read', path='a') * times}No.\n</think>\n\nDone."
        before = calls[0]
        talk = TALKS[protocol](site, True, tools=[READ]).say(f"{times}")
        turn = talk.ask(limit=8000, extra_body={"enable_thinking": True})
        assert (turn.text, turn.calls) == ("Done.", [])
        return calls[0] - before

    threading.setprofile(count)
    try:
        model = fake_model(lambda _: reply[0], context=8192, chat_template=THINKING_TEMPLATE)
        site = serve(model)
        work(1)
        assert work(32) < 5 * work(8)
    finally:
        threading.setprofile(None)


def look_twice(site):
    async def look():
        site.server._stalls.look()
        site.server._stalls.look()

    asyncio.run_coroutine_threadsafe(look(), site.server._loop).result()


def test_a_stream_that_is_never_read_gives_up_its_place(serve):
    site = serve(fake_model("ok", context=100_000))
    state, open = site.server._state, site.server._uvicorn.server_state.connections
    site.server._listener.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 4096)
    # Responses echoes the tools, which fills the socket's buffers at once.
    tool = {"type": "function", **READ, "unread": "x" * 8_000_000}
    with site.start_request(RESPONSES, body_for(RESPONSES, tools=[tool], stream=True)):
        eventually(lambda: any(c.transport.get_write_buffer_size() for c in list(open)))
        assert state.open_requests == 1
        look_twice(site)
        assert eventually(lambda: not state.open_requests)


def test_a_connection_that_waits_for_the_model_is_kept(serve):
    site = serve(fake_model("ok"))
    held, released = site.hold_engine()
    with site.start_request(CHAT, body_for(CHAT)) as waiting:
        assert held.wait(30)
        look_twice(site)
        released.set()
        assert waiting.recv(12) == b"HTTP/1.1 200"


@pytest.mark.parametrize("sent", [b"", b"POST /v1/chat"])
def test_a_connection_that_brings_no_request_is_dropped(serve, monkeypatch, sent):
    monkeypatch.setattr(connections, "IDLE_SECONDS", 0.01)
    site = serve(fake_model(), wait=False)
    with suppress(ConnectionError), socket.create_connection(site.address, timeout=60) as silent:
        silent.sendall(sent)
        assert silent.recv(1) == b""


def test_large_bodies_are_bounded_together_and_small_ones_still_pass(serve, monkeypatch):
    monkeypatch.setattr(body, "MAX_HELD_BYTES", 3 * 2**20)
    site, large = serve(fake_model("ok")), body_for(CHAT, unread="x" * 3 * 2**20)
    held, released = site.hold_engine()
    with site.start_request(CHAT, large) as first:
        assert held.wait(30)
        assert site.http.post(CHAT, json=large).status_code == 503
        assert site.http.post(COUNT, json=body_for(COUNT)).status_code == 200
        released.set()
        assert first.recv(12) == b"HTTP/1.1 200"
    assert eventually(lambda: site.http.post(CHAT, json=large).status_code == 200)


def test_a_history_of_countless_messages_is_refused_before_it_is_rendered(site):
    messages = [{"role": "user", "content": "a"}] * body.MAX_OBJECTS
    response = site.http.post(CHAT, json={"messages": messages})
    assert response.status_code == 413 and "objects" in response.text
    assert site.http.post(COUNT, json=body_for(COUNT, "{}" * 2 * body.MAX_OBJECTS)).is_success
