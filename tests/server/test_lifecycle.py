import json
import logging
import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from magnitude.errors import OptionError
from magnitude.server import Server, event_stream
from tests.server.conftest import ALLOW_COMPLETIONS, COMPLETIONS, eventually
from tests.support.fake_model import fake_model

pytestmark = ALLOW_COMPLETIONS


def start_request(site, body, missing=0):
    content = json.dumps(body).encode()
    length = len(content) + missing
    head = f"POST {COMPLETIONS} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {length}\r\n\r\n"
    connection = socket.create_connection(site.address, timeout=30)
    connection.sendall(head.encode() + content)
    return connection


@pytest.mark.parametrize("stream", [False, True])
def test_a_disconnect_stops_the_work_within_a_step(serve, caplog, stream):
    caplog.set_level(logging.INFO, "magnitude")
    site = serve(fake_model())
    held, released = site.hold_engine()
    with start_request(site, {"prompt": "x" * 200, "max_tokens": 500, "n": 2, "stream": stream}):
        assert held.wait(30)
    assert eventually(lambda: "the client disconnected" in caplog.text)
    released.set()
    assert eventually(lambda: site.model.plan.committed_bytes == 0)
    assert len(site.model.plan.steps) == 1


def test_a_disconnect_during_the_upload_is_quiet(serve, caplog):
    caplog.set_level(logging.INFO, "magnitude")
    start_request(serve(fake_model()), {}, missing=10).close()
    assert eventually(lambda: "the client disconnected" in caplog.text)
    assert {record.levelname for record in caplog.records} == {"INFO"}


def test_heartbeats_flow_while_the_engine_is_silent(serve, monkeypatch):
    monkeypatch.setattr(event_stream, "HEARTBEAT_SECONDS", 0.01)
    site = serve(fake_model("ok"))
    _, released = site.hold_engine()
    chunks = site.chat(stream=True)
    deltas = [next(chunks).choices[0].delta.to_dict() for _ in range(3)]
    assert deltas == [{"role": "assistant", "content": ""}, {}, {}]
    released.set()
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == "ok"


def test_a_token_is_not_held_back_until_the_next_one(serve):
    site = serve(fake_model("abcd"))
    steps = threading.Semaphore(3)
    site.model.plan.before_step = lambda spans: steps.acquire(timeout=60)
    site.callback(steps.release, 9)
    with site.complete(stream=True) as chunks:
        assert [next(chunks).choices[0].text for _ in range(3)] == ["a", "b", "c"]
        steps.release()
        assert next(chunks).choices[0].text == "d"


def test_slow_tokenizing_holds_up_nobody_else(serve, monkeypatch):
    site = serve(fake_model())
    held, released = threading.Event(), threading.Event()

    def slow_encode(text):
        held.set()
        released.wait(30)
        return [1]

    monkeypatch.setattr(site.model.tokenizer, "encode", slow_encode)
    with ThreadPoolExecutor() as pool:
        slow = pool.submit(site.http.post, COMPLETIONS, json={"prompt": "text"})
        assert held.wait(30)
        assert site.http.get("/health").status_code == 200
        assert not slow.done()
        released.set()
        assert slow.result().status_code == 200


def test_concurrent_clients_get_their_own_answers(serve):
    site = serve(fake_model(lambda prompt: prompt.upper()))
    words = [f"word{number}" for number in range(16)]

    def ask(word):
        return "".join(chunk.choices[0].text for chunk in site.complete(word, stream=True))

    with ThreadPoolExecutor(len(words)) as pool:
        assert list(pool.map(ask, words)) == [word.upper() for word in words]


def test_a_request_that_overfills_the_queue_leaves_nothing_running(serve):
    site = serve(fake_model())
    site.runner.max_requests = 2
    _, released = site.hold_engine()
    response = site.http.post(COMPLETIONS, json={"prompt": "a", "n": 3, "max_tokens": 500})
    assert (response.status_code, response.headers["retry-after"]) == (503, "1")
    released.set()
    assert eventually(lambda: site.http.post(COMPLETIONS, json={"prompt": "a"}).is_success)
    assert site.model.plan.committed_bytes == 0


def test_an_engine_failure_reaches_the_client(serve):
    site = serve(fake_model())
    site.model.plan.before_step = lambda spans: 1 / 0
    with pytest.raises(openai.InternalServerError, match="failed to run"):
        site.complete()
    with pytest.raises(openai.APIError, match="failed to run"):
        list(site.complete(stream=True))


def test_closing_ends_open_requests_and_frees_the_port(serve, caplog):
    site = serve(fake_model())
    held, _ = site.hold_engine()
    with ThreadPoolExecutor() as pool, start_request(site, {}, missing=10):
        whole = pool.submit(site.complete)
        assert held.wait(30)
        stream = site.complete(stream=True)
        site.server.close()
        for ending in (whole.result, lambda: list(stream)):
            with pytest.raises(openai.APIError, match="shutting down"):
                ending()
    assert not [record for record in caplog.records if record.levelno >= logging.WARNING]
    Server(*site.address).close()


def test_a_busy_port(scripted):
    with pytest.raises(OptionError, match=f"port {scripted.address[1]} .* already in use"):
        Server(*scripted.address)
