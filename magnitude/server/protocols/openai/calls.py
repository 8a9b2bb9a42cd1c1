"""Words one choice's calls as the `tool_calls` of chat completions."""

from collections.abc import Container
from typing import Any

from magnitude.chat.conversation import CallArguments, CallStart
from magnitude.chat.messages.custom_tools import freeform_input
from magnitude.server.generation.reply import Output
from magnitude.server.protocols.blocks import new_id


class Calls:
    """A function's arguments go out as they come, and show by themselves if they were cut short.

    A custom tool's text would not, so its call goes out when it is whole, or else never.
    """

    def __init__(self, freeform: Container[str]) -> None:
        self._freeform = freeform
        self._held: tuple[str, list[str]] | None = None
        self.count = 0

    def deltas(self, output: Output) -> list[dict[str, Any]]:
        new: dict[int, dict[str, Any]] = {}
        for part in output.parts:
            if isinstance(part, CallStart):
                new |= self._release()
                if part.name in self._freeform:
                    self._held = part.name, []
                else:
                    new |= self._begin("function", name=part.name, arguments="")
            elif isinstance(part, CallArguments) and self._held:
                self._held[1].append(part.text)
            elif isinstance(part, CallArguments):
                call = new.setdefault(self.count - 1, {"function": {"arguments": ""}})
                call["function"]["arguments"] += part.text
        if output.finish_reason:
            new |= self._release()
        return [{"index": index, **call} for index, call in new.items()]

    def _begin(self, kind: str, **fields: str) -> dict[int, dict[str, Any]]:
        self.count += 1
        return {self.count - 1: {"id": new_id("call_"), "type": kind, kind: fields}}

    def _release(self) -> dict[int, dict[str, Any]]:
        held, self._held = self._held, None
        if held is None or (text := freeform_input("".join(held[1]))) is None:
            return {}
        return self._begin("custom", name=held[0], input=text)
