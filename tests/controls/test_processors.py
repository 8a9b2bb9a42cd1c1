import json
import math

import openai
import pytest

from magnitude.api import LogitsProcessor
from magnitude.engine.request import Request, SamplingParams
from magnitude.server.controls.options import Controls
from magnitude.server.models.served import MAX_FAILURES
from tests.engine.test_overlap import sampling_model
from tests.engine.test_speculation import Machine, copying, model
from tests.support.fake_model import ALL_RETENTIONS, fake_model


def never_lately(prompt, output, logits):
    logits[[prompt[0], *output[-12:]]] = -math.inf


def banning(letters):
    def start(spellings):
        banned = [token for token, text in enumerate(spellings) if text and text in letters]
        return lambda prompt, output, logits: logits.put(banned, -math.inf)

    return Controls(processors=[LogitsProcessor(name="ban", start=start)])


@pytest.mark.parametrize("make", [fake_model, sampling_model])
def test_it_sees_exactly_the_kept_tokens_through_drafts_and_preemption(make):
    def expected(prompt):
        text = list(prompt)
        for _ in range(150):
            logits = machine.executor.expected_logits(text)
            never_lately(prompt, text[len(prompt) :], logits)
            text.append(int(logits.argmax()))
        return text

    texts, prompts = [], [[ord(letter), 1] for letter in "abc"]
    tight = model(make, retentions=ALL_RETENTIONS[:3], state_budget=16_000)
    machine = Machine(tight, copying(texts, lambda: 3))
    texts += map(expected, prompts)
    options = {"sampling": SamplingParams(temperature=0), "processors": {"lately": never_lately}}
    assert machine.texts(*(Request(prompt=p, max_tokens=150, **options) for p in prompts)) == texts
    stepper = machine.stepper
    assert stepper.drafted > stepper.accepted > 0 and stepper.scheduler.preemptions


def test_every_protocol_is_processed(serve, talk_to):
    site = serve(fake_model(), controls=banning(b"abcdefghijklmnopqrstuvw"))
    assert set(talk_to(site).say("Hello").ask(limit=40).text) == set("xyz")


def test_log_probabilities_stay_the_models_own(serve):
    site = serve(fake_model("abc"), controls=banning(b"a"))
    [first] = site.chat(logprobs=True, top_logprobs=1, max_tokens=1).choices[0].logprobs.content
    assert first.token != "a" and first.top_logprobs[0].token == "a"


def test_it_chooses_within_a_grammar_but_cannot_break_it(serve):
    site = serve(fake_model('"cat"'), controls=banning(b'c"'))
    named = {"name": "pet", "schema": {"enum": ["cat", "dog"]}}
    answer = site.chat(response_format={"type": "json_schema", "json_schema": named})
    assert json.loads(answer.choices[0].message.content) == "dog"


@pytest.mark.parametrize(
    ("fault", "complaint"),
    [
        (lambda logits: {}["private words"], "raised KeyError"),
        (lambda logits: logits.fill(-math.inf), "made the best logit -inf"),
        (lambda logits: logits.put(3, math.nan), "made the best logit nan"),
    ],
)
def test_a_failure_names_the_processor_and_spares_the_model(serve, fault, complaint):
    def adjust(prompt, output, logits):
        if ord("!") in prompt:
            fault(logits)

    processors = [LogitsProcessor(name="frail", start=lambda spellings: adjust)]
    site = serve(fake_model("fine"), controls=Controls(processors=processors))
    for _ in range(MAX_FAILURES):
        with pytest.raises(
            openai.InternalServerError, match=f"processor frail {complaint}(?!.*private)"
        ):
            site.chat(messages=[{"role": "user", "content": "!"}])
    assert site.health == "ok" and site.chat().choices[0].message.content == "fine"
