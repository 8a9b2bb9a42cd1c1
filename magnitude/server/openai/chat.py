"""POST /v1/chat/completions"""

from collections import Counter
from typing import Any

from magnitude.chat.conversation import Answer, CallStart, Conversation, Reasoning
from magnitude.chat.messages import read_messages, read_tools
from magnitude.server.blocks import ending_of, new_id
from magnitude.server.decoding import TOP_LOGPROBS, read_decoding
from magnitude.server.fields import Fields
from magnitude.server.openai.options import (
    answer_schema,
    unwrapped,
    with_thinking,
    with_tool_choice,
)
from magnitude.server.openai.reply import OpenAIReply, finite
from magnitude.server.reply import Output, Reply
from magnitude.server.service import ChatRequest, Decoding

_FINISH_REASONS = {"stop": "stop", "stop_string": "stop", "length": "length", "calls": "tool_calls"}


def read_chat(body: Fields) -> tuple[ChatRequest, Reply]:
    top = body.integer("top_logprobs", TOP_LOGPROBS) or 0
    if top and not body.flag("logprobs"):
        raise body.error("top_logprobs", "needs logprobs to be true")
    decoding = read_decoding(body, logprobs=top if body.flag("logprobs") else None)
    return ChatRequest(_conversation(body), decoding), ChatReply(body, decoding)


def _conversation(body: Fields) -> Conversation:
    continues = body.flag("continue_final_message")
    if body.switch("add_generation_prompt") is False and not continues:
        raise body.error("add_generation_prompt", "can be false only with continue_final_message")
    conversation = Conversation(
        messages=read_messages(body.get("messages")),
        tools=read_tools(body.get("tools")),
        answer_schema=answer_schema(body.object("response_format")),
        continues_reply=continues,
    )
    conversation = with_tool_choice(conversation, body, lambda t: unwrapped(t, "function").name())
    return with_thinking(conversation, body)


class ChatReply(OpenAIReply):
    ID_PREFIX = "chatcmpl"
    OBJECT = "chat.completion"
    CHUNK_OBJECT = "chat.completion.chunk"

    def __init__(self, body: Fields, decoding: Decoding) -> None:
        super().__init__(body)
        self._decoding = decoding
        self._calls: Counter[int] = Counter()

    def opening(self) -> str:
        role = {"delta": {"role": "assistant", "content": ""}, "logprobs": None}
        return "".join(
            self._chunk([{"index": choice, **role, "finish_reason": None}])
            for choice in range(self._decoding.choices)
        )

    def _content(self, choice: int, output: Output) -> dict[str, Any]:
        fields = self._fields(choice, output)
        ending = ending_of(output, self._calls[choice] > 0)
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
        calls: dict[int, dict[str, Any]] = {}
        for part in output.parts:
            if isinstance(part, CallStart):
                function = {"name": part.name, "arguments": ""}
                call: dict[str, Any] = {
                    "id": new_id("call_"),
                    "type": "function",
                    "function": function,
                }
                calls[self._calls[choice]] = call
                self._calls[choice] += 1
            elif not isinstance(part, Answer | Reasoning):
                call = calls.setdefault(self._calls[choice] - 1, {"function": {"arguments": ""}})
                call["function"]["arguments"] += part.text
        fields = {
            "reasoning_content": "".join(p.text for p in output.parts if isinstance(p, Reasoning)),
            "content": "".join(p.text for p in output.parts if isinstance(p, Answer)),
            "tool_calls": [{"index": index, **call} for index, call in calls.items()],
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
