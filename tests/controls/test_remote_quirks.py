"""Remote servers that are not Magnitude, played by a mock on loopback."""

import json
import socket
import ssl
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import httpx
import openai
import pytest
from hypothesis import given
from hypothesis import strategies as st

from magnitude.server.controls.options import Controls
from magnitude.server.controls.remotes import Remote
from magnitude.server.models.library import ModelLibrary
from magnitude.utils.sse import MAX_EVENT_BYTES, SSEDecoder
from tests.controls.test_remote import FAR, KEY
from tests.server.conftest import CHAT, HELLO, Site
from tests.server.talks import READ, TALKS


class Provider(BaseHTTPRequestHandler):
    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["content-length"])))
        self.server.requests.append((self.path, self.headers, body))
        status, content = self.server.answer
        self.send_response(status)
        self.send_header("location", "/elsewhere")
        self.end_headers()
        self.wfile.write(content.encode())

    def log_message(self, *_):
        pass


@pytest.fixture(scope="module")
def site():
    with ThreadingHTTPServer(("127.0.0.1", 0), Provider) as provider:
        provider.requests = []
        threading.Thread(target=provider.serve_forever, args=[0.01], daemon=True).start()
        remote = Remote("big", f"http://127.0.0.1:{provider.server_port}/v1", KEY)
        with Site(
            ModelLibrary([], 0), api_key="own", controls=Controls(remotes={FAR: remote})
        ) as site:
            site.provider = provider
            yield site
        provider.shutdown()


def stream(*deltas, reason="stop", end="data: [DONE]\n\n"):
    choices = [{"delta": delta} for delta in deltas] + [{"finish_reason": reason}]
    return 200, "".join(f"data: {json.dumps({'choices': [c]})}\n\n" for c in choices) + end


def piece(arguments=None, name=None, **ids):
    return {"tool_calls": [{**ids, "function": {"name": name, "arguments": arguments}}]}


def error(status, message, **more):
    return status, json.dumps({"error": {"message": message, **more}})


def test_only_what_was_asked_for_is_sent_and_through_no_proxy(site, monkeypatch):
    monkeypatch.setenv("HTTP_PROXY", site.server.url)
    monkeypatch.setenv("NO_PROXY", "")
    site.provider.answer = stream({"content": "Hi"})
    site.claude.messages.create(
        model=FAR, messages=HELLO, max_tokens=9, metadata={"user_id": "someone"}
    )
    path, headers, body = site.provider.requests[-1]
    assert (path, headers.get_all("authorization")) == ("/v1/chat/completions", [f"Bearer {KEY}"])
    assert not [name for name in headers if name.lower().startswith(("x-", "anthropic"))]
    streaming = {"stream": True, "stream_options": {"include_usage": True}}
    assert body == {"model": "big", "messages": HELLO, "max_completion_tokens": 9, **streaming}


@pytest.mark.parametrize(
    ("fields", "sent"),
    [
        ({"thinking_budget": 50}, (50, 50, {"max_tokens": 50})),
        ({"thinking_budget": 50, "reasoning_effort": "low"}, (50, 50, None)),
        ({"thinking_budget": 0}, (0, 0, None)),
        ({"thinking_budget": -1}, (-1, -1, None)),
        ({"thinking_budget": 99}, (None, None, None)),
    ],
)
def test_a_reasoning_budget_is_passed_on_if_it_asks_for_something(site, fields, sent):
    site.provider.answer = stream({"content": "Hi"})
    site.chat(model=FAR, max_tokens=100, extra_body=fields)
    names = ("thinking_budget_tokens", "thinking_token_budget", "reasoning")
    assert tuple(map(site.provider.requests[-1][2].get, names)) == sent


def test_a_ban_is_passed_on_as_the_lowest_bias(site):
    site.provider.answer = stream({"content": "Hi"})
    site.chat(model=FAR, extra_body={"logit_bias": [[7, False], [8, 1]]})
    assert site.provider.requests[-1][2]["logit_bias"] == {"7": -100, "8": 1}


def test_half_a_call_is_cut_short_whatever_the_remote_server_says(site):
    site.provider.answer = stream(piece('{"path": "a', "read", id="a"), reason="tool_calls")
    assert site.chat(model=FAR).choices[0].finish_reason == "length"


@pytest.mark.parametrize(
    "pieces",
    [
        [
            piece('{"path"', "read", index=0, id="a"),
            piece("", "read", index=1, id="b"),
            piece(': "a"}', index=0),
        ],
        [piece('{"path": "a"}', "read", id="a"), piece(None, "read", id="b")],
        [
            piece('{"path": ', "read", index=0, id="a"),
            piece('"a"}', "read", index=0, id="a"),
            piece("{}", "read", index=0, id="b"),
        ],
        [piece('{"path": "a"}', "read", id=""), piece("{}", "read", id="")],
        [piece('{"path": ', "read", id="a"), piece('"a"}', "read"), piece("{}", "read", id="b")],
    ],
    ids=["interleaved", "no index", "one index", "no id", "repeated name"],
)
def test_ways_of_streaming_calls(site, pieces):
    site.provider.answer = stream({"reasoning": "Hm"}, *pieces, {"content": "Wait"}, end="")
    turn = TALKS["messages"](site, True, tools=[READ], model=FAR).say("Go").ask()
    assert (turn.reasoning, turn.text, turn.ending) == ("Hm", "Wait", "calls")
    assert turn.calls == [("read", '{"path": "a"}'), ("read", "{}")]


