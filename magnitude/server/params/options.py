"""What a request asks of a conversation's reply. The three chat protocols take it all alike."""

from collections.abc import Callable, Mapping
from typing import Literal

from attrs import evolve

from magnitude.chat.conversation import Conversation
from magnitude.server.params.answer_format import answer_schema
from magnitude.server.params.fields import Fields
from magnitude.server.params.thinking import with_thinking
from magnitude.server.params.unsupported import empty, refuse

_MODES: Mapping[str, Literal["auto", "none", "required"]] = {
    "auto": "auto",
    "none": "none",
    "required": "required",
    "any": "required",
}
_NAMING = ("function", "custom", "tool", "tool_search")
"""The types of `tool_choice` that name one tool."""


def with_options(
    conversation: Conversation, body: Fields, name_of: Callable[[Fields], str]
) -> Conversation:
    """`name_of` gives the name, as the model knows it, of a tool that `tool_choice` refers to."""
    refuse(body, {"add_special_tokens": empty})
    if body.switch("add_generation_prompt") is False and not conversation.continues_reply:
        raise body.error("add_generation_prompt", "can be false only with continue_final_message")
    conversation = evolve(
        conversation,
        answer_schema=answer_schema(body),
        parallel_calls=body.switch("parallel_tool_calls") is not False,
    )
    return with_thinking(_with_tool_choice(conversation, body, name_of), body)


def continues_reply(body: Fields) -> bool:
    """llama.cpp's clients may name the part that is unfinished, which the message shows anyway."""
    name = "continue_final_message"
    return body.get(name) in ("content", "reasoning_content") or body.flag(name)


def _with_tool_choice(
    conversation: Conversation, body: Fields, name_of: Callable[[Fields], str]
) -> Conversation:
    if body.get("tool_choice") in (None, {}):
        return conversation
    if not isinstance(body.get("tool_choice"), dict):
        return evolve(conversation, tool_choice=body.choice("tool_choice", _MODES))
    choice = body.object("tool_choice")
    if choice.flag("disable_parallel_tool_use"):
        conversation = evolve(conversation, parallel_calls=False)
    kind = choice.text("type") or "function"
    if kind in _MODES:
        return evolve(conversation, tool_choice=_MODES[kind])
    if kind in _NAMING:
        return evolve(conversation, tool_choice="required", callable_tools=[name_of(choice)])
    if kind != "allowed_tools":
        raise choice.error(
            "type", f"must be one of {', '.join([*_MODES, *_NAMING])}, allowed_tools"
        )
    allowed = choice.unwrapped("allowed_tools")
    # Other types are those of hosted tools, which the model is not offered.
    tools = [tool for tool in allowed.objects("tools") if tool.get("type") in (None, *_NAMING)]
    return evolve(
        conversation,
        tool_choice=allowed.choice("mode", _MODES),
        callable_tools=[*map(name_of, tools)],
    )
