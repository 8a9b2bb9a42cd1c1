import logging

import pytest
from prometheus_client.parser import text_string_to_metric_families

from magnitude.chat.chat_format import ChatFormat
from magnitude.errors import OptionError
from magnitude.server.serve import Server
from tests.server.conftest import CHAT, COMPLETIONS, MESSAGES, RESPONSES, Site, body_for, eventually
from tests.support.fake_model import fake_model


@pytest.fixture(scope="module")
def locked():
    with Site(fake_model("ok"), api_key="secret") as site:
        yield site


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({}, 401),
        ({"authorization": "Bearer secre"}, 401),
        ({"authorization": "Basic secret"}, 401),
        ({"authorization": b"Bearer \xff"}, 401),
        ({"authorization": "bearer secret"}, 200),
        ({"x-api-key": "secret"}, 200),
        ({"x-api-key": "secret", "host": "box.example"}, 200),
        ({"x-api-key": "secret", "host": "box.example", "origin": "https://box.example"}, 200),
        ({"x-api-key": "secret", "origin": "https://other.example"}, 403),
    ],
)
def test_the_key(locked, headers, status):
    assert locked.http.get("/v1/models", headers=headers).status_code == status


def test_the_key_guards_everything_but_health_probes_and_the_page(locked):
    assert locked.http.get("/health").json() == {"status": "ok"}
    assert [locked.http.head(path).status_code for path in ("/", "/api/hello")] == [200, 200]
    for path in ("/_dashboard/api/status", "/unknown", "/metrics", "/v1/models/m"):
        assert locked.http.get(path).status_code == 401
    for path in (COMPLETIONS, RESPONSES, MESSAGES, f"{MESSAGES}/count_tokens"):
        assert locked.http.post(path, json=body_for(path)).status_code == 401
    assert locked.http.post(CHAT).json()["error"]["code"] == "invalid_api_key"
    assert locked.chat().choices[0].message.content == "ok"


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"host": "LOCALHOST:1"}, 200),
        ({"host": "[::1]:1"}, 200),
        ({"host": "rebound.example"}, 403),
        ({"host": "localhost.example"}, 403),
        ({"host": "[broken"}, 403),
        ({"origin": "http://localhost:3000"}, 200),
        ({"origin": "https://other.example"}, 403),
        ({"origin": "null"}, 403),
    ],
)
def test_web_pages_are_kept_out(scripted, headers, status):
    assert scripted.http.get("/v1/models", headers=headers).status_code == status


def test_an_open_address_needs_a_key():
    with pytest.raises(OptionError, match="needs --api-key"):
        Server("0.0.0.0", 0)


@pytest.mark.parametrize("key", ["", "two words", "é"])
def test_a_key_that_no_client_could_send_is_refused(key):
    with pytest.raises(OptionError, match="API key must be"):
        Server("127.0.0.1", 0, key)


def test_each_request_logs_one_line_without_its_text(serve, caplog):
    refusing = "{{ raise_exception(messages[0].content) if '!' in messages[0].content else 'hi' }}"
    site = serve(fake_model("private", chat_template=refusing))
    message = {"role": "user", "content": "private"}
    with caplog.at_level(logging.INFO, "magnitude"):
        site.http.get("/health")
        site.http.post(f"{CHAT}?private", json={"messages": [message], "stream": True})
        site.http.post(CHAT, json={"messages": [{**message, "content": "private!"}]})
        site.http.get("/a%0Ab")
        assert eventually(lambda: "404" in caplog.text)
    lines = [r.getMessage() for r in caplog.records if r.name == "magnitude"]
    served, refused, unknown = (line for line in lines if line.startswith(("POST", "GET")))
    assert served.startswith(f"POST {CHAT} 200") and "0 cached + 2 new + 8 gen" in served
    assert refused.startswith(f"POST {CHAT} 400")
    assert unknown.startswith("GET /a%0Ab 404")
    assert "private" not in served + refused


def test_the_log_says_why_a_request_was_refused(babbling, caplog):
    caplog.set_level(logging.INFO, "magnitude")
    babbling.http.post(CHAT, json={"messages": [{"role": "private"}]})
    babbling.http.post(CHAT, json=body_for(CHAT, "x" * 200))
    assert eventually(lambda: "219 tokens > 95 maximum" in caplog.text)
    assert "at messages[0].role" in caplog.text and "private" not in caplog.text


def test_a_bug_is_logged_without_the_prompt(serve, caplog, monkeypatch):
    monkeypatch.setattr(ChatFormat, "prepare", lambda _, chat: int(chat.messages[0].content))
    site, text = serve(fake_model()), "private"
    for stream in (False, True):
        assert site.http.post(CHAT, json=body_for(CHAT, text, stream=stream)).status_code == 500
    assert "ValueError" in caplog.text and text not in caplog.text


def test_the_log_and_the_metrics_say_what_was_cached(serve, caplog):
    caplog.set_level(logging.INFO, "magnitude")
    site = serve(fake_model("ok"))
    for ending in ("abc", "xyz"):
        site.http.post(COMPLETIONS, json={"prompt": "p" * 100 + ending, "model": ending})
    site.http.get("/made/up")
    assert eventually(lambda: "404" in caplog.text)
    assert "100 cached + 3 new + 3 generated" in caplog.text
    assert caplog.text.count("diverged at token 100") == 1
    samples = {
        (sample.name, *sample.labels.values()): sample.value
        for family in text_string_to_metric_families(site.http.get("/metrics").text)
        for sample in family.samples
    }
    assert samples["magnitude_tokens_total", "cached", "fake"] == 100
    assert samples["magnitude_tokens_total", "new", "fake"] == 106
    assert samples["magnitude_requests_total", COMPLETIONS, "200"] == 2
    assert samples["magnitude_requests_total", "other", "404"] == 1
    assert samples["magnitude_first_token_seconds_count", "fake"] == 2
    assert samples["magnitude_state_bytes", "fake"] == site.model.executor.committed_bytes
