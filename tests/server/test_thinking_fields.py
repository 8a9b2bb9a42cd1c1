"""Switches, efforts and budgets for reasoning, in every provider's spelling."""

import pytest

from tests.server.asking import CHATS, ask, read_as, refusal
from tests.server.conftest import ALLOW_COMPLETIONS

pytestmark = ALLOW_COMPLETIONS


def budgets(tokens):
    names = [
        *("thinking_budget_tokens", "thinking_token_budget", "thinking_budget"),
        *("reasoning_budget", "reasoning_budget_tokens", "max_thinking_tokens"),
    ]
    return [
        {"thinking": {"type": "enabled", "budget_tokens": tokens}},
        {"reasoning": {"max_tokens": tokens}},
        {"chat_template_kwargs": {"thinking_budget": tokens}},
        *({name: tokens} for name in names),
    ]


@pytest.mark.parametrize("route", CHATS)
@pytest.mark.parametrize("tokens", [100, -1, 0])
def test_every_spelling_of_a_budget(site, route, tokens):
    for fields in budgets(tokens):
        conversation = read_as(site, route, **fields, enable_thinking=True).conversation
        assert (conversation.reasoning_budget, conversation.thinking) == (tokens, tokens != 0)


@pytest.mark.parametrize("route", CHATS)
def test_the_smallest_budget_holds(site, route):
    fields = {"thinking_budget_tokens": -1, "reasoning_budget": 70, "thinking_budget": 50}
    assert read_as(site, route, **fields).conversation.reasoning_budget == 50
    assert read_as(site, route).conversation.reasoning_budget is None


@pytest.mark.parametrize("route", CHATS)
@pytest.mark.parametrize("tokens", [-2, 1.5, "9", True])
def test_a_bad_budget(site, route, tokens):
    said = refusal(site, route, reasoning={"max_tokens": tokens})
    assert said.startswith("the reasoning budget must be") and "max_tokens" not in said


def test_a_raw_prompt_can_have_no_budget(site):
    assert refusal(site, "completions", thinking_token_budget=9).startswith("thinking_token_budget")


@pytest.mark.parametrize("route", CHATS)
def test_switches_and_efforts(site, route):
    unsaid = False if route == "messages" else None
    for fields, expected in [
        ({}, (unsaid, None)),
        ({"reasoning_effort": "default"}, (unsaid, None)),
        ({"reasoning_effort": "low"}, (True, "low")),
        ({"reasoning": {"effort": "none"}}, (False, None)),
        ({"reasoning": {"max_tokens": 50}}, (True, None)),
        ({"reasoning": "off"}, (False, None)),
        ({"think": "high"}, (True, "high")),
        ({"thinking": True}, (True, None)),
        ({"chat_template_kwargs": {"enable_thinking": True}, "think": False}, (True, None)),
        ({"output_config": {"effort": "max"}}, (unsaid, "max")),
    ]:
        conversation = read_as(site, route, **fields).conversation
        assert (conversation.thinking, conversation.effort) == expected, fields


@pytest.mark.parametrize("route", CHATS)
def test_an_unknown_level_is_refused(site, route):
    for fields, place in [
        ({"reasoning_effort": "extreme"}, "reasoning_effort"),
        ({"reasoning": {"effort": 0.5}}, "reasoning.effort"),
        ({"output_config": {"effort": "extreme"}}, "output_config.effort"),
        ({"think": "false"}, "think"),
        ({"thinking": {"type": "sometimes"}}, "thinking.type"),
    ]:
        assert refusal(site, route, **fields).startswith(f"{place} must be one of")


@pytest.mark.parametrize("route", CHATS)
@pytest.mark.parametrize("fields", [{"include_reasoning": False}, {"reasoning": {"exclude": True}}])
def test_reasoning_is_left_out_on_request(site, route, fields):
    site.puppet.reply = "<think>\nPondering\n</think>\n\nAnswered"
    assert "Pondering" in ask(site, route, think=True).to_json()
    hidden = ask(site, route, think=True, **fields).to_json()
    assert "Answered" in hidden and "Pondering" not in hidden


def test_an_item_updates_the_effort(site):
    items = [
        {"type": "configuration_update", "reasoning": {"effort": "high"}},
        {"role": "user", "content": "Go"},
    ]
    request = read_as(site, "responses", input=items, reasoning={"effort": "low"})
    assert request.conversation.effort == "high"
