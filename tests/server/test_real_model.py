"""The official clients against real weights."""

import json

import pytest

from magnitude.loader.options import EngineOptions
from magnitude.server.models.library import ModelLibrary
from tests.server.conftest import Site
from tests.server.talks import READ, TALKS
from tests.support.resources import SMOL

CITY = {
    "type": "object",
    "properties": {"city": {"enum": ["Paris", "Rome"]}},
    "required": ["city"],
    "additionalProperties": False,
}
SYSTEM = "You are a helpful assistant who knows geography, and answers in one sentence. " * 4


@pytest.fixture(scope="module")
def smol():
    with Site(ModelLibrary.open([SMOL], EngineOptions(backend="cpu")), wait=False) as site:
        site.chat(max_tokens=1, timeout=600)  # The first load compiles kernels.
        yield site


def test_two_turns(smol, talk_to):
    talk = talk_to(smol, system=SYSTEM, model=SMOL)
    first = talk.say("What is the capital of France?").ask(limit=40)
    second = talk.say("What is the capital of Italy?").ask(limit=40)
    assert "Paris" in first.text and "Rome" in second.text and first.ending == "stop"
    assert second.cached_tokens >= first.prompt_tokens + first.generated_tokens - 1


def test_a_forced_call(smol, talk_to):
    talk = talk_to(smol, tools=[READ, {**READ, "name": "visit", "parameters": CITY}])
    turn = talk.say("Visit the capital of France.").ask(limit=200, force="visit")
    name, arguments = turn.calls[0]
    assert name == "visit" and json.loads(arguments) in ({"city": "Paris"}, {"city": "Rome"})


@pytest.mark.parametrize("protocol", TALKS)
def test_a_json_schema(smol, protocol):
    turn = TALKS[protocol](smol, True).say("What is the capital of France?").ask(schema=CITY)
    assert json.loads(turn.text) == {"city": "Paris"}