def test_a_filtered_reply_counts_as_cut_short(site):
    site.provider.answer = stream(piece('{"path": "ha', "read"), reason="content_filter")
    assert site.chat(model=FAR).choices[0].finish_reason == "length"


@pytest.mark.parametrize(
    ("answer", "status", "said"),
    [
        (error(401, f"Incorrect key: {KEY[:5]}***{KEY[-4:]}"), 400, "refused the key (status 401)"),
        (error(400, f"Bad header: Bearer {KEY[:10]}..."), 400, "with status 400"),
        (error(400, "Unknown field: top_k"), 400, "with status 400: Unknown field: top_k"),
        (error(400, "Shorten it", code="context_length_exceeded"), 400, f"too long for {FAR}"),
        (error(429, KEY), 503, "over its quota (status 429)"),
        (error(500, KEY), 502, "answered with status 500"),
        ((404, "<html>"), 400, "with status 404"),
        ((307, ""), 502, "answered with status 307"),
        ((200, '{"choices": []}'), 502, "did not stream a whole answer"),
        (stream({"content": "Half"}, reason=None), 502, "did not stream a whole answer"),
        ((200, f"data: {error(500, KEY)[1]}\n\n"), 502, "failed in the middle of its answer"),
        (stream({"content": "Half"}, reason="error"), 502, "failed in the middle of its answer"),
        ((200, f"data: {KEY}\n\n"), 502, "line 1 column 1 (char 0)"),
        (stream({"content": 7}), 502, "choices[0].delta.content must be a string"),
        (stream(piece("{}")), 502, "a tool call has no name"),
        ((200, 'data: {"choices": [{"index": 1}]}\n\n'), 502, "index must be from 0 to 0"),
        ((200, "data: " + "x" * MAX_EVENT_BYTES), 502, "an event is larger than 4 MiB"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_failures_are_clear_and_hold_nothing_of_the_key(site, logged, answer, status, said):
    site.provider.answer, asked = answer, len(site.provider.requests)
    body = {"model": FAR, "messages": HELLO}
    response = site.http.post(CHAT, json=body, headers={"x-api-key": "own"})
    assert response.status_code == status and response.json()["error"]["message"].endswith(said)
    assert KEY[:5] not in response.text + logged.text
    assert len(site.provider.requests) == asked + 1


def test_a_stream_that_breaks_off_ends_with_an_error(site):
    site.provider.answer = stream({"content": "Half"}, reason=None, end="")
    with pytest.raises(openai.APIError, match="did not stream a whole answer"):
        list(site.chat(model=FAR, stream=True))


def test_an_encrypted_connection_that_breaks_is_no_bug_of_ours(site, monkeypatch):
    def spoiled(response):
        raise ssl.SSLError("bad record mac")

    monkeypatch.setattr(httpx.Response, "aiter_raw", spoiled)
    site.provider.answer = stream({"content": "Hi"})
    with pytest.raises(openai.InternalServerError, match=r"broke off its answer \(SSLError"):
        site.chat(model=FAR)


def test_a_server_that_is_down(serve):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        remote = Remote("big", f"http://127.0.0.1:{closed.getsockname()[1]}/v1", KEY)
        site = serve(ModelLibrary([], 0), controls=Controls(remotes={FAR: remote}))
        with pytest.raises(openai.InternalServerError, match="remote:big cannot be reached"):
            site.chat(model=FAR)


@given(
    st.lists(st.text("ab:\u2028é", min_size=1), max_size=5),
    st.sampled_from(["\n", "\r\n", "\r"]),
    st.lists(st.integers(0, 9), max_size=40),
)
def test_events_do_not_depend_on_line_ends_or_packets(texts, end, sizes):
    lines = [line for text in texts for line in (": ping", "", "event: x", f"data: {text}", "")]
    rest, events, found = "".join(line + end for line in lines).encode(), SSEDecoder(), []
    for size in [*sizes, len(rest)]:
        found += events.feed(rest[:size])
        rest = rest[size:]
    assert found == [text.encode() for text in texts]


def test_a_remote_model_is_held_to_schemas_and_never_succeeds_with_nothing(site):
    def formatted(age):
        schema = {"type": "object", "properties": {"age": age}}
        return {"type": "json_schema", "json_schema": {"name": "a", "schema": schema}}

    site.provider.answer = stream({"content": '{"age": 10}'})
    assert site.chat(model=FAR, response_format=formatted({"minimum": 10})).choices
    with pytest.raises(openai.InternalServerError, match="/age breaks"):
        site.chat(model=FAR, response_format=formatted({"minimum": 1000}))
    with pytest.raises(openai.BadRequestError, match="/properties/age/type"):
        site.chat(model=FAR, response_format=formatted({"type": "str"}))
    site.provider.answer = stream(piece('{"path": 1}', "read", index=0), reason="tool_calls")
    with pytest.raises(openai.InternalServerError, match="/path breaks"):
        site.chat(model=FAR, tools=[{"type": "function", "function": READ | {"strict": True}}])
    site.provider.answer = stream({"reasoning_content": "Hm."})
    assert site.chat(model=FAR).choices[0].finish_reason == "length"
