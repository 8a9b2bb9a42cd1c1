"""Words an answer as a response: a list of items, and the events that build it."""

import time
from itertools import count
from typing import Any

from magnitude.chat.messages.custom_tools import finished_arguments, freeform_input
from magnitude.errors import ContextOverflowError, MagnitudeError
from magnitude.server.http.errors import code_of, status_of
from magnitude.server.http.sse import named_event
from magnitude.server.params.sampling import GenerationBody
from magnitude.server.protocols.reply import Block, BlockReply, new_id
from magnitude.server.protocols.responses.tools import Toolbox

_ID_PREFIXES = {"reasoning": "rs_", "answer": "msg_", "call": "fc_"}
_TEXT_TYPES = {"reasoning": "reasoning_text", "answer": "output_text"}


class ResponseReply(BlockReply):
    def __init__(self, body: GenerationBody, given: dict[str, Any], toolbox: Toolbox) -> None:
        super().__init__(body)
        self._toolbox = toolbox
        self._sequence = count()
        self._envelope = {
            "id": new_id("resp_"),
            "object": "response",
            "created_at": int(time.time()),
        }
        self._echo = {
            "tools": given.get("tools") or [],
            "tool_choice": given.get("tool_choice") or "auto",
            "parallel_tool_calls": given.get("parallel_tool_calls") is not False,
            "store": False,
        }

    def opening(self) -> str:
        return self._event("created", response=self._response("in_progress")) + self.heartbeat()

    def heartbeat(self) -> str:
        # Without the tools, which would be tens of kilobytes each time.
        return self._event("in_progress", response=self._response("in_progress", tools=[]))

    def closing(self) -> str:
        response = self.whole()
        return self._event(response["status"], response=response)

    def failure(self, error: MagnitudeError) -> str:
        # Codex retries any code but these two.
        if isinstance(error, ContextOverflowError):
            code = code_of(error)
        else:
            code = "invalid_prompt" if status_of(error) < 500 else "server_error"
        response = self._response("failed", error={"code": code, "message": str(error)})
        return self._event("failed", response=response)

    def needs_stream(self, error: MagnitudeError) -> bool:
        return isinstance(error, ContextOverflowError)

    def whole(self) -> dict[str, Any]:
        stats, cut = self.stats, self.ending == "length"
        return self._response(
            "incomplete" if cut else "completed",
            incomplete_details={"reason": "max_output_tokens"} if cut else None,
            output=[self._item(block, done=True) for block in self.blocks],
            usage={
                "input_tokens": stats.prompt,
                "input_tokens_details": {"cached_tokens": stats.cached, "cache_write_tokens": 0},
                "output_tokens": stats.generated,
                "output_tokens_details": {"reasoning_tokens": stats.reasoning},
                "total_tokens": stats.prompt + stats.generated,
            },
        )

    def _start(self, block: Block) -> str:
        item = self._item(block, done=False)
        events = self._event("output_item.added", output_index=block.index, item=item)
        if block.kind != "call":
            events += self._item_event("content_part.added", block, part=_part(block, ""))
        return events

    def _extend(self, block: Block, text: str) -> str:
        if block.kind != "call":
            return self._item_event(f"{_TEXT_TYPES[block.kind]}.delta", block, delta=text)
        if self._toolbox.target(block.name).type != "function":
            return ""  # The client gets what the arguments spell, once they are whole.
        return self._item_event("function_call_arguments.delta", block, delta=text)

    def _stop(self, block: Block) -> str:
        item = self._item(block, done=True)
        if block.kind != "call":
            events = self._item_event(f"{_TEXT_TYPES[block.kind]}.done", block, text=block.text)
            events += self._item_event("content_part.done", block, part=item["content"][0])
        elif "input" in item and finished_arguments(block.text) is not None:
            events = self._item_event("custom_tool_call_input.delta", block, delta=item["input"])
            events += self._item_event("custom_tool_call_input.done", block, input=item["input"])
        elif item["type"] == "function_call":
            fields = {"name": item["name"], "arguments": item["arguments"]}
            events = self._item_event("function_call_arguments.done", block, **fields)
        else:
            events = ""
        return events + self._event("output_item.done", output_index=block.index, item=item)

    def _item(self, block: Block, done: bool) -> dict[str, Any]:
        cut = self.ending == "length" and block is self.blocks[-1]
        cut = cut or (block.kind == "call" and finished_arguments(block.text) is None)
        status = "in_progress" if not done else "incomplete" if cut else "completed"
        item = {"id": _item_id(block), "status": status}
        if block.kind == "call":
            return item | self._call(block)
        content = [_part(block, block.text)] if done else []
        if block.kind == "reasoning":
            return {**item, "type": "reasoning", "summary": [], "content": content}
        return {**item, "type": "message", "role": "assistant", "content": content}

    def _call(self, block: Block) -> dict[str, Any]:
        """Codex runs a call whatever its status, so one that was cut short must not be usable."""
        target = self._toolbox.target(block.name)
        call: dict[str, Any] = {"call_id": f"call_{block.key}"}
        if target.type == "tool_search":
            query = finished_arguments(block.text) or {}
            return {**call, "type": "tool_search_call", "execution": "client", "arguments": query}
        call["name"] = target.name
        if target.namespace:
            call["namespace"] = target.namespace
        if target.type == "custom":
            return {**call, "type": "custom_tool_call", "input": freeform_input(block.text) or ""}
        return {**call, "type": "function_call", "arguments": block.text}

    def _response(self, status: str, **fields: object) -> dict[str, Any]:
        empty: dict[str, Any] = {
            "output": [],
            "error": None,
            "incomplete_details": None,
            "usage": None,
        }
        state = {"model": self.stats.model, "status": status}
        return {**self._envelope, **state, **self._echo, **empty, **fields}

    def _item_event(self, kind: str, block: Block, **fields: object) -> str:
        if block.kind != "call":
            fields["content_index"] = 0
        if kind.startswith("output_text"):
            fields["logprobs"] = []
        return self._event(kind, item_id=_item_id(block), output_index=block.index, **fields)

    def _event(self, kind: str, **fields: object) -> str:
        return named_event(f"response.{kind}", sequence_number=next(self._sequence), **fields)


def _item_id(block: Block) -> str:
    return _ID_PREFIXES[block.kind] + block.key


def _part(block: Block, text: str) -> dict[str, Any]:
    part = {"type": _TEXT_TYPES[block.kind], "text": text}
    return {**part, "annotations": []} if block.kind == "answer" else part
