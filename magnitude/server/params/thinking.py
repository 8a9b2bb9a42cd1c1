"""Whether a model reasons, how hard and how long. Every provider has its own fields for these."""

from collections.abc import Mapping

from attrs import evolve

from magnitude.chat.conversation import Conversation
from magnitude.server.params.fields import Fields
from magnitude.server.params.spellings import NO_LIMIT, Given, spelled, tightest

BUDGETS = (
    *("thinking.budget_tokens", "thinking_budget_tokens", "thinking_token_budget"),
    *("reasoning.max_tokens", "reasoning_budget", "reasoning_budget_tokens", "thinking_budget"),
    *("max_thinking_tokens", "chat_template_kwargs.thinking_budget"),
    "chat_template_kwargs.reasoning_budget",
)
_SWITCHES = (
    *("chat_template_kwargs.enable_thinking", "enable_thinking", "thinking.type", "thinking"),
    *("think", "reasoning.enabled", "reasoning", "reasoning_effort", "reasoning.effort"),
)
"""Each may hold a boolean or one of `_WORDS`. The first that says so decides."""
_HOLDS_OTHERS = ("thinking", "reasoning")
_EFFORT_ALONE = "output_config.effort"
"""Anthropic's effort is not a switch: it comes with thinking on or off."""

_Wish = tuple[bool | None, str | None]
"""Whether to reason, and with what effort."""
_WORDS: Mapping[str, _Wish] = {
    **dict.fromkeys(["none", "off", "disabled"], (False, None)),
    **{level: (True, level) for level in ("minimal", "low", "medium", "high", "xhigh", "max")},
    "min": (True, "minimal"),
    "ultra": (True, "max"),
    **dict.fromkeys(["on", "enabled", "adaptive", "between_tools"], (True, None)),
    **dict.fromkeys(["auto", "default"], (None, None)),
}


def with_thinking(conversation: Conversation, body: Fields) -> Conversation:
    """What the conversation says of thinking stands, unless a field decides."""
    wishes = [_wish(given) for given in spelled(body, _SWITCHES)]
    wishes += [(None, _wish(given)[1]) for given in spelled(body, [_EFFORT_ALONE])]
    budget = tightest(spelled(body, BUDGETS), "the reasoning budget", 0, [NO_LIMIT])
    if budget == 0:
        wishes = [(False, None)]
    elif spelled(body, ["reasoning.max_tokens"]):  # At OpenRouter this turns reasoning on.
        wishes.append((True, None))
    stated = next((on for on, _ in wishes if on is not None), None)
    template = body.object("chat_template_kwargs").values
    return evolve(
        conversation,
        thinking=conversation.thinking if stated is None else stated,
        thinking_stated=stated is not None,
        effort=next((effort for _, effort in wishes if effort), None),
        reasoning_budget=budget,
        template_options={k: v for k, v in template.items() if k != "enable_thinking"},
    )


def shows_reasoning(body: Fields) -> bool:
    hidden = any(given.holder.flag(given.name) for given in spelled(body, ["reasoning.exclude"]))
    return not hidden and body.switch("include_reasoning") is not False


def _wish(given: Given) -> _Wish:
    if isinstance(given.value, bool):
        return given.value, None
    if given.value == "" or (given.name in _HOLDS_OTHERS and isinstance(given.value, dict)):
        return None, None
    return given.holder.choice(given.name, _WORDS)
