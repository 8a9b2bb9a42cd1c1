"""What the three protocols must do alike, through their official clients."""

import re

import pytest

from tests.server.conftest import call_text
from tests.server.talks import READ, TALKS

THOUGHT = "<think>\nWhich file? 🌍\n</think>\n\n"


def test_reasoning_and_an_answer(site, talk_to):
    site.puppet.reply = f"{THOUGHT}Hi, wörld"
    turn = talk_to(site).say("Hello").ask()
    assert (turn.reasoning, turn.text, turn.calls) == ("Which file? 🌍", "Hi, wörld", [])
    assert (turn.ending, turn.generated_tokens) == ("stop", len(site.puppet.reply.encode()) + 1)
    assert turn.prompt_tokens == len(site.model.tokenizer.encode(*site.puppet.prompts))


def test_a_tool_round_trip_computes_only_the_result(site, talk_to):
    talk = talk_to(site, tools=[READ], system="Be brief.").say("Open it")
    reply = site.puppet.reply = f"{THOUGHT}Looking.\n{call_text('read', path='a.py')}"
    first = talk.ask()
    assert (first.text, first.ending, first.cached_tokens) == ("Looking.", "calls", 0)
    assert first.calls == [("read", '{"path": "a.py"}')]
    assert re.fullmatch(r"[\w-]{1,40}", *first.ids, re.ASCII)

    talk.answer(first.ids[0], "print(1)")
    site.puppet.reply = "Done"
    second = talk.ask()
    before, after = site.puppet.prompts
    assert "Be brief." in before and "Reads a file." in before
    assert after.startswith(before + reply) and "print(1)" in after
    assert (second.text, second.ending) == ("Done", "stop")
    assert second.cached_tokens >= first.prompt_tokens + first.generated_tokens - 1


def test_a_number_too_large_for_clients_stays_text(site, talk_to):
    site.puppet.reply = call_text("read", path="a", commit=0).replace("0", "123e456")
    turn = talk_to(site, tools=[READ]).say("Go").ask()
    assert turn.calls == [("read", '{"path": "a", "commit": "123e456"}')]


def test_a_model_that_ends_at_once_is_made_to_say_something(site, talk_to):
    site.puppet.reply = ""
    turn = talk_to(site).say("Hello").ask()
    assert turn.text and turn.ending == "stop"


@pytest.mark.parametrize("protocol", TALKS)
def test_an_oversized_output_limit_is_clamped(babbling, protocol):
    turn = TALKS[protocol](babbling, True).say("Hello").ask(limit=65_536)
    assert (turn.ending, turn.prompt_tokens + turn.generated_tokens) == ("length", 96)


def test_a_call_that_the_model_leaves_unfinished_counts_as_cut_short(site, talk_to):
    site.puppet.reply = call_text("read", path="half of a name").partition(" of")[0]
    assert talk_to(site, tools=[READ]).say("Go").ask().ending == "length"
