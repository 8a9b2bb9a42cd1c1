"""What a chat template can express, learned by rendering small conversations through it."""

import re
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

from magnitude.architecture import THINK_TAGS, Architecture
from magnitude.chat.syntax import GENERIC, Calls, Thought
from magnitude.chat.template import ChatTemplate
from magnitude.errors import CheckpointError, RequestError

Turn = dict[str, Any]
"""A message as templates take it."""

_EFFORTS = ("minimal", "low", "medium", "high", "xhigh", "max")
_SYSTEM: Turn = {"role": "system", "content": "SystemProbe"}
_USER: Turn = {"role": "user", "content": "UserProbe"}
_REPLY: Turn = {"role": "assistant", "content": "ReplyProbe"}
_RESULT: Turn = {"role": "tool", "content": "ResultProbe", "tool_call_id": "probecall"}
_FUNCTION: Turn = {"name": "probe", "arguments": {"count": 1, "text": "word"}}
_CALL: Turn = {"id": "probecall", "type": "function", "function": _FUNCTION}
_KEYWORDS = ("description", "type", "properties", "required", "nullable", "items", "enum")


def _tool(properties: Mapping[str, Any]) -> Turn:
    parameters = {"type": "object", "properties": properties}
    function = {"name": "probe", "description": "ToolProbe", "parameters": parameters}
    return {"type": "function", "function": function}


_TOOL = _tool({"text": {"type": "string"}})


class Dialect:
    """Each question costs one small rendering, the first time that it matters."""

    def __init__(
        self, template: ChatTemplate, architecture: Architecture | None, named: Mapping[str, str]
    ) -> None:
        self._template = template
        self._named = named
        self._efforts: dict[str, bool] = {}
        pattern = architecture.reasoning if architecture else THINK_TAGS
        declared = dict.fromkeys([*(architecture.calls if architecture else ()), GENERIC])
        self._declared = [Calls(syntax) for syntax in declared]
        thought = Thought(pattern)
        self.thought = thought if thought.closing.words[0] in template.source else None
        self.patterns = "\n".join(
            [pattern, THINK_TAGS]
            + [
                part or ""
                for s in declared
                for part in (s.call, s.group, s.argument, s.json_argument, s.quote)
            ]
        )
        """All the fixed text that replies may use."""

    def render(
        self,
        turns: Sequence[Turn],
        tools: Sequence[Mapping[str, Any]] = (),
        options: Mapping[str, Any] | None = None,
        *,
        open_reply: bool = True,
    ) -> str:
        fixed = {"messages": turns, "tools": tools or None, "add_generation_prompt": open_reply}
        variables = {"documents": None, **(options or {}), **self._named, **fixed}
        return self._template.render(**variables)

    @cached_property
    def syntaxes(self) -> list[Calls]:
        """The one to prompt and constrain with comes first."""
        own = self.native_calls or next(c for c in self._declared if c.syntax == GENERIC)
        return [own, *(calls for calls in self._declared if calls is not own)]

    @cached_property
    def native_calls(self) -> Calls | None:
        rendered = "".join(self._exchange("", 1).split())
        call = [(_FUNCTION["name"], _FUNCTION["arguments"])]
        written = (c for c in self._declared if "".join(c.write(call).split()) in rendered)
        return next(written, None) if _RESULT["content"] in rendered else None

    @cached_property
    def lists_tools(self) -> bool:
        return self.native_calls is not None and "ToolProbe" in self._exchange("", 1)

    @cached_property
    def several_calls(self) -> bool:
        return self.native_calls is None or bool(self._exchange("", 2))

    @cached_property
    def moves_text_after_results(self) -> bool:
        rendered = self._exchange(_REPLY["content"], 1)
        return rendered.find(_REPLY["content"]) > rendered.find(_RESULT["content"])

    @cached_property
    def drops_text_beside_calls(self) -> bool:
        return _REPLY["content"] not in self._exchange(_REPLY["content"], 1)

    @cached_property
    def needs_user(self) -> bool:
        return _SYSTEM["content"] not in self._attempt([_SYSTEM], [_TOOL])

    @cached_property
    def first_system(self) -> bool:
        return _SYSTEM["content"] in self._attempt([_SYSTEM, _USER])

    @cached_property
    def late_system(self) -> bool:
        rendered = self._attempt([_USER, _REPLY, _SYSTEM, _USER])
        return rendered.find(_SYSTEM["content"]) > rendered.find(_REPLY["content"])

    @cached_property
    def must_alternate(self) -> bool:
        return not self._attempt([_USER, _USER])

    def omits_parameter(self, name: str) -> bool:
        return name in _KEYWORDS and name in self._omitted_parameters

    @cached_property
    def _omitted_parameters(self) -> set[str]:
        described = {name: {"type": "string", "description": f"{name}Probe"} for name in _KEYWORDS}
        rendered = self._attempt([_USER], [_tool(described)])
        return {name for name in _KEYWORDS if self.lists_tools and f"{name}Probe" not in rendered}

    def nearest_effort(self, effort: str) -> str | None:
        """Templates refuse the levels that they do not know. Ties go to more effort."""
        if effort not in _EFFORTS:
            return None
        wanted = _EFFORTS.index(effort) + 0.1
        for level in sorted(_EFFORTS, key=lambda level: abs(_EFFORTS.index(level) - wanted)):
            if level not in self._efforts:
                options = {"enable_thinking": True, "reasoning_effort": level}
                self._efforts[level] = bool(self._attempt([_USER], (), options))
            if self._efforts[level]:
                # Others ignore them, which must not give less effort than a lower level does.
                up_to = reversed(_EFFORTS[: _EFFORTS.index(level) + 1])
                named = (
                    low for low in up_to if re.search(f"['\"]{low}['\"]", self._template.source)
                )
                return next(named, level)
        return None

    def _exchange(self, text: str, calls: int) -> str:
        reply = {"role": "assistant", "content": text, "tool_calls": [_CALL] * calls}
        return self._attempt([_USER, reply, *[_RESULT] * calls], [_TOOL])

    def _attempt(
        self,
        turns: Sequence[Turn],
        tools: Sequence[Mapping[str, Any]] = (),
        options: Mapping[str, Any] | None = None,
    ) -> str:
        """Empty if the template refuses or fails. One that fails on anything raises."""
        # The answer is kept for good, so it must not come from a renderer that was killed.
        for _ in range(2):
            try:
                return self.render(turns, tools, options)
            except RequestError:
                break
            except CheckpointError:
                self.render([_USER])
        return ""
