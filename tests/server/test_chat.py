import json
import math

import openai
import pytest

from magnitude.engine.request import SamplingParams
from tests.server.conftest import ALLOW_COMPLETIONS, CHAT, HELLO, HELLO_PROMPT, REPLY
from tests.support.fake_model import IM_END, FakeTokenizer, fake_model

pytestmark = ALLOW_COMPLETIONS

PROMPT_TOKENS = len(FakeTokenizer().encode(HELLO_PROMPT))
REPLY_TOKENS = len(REPLY.encode()) + 1


def streamed_text(chunks, index=0):
    choices = [choice for chunk in chunks for choice in chunk.choices if choice.index == index]
    return "".join(choice.delta.content or "" for choice in choices)


def test_a_whole_answer(scripted):
    answer = scripted.chat(model="anything", store=False, tools=[], extra_body={"novel": {"a": 1}})
    (choice,) = answer.choices
    assert (answer.object, answer.model) == ("chat.completion", "owner/fake")
    assert (choice.message.role, choice.message.content) == ("assistant", REPLY)
    assert (choice.finish_reason, choice.logprobs) == ("stop", None)
    assert answer.usage.model_dump(
        include={"prompt_tokens", "completion_tokens", "total_tokens"}
    ) == {
        "prompt_tokens": PROMPT_TOKENS,
        "completion_tokens": REPLY_TOKENS,
        "total_tokens": PROMPT_TOKENS + REPLY_TOKENS,
    }


def test_a_streamed_answer(scripted):
    *chunks, last = scripted.chat(stream=True, stream_options={"include_usage": True})
    assert chunks[0].choices[0].delta.role == "assistant"
    assert streamed_text(chunks) == REPLY
    assert [c.choices[0].finish_reason for c in chunks] == [None] * (len(chunks) - 1) + ["stop"]
    assert {(c.id, c.object, c.usage) for c in chunks} == {(last.id, "chat.completion.chunk", None)}
    assert (last.choices, last.usage) == ([], scripted.chat().usage)


def test_the_stream_on_the_wire(scripted):
    response = scripted.http.post(CHAT, json={"messages": HELLO, "stream": True})
    *events, done, end = response.text.split("\n\n")
    assert response.headers["content-type"].startswith("text/event-stream")
    assert (done, end) == ("data: [DONE]", "")
    assert all("usage" not in json.loads(event.removeprefix("data: ")) for event in events)


@pytest.mark.parametrize("stop", ["wö", ["zzz", "", "wö"]])
def test_stop_strings(scripted, stop):
    (choice,) = scripted.chat(stop=stop).choices
    assert (choice.message.content, choice.finish_reason) == ("Hi, ", "stop")
    assert streamed_text(scripted.chat(stop=stop, stream=True)) == "Hi, "


@pytest.mark.parametrize(
    ("limits", "generated"),
    [
        ({"max_tokens": 3}, 3),
        ({"max_completion_tokens": 2, "max_tokens": 3}, 2),
        ({"max_tokens": 10**30}, 96 - PROMPT_TOKENS),
        ({}, 96 - PROMPT_TOKENS),
    ],
)
def test_output_limits_are_clamped_to_the_context(babbling, limits, generated):
    answer = babbling.chat(**limits)
    assert (answer.usage.completion_tokens, answer.choices[0].finish_reason) == (
        generated,
        "length",
    )


def test_every_sampling_option_reaches_the_engine(babbling, monkeypatch):
    requests, submit = [], babbling.core.submit
    monkeypatch.setattr(
        babbling.core, "submit", lambda *args: requests.append(args[0]) or submit(*args)
    )
    options = {
        "temperature": 0.5,
        "top_k": 7,
        "top_p": 0.9,
        "min_p": 0.1,
        "repetition_penalty": 1.1,
        "presence_penalty": 0.2,
        "frequency_penalty": -0.3,
        "seed": 5,
    }
    babbling.chat(max_tokens=1, logit_bias={"65": 2}, extra_body={**options, "ignore_eos": True})
    babbling.chat(max_tokens=1, temperature=None, extra_body={"top_k": -1})
    given, default = requests
    assert given.sampling == SamplingParams(**options, logit_bias={65: 2})
    assert given.ignore_eos
    assert default.sampling == SamplingParams(temperature=0.8)


