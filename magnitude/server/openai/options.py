"""Fields that chat completions and Responses spell alike, but for one level of nesting."""

from collections.abc import Callable, Mapping
from typing import Any, Literal

from attrs import evolve

from magnitude.chat.conversation import Conversation
from magnitude.server.fields import Fields

_MODES: Mapping[str, Literal["auto", "none", "required"]] = {
    "auto": "auto",
    "none": "none",
    "required": "required",
}
_THINKING = {"enabled": True, "adaptive": True, "disabled": False}


def with_tool_choice(
    conversation: Conversation, body: Fields, name_of: Callable[[Fields], str]
) -> Conversation:
    conversation = evolve(
        conversation, parallel_calls=body.switch("parallel_tool_calls") is not False
    )
    if body.get("tool_choice") is None:
        return conversation
    if not isinstance(body.get("tool_choice"), dict):
        return evolve(conversation, tool_choice=body.choice("tool_choice", _MODES))
    choice = body.object("tool_choice")
    if choice.get("type") != "allowed_tools":
        return evolve(conversation, tool_choice="required", callable_tools=[name_of(choice)])
    allowed = unwrapped(choice, "allowed_tools")
    names = [name_of(tool) for tool in allowed.objects("tools")]
    return evolve(conversation, tool_choice=allowed.choice("mode", _MODES), callable_tools=names)


def with_thinking(conversation: Conversation, body: Fields) -> Conversation:
    """Every provider has its own switch, and agents send any of them."""
    template, reasoning = body.object("chat_template_kwargs"), body.object("reasoning")
    effort = body.text("reasoning_effort") or reasoning.text("effort")
    think = body.get("think")
    switches = [
        template.switch("enable_thinking"),
        body.switch("enable_thinking"),
        _THINKING.get(body.object("thinking").text("type") or ""),
        None if think is None else bool(think),
        reasoning.switch("enabled"),
        effort != "none" if effort else None,
    ]
    return evolve(
        conversation,
        thinking=next((switch for switch in switches if switch is not None), None),
        effort=None if effort == "none" else effort,
        template_options={k: v for k, v in template.values.items() if k != "enable_thinking"},
    )


def answer_schema(format: Fields) -> Mapping[str, Any] | None:
    if not format.values:
        return None
    kind = format.choice("type", {name: name for name in ("text", "json_object", "json_schema")})
    if kind == "text":
        return None
    holder = unwrapped(format, "json_schema")
    return {"type": "object"} if holder.get("schema") is None else holder.object("schema").values


def unwrapped(fields: Fields, name: str) -> Fields:
    """Chat completions put under `name` what Responses put beside `type`."""
    return fields if fields.get(name) is None else fields.object(name)
