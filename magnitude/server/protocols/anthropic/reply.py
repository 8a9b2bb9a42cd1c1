"""Words an answer as a message: a list of blocks, and the events that build it."""

from typing import Any

from magnitude.chat.messages.custom_tools import finished_arguments
from magnitude.errors import MagnitudeError
from magnitude.server.http.errors import code_of, status_of
from magnitude.server.http.sse import named_event
from magnitude.server.params.sampling import GenerationBody
from magnitude.server.protocols.reply import Block, BlockReply, new_id

_SIGNATURE = "unsigned"
"""Clients keep a block of thinking only if it has a signature."""
_DELTAS = {
    "reasoning": ("thinking_delta", "thinking"),
    "answer": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}
_STOP_REASONS = {
    "stop": "end_turn",
    "stop_string": "stop_sequence",
    "length": "max_tokens",
    "calls": "tool_use",
}
_ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    500: "api_error",
    502: "api_error",
    503: "overloaded_error",
}


def anthropic_error(error: MagnitudeError) -> dict[str, Any]:
    kind = _ERROR_TYPES.get(status_of(error), "invalid_request_error")
    details = {"type": kind, "message": str(error)}
    if code := code_of(error):
        details["code"] = code
    return {"type": "error", "error": details}


class MessageReply(BlockReply):
    def __init__(self, body: GenerationBody) -> None:
        super().__init__(body)
        self._id = new_id("msg_")

    def opening(self) -> str:
        return named_event("message_start", message=self.whole())

    def heartbeat(self) -> str:
        return named_event("ping")

    def closing(self) -> str:
        """Repeats the prompt's usage: what was cached is not known at the start."""
        delta = named_event("message_delta", delta=self._why_stopped(), usage=self._usage())
        return delta + named_event("message_stop")

    def failure(self, error: MagnitudeError) -> str:
        return named_event("error", error=anthropic_error(error)["error"])

    def whole(self) -> dict[str, Any]:
        return {
            "id": self._id,
            "type": "message",
            "role": "assistant",
            "model": self.stats.model,
            "content": [_content(block) for block in self.blocks],
            **self._why_stopped(),
            "usage": self._usage(),
        }

    def _start(self, block: Block) -> str:
        return named_event("content_block_start", index=block.index, content_block=_content(block))

    def _extend(self, block: Block, text: str) -> str:
        kind, key = _DELTAS[block.kind]
        return _delta(block, {"type": kind, key: text})

    def _stop(self, block: Block) -> str:
        stop = named_event("content_block_stop", index=block.index)
        if block.kind != "reasoning":
            return stop
        return _delta(block, {"type": "signature_delta", "signature": _SIGNATURE}) + stop

    def _why_stopped(self) -> dict[str, str | None]:
        reason = _STOP_REASONS.get(self.ending or "")
        return {"stop_reason": reason, "stop_sequence": self.stop_string}

    def _usage(self) -> dict[str, int]:
        """The usage, whose first three counts add up to the prompt."""
        return {
            "input_tokens": self.stats.new,
            "cache_read_input_tokens": self.stats.cached,
            "cache_creation_input_tokens": 0,
            "output_tokens": self.stats.generated if self.ending else 0,
        }


def _delta(block: Block, delta: dict[str, str]) -> str:
    return named_event("content_block_delta", index=block.index, delta=delta)


def _content(block: Block) -> dict[str, Any]:
    text = block.text
    if block.kind == "answer":
        return {"type": "text", "text": text}
    if block.kind == "reasoning":
        return {"type": "thinking", "thinking": text, "signature": _SIGNATURE if text else ""}
    return {
        "type": "tool_use",
        "id": f"toolu_{block.key}",
        "name": block.name,
        # It is empty if cut short, since half of a file must not pass for all of it.
        "input": finished_arguments(text) or {},
    }