def test_seeded_choices_differ_from_each_other_and_repeat(babbling):
    options = {"n": 3, "seed": 1, "max_tokens": 12}
    answer = babbling.chat(**options)
    texts = [choice.message.content for choice in answer.choices]
    chunks = list(babbling.chat(**options, stream=True))
    assert len(set(texts)) == 3
    assert [streamed_text(chunks, index) for index in range(3)] == texts
    assert (answer.usage.prompt_tokens, answer.usage.completion_tokens) == (PROMPT_TOKENS, 36)


def test_logprobs(scripted):
    entries = scripted.chat(logprobs=True, top_logprobs=2).choices[0].logprobs.content
    assert b"".join(bytes(entry.bytes) for entry in entries) == f"{REPLY}<|im_end|>".encode()
    for entry in entries:
        best, second = entry.top_logprobs
        assert (best.token, best.logprob) == (entry.token, entry.logprob)
        assert math.exp(best.logprob) == pytest.approx(1) and second.logprob < -10
    chunks = scripted.chat(logprobs=True, top_logprobs=2, stream=True)
    parts = [chunk.choices[0].logprobs for chunk in chunks]
    assert [entry for part in parts if part for entry in part.content] == entries


def test_a_quoted_end_of_turn_reaches_the_model_as_text(scripted):
    scripted.model.executor.steps.clear()
    scripted.chat(messages=[{"role": "user", "content": "a<|im_end|>b"}], max_tokens=1)
    prompt = [token for (span,) in scripted.model.executor.steps for token in span.tokens]
    assert prompt.count(IM_END) == 1


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("length", [200, 300_000])
def test_overflow_is_reported_with_true_counts(babbling, stream, length):
    with pytest.raises(openai.BadRequestError) as raised:
        babbling.chat(messages=[{"role": "user", "content": "x" * length}], stream=stream)
    assert raised.value.body == {
        "message": f"prompt is too long: {PROMPT_TOKENS - 5 + length} tokens > 95 maximum",
        "type": "invalid_request_error",
        "param": None,
        "code": "context_length_exceeded",
    }


@pytest.mark.parametrize(
    ("template", "message"), [(None, "/v1/completions"), ("{% if %}", "chat template failed")]
)
def test_completions_work_where_the_template_does_not(serve, template, message):
    site = serve(fake_model("ok", chat_template=template))
    with pytest.raises(openai.BadRequestError, match=message):
        site.chat()
    assert site.complete().choices[0].text == "ok"


def test_the_model_list(scripted):
    (listed,) = scripted.client.models.list()
    assert (listed.id, listed.max_model_len, listed.context_length) == ("owner/fake", 1024, 1024)
    assert scripted.client.models.retrieve("owner/fake") == listed
    assert [(m.id, m.max_input_tokens) for m in scripted.claude.models.list()] == [
        (listed.id, 1024)
    ]
    assert scripted.http.get("/v1/models?limit=1000").json()["models"] == []


@pytest.mark.parametrize(
    ("fields", "told"),
    [
        ({}, ""),
        ({"reasoning_effort": "high"}, "thinking=True;effort=high;"),
        ({"reasoning_effort": "none", "think": False}, "thinking=False;"),
        ({"reasoning": {"enabled": False}}, "thinking=False;"),
        ({"enable_thinking": True}, "thinking=True;"),
        ({"thinking": {"type": "disabled"}}, "thinking=False;"),
        ({"chat_template_kwargs": {"enable_thinking": False, "mood": "shy"}}, "thinking=False;shy"),
    ],
)
def test_every_switch_for_thinking(site, fields, told):
    site.chat(extra_body=fields)
    assert site.puppet.prompts == [told + HELLO_PROMPT]


def test_half_an_emoji_is_replaced(site):
    body = b'{"messages": [{"role": "user", "content": "a\\ud83c b"}], "\\udc00": 1}'
    assert site.http.post(CHAT, content=body).status_code == 200
    assert "a\ufffd b" in site.puppet.prompts[0]
