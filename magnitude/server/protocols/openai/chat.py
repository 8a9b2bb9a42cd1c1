"""POST /v1/chat/completions"""

from collections.abc import Container
from typing import Any

from magnitude.chat.conversation import Answer, Conversation, Reasoning
from magnitude.chat.messages.reader import read_messages, read_tools
from magnitude.server.generation.reply import Output, Reply
from magnitude.server.models.served import ChatRequest, Decoding
from magnitude.server.params.fields import Fields
from magnitude.server.params.options import continues_reply, with_options
from magnitude.server.params.sampling import TOP_LOGPROBS, alternatives, read_decoding
from magnitude.server.params.unsupported import empty, refuse
from magnitude.server.protocols.blocks import ending_of
from magnitude.server.protocols.openai.calls import Calls
from magnitude.server.protocols.openai.reply import OpenAIReply, finite

_ELSEWHERE = dict.fromkeys(["system", "instructions", "previous_response_id"], empty)
_FINISH_REASONS = {"stop": "stop", "stop_string": "stop", "length": "length", "calls": "tool_calls"}


def read_chat(body: Fields) -> tuple[ChatRequest, Reply]:
    top = body.integer("top_logprobs", TOP_LOGPROBS) or 0
    if top and not body.flag("logprobs"):
        raise body.error("top_logprobs", "needs logprobs to be true")
    refuse(body, _ELSEWHERE, "in chat completions: send it all in messages")
    logprobs = alternatives(body, top if body.flag("logprobs") else None)
    decoding, continues = read_decoding(body, logprobs=logprobs), continues_reply(body)
    conversation = Conversation(
        messages=read_messages(body.get("messages"), continues),
        tools=read_tools(body.get("tools")),
        continues_reply=continues,
    )
    conversation = with_options(conversation, body, _name)
    freeform = {_name(tool) for tool in body.objects("tools") if tool.get("type") == "custom"}
    return ChatRequest(conversation, decoding), ChatReply(body, decoding, freeform)


def _name(tool: Fields) -> str:
    return tool.unwrapped("custom" if tool.get("type") == "custom" else "function").name()


class ChatReply(OpenAIReply):
    ID_PREFIX = "chatcmpl"
    OBJECT = "chat.completion"
    CHUNK_OBJECT = "chat.completion.chunk"

    def __init__(self, body: Fields, decoding: Decoding, freeform: Container[str]) -> None:
        super().__init__(body)
        self._decoding = decoding
        self._calls = [Calls(freeform) for _ in range(decoding.choices)]

    def opening(self) -> str:
        role = {"delta": {"role": "assistant", "content": ""}, "logprobs": None}
        return "".join(
            self._chunk([{"index": choice, **role, "finish_reason": None}])
            for choice in range(self._decoding.choices)
        )

    def _content(self, choice: int, output: Output) -> dict[str, Any]:
        fields = self._fields(choice, output)
        ending = ending_of(output, self._calls[choice].count > 0)
        rest = {
            "logprobs": self._logprobs(output),
            "finish_reason": _FINISH_REASONS.get(ending or ""),
        }
        if self.streamed:
            return {"delta": fields, **rest}
        for call in fields.get("tool_calls", ()):
            del call["index"]
        content = None if "tool_calls" in fields else ""
        return {
            "message": {"role": "assistant", "content": content, "refusal": None, **fields},
            **rest,
        }

    def _fields(self, choice: int, output: Output) -> dict[str, Any]:
        thoughts = [part.text for part in output.parts if isinstance(part, Reasoning)]
        fields = {
            "reasoning_content": "".join(thoughts) if self.shows_reasoning else "",
            "content": "".join(part.text for part in output.parts if isinstance(part, Answer)),
            "tool_calls": self._calls[choice].deltas(output),
        }
        return {name: value for name, value in fields.items() if value}

    def _logprobs(self, output: Output) -> dict[str, Any] | None:
        if self._decoding.logprobs is None or (self.streamed and not output.logprobs):
            return None
        content = [
            {
                **self._token(entry.token, entry.logprob),
                "top_logprobs": [self._token(*alternative) for alternative in entry.top],
            }
            for entry in output.logprobs
        ]
        return {"content": content, "refusal": None}

    def _token(self, token: int, logprob: float) -> dict[str, Any]:
        spelling = self.token_bytes(token)
        text = spelling.decode(errors="backslashreplace")
        return {"token": text, "logprob": finite(logprob), "bytes": list(spelling)}
