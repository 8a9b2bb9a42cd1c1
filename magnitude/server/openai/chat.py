"""POST /v1/chat/completions"""

from typing import Any

from magnitude.engine.request import Delta
from magnitude.server.delivery import Reply
from magnitude.server.fields import Fields
from magnitude.server.openai.decoding import TOP_LOGPROBS, read_decoding
from magnitude.server.openai.reply import OpenAIReply, finite
from magnitude.server.service import ChatRequest, Decoding, ServedModel


def read_chat(body: Fields, served: ServedModel) -> tuple[ChatRequest, Reply]:
    top = body.integer("top_logprobs", TOP_LOGPROBS) or 0
    if top and not body.flag("logprobs"):
        raise body.error("top_logprobs", "needs logprobs to be true")
    decoding = read_decoding(body, logprobs=top if body.flag("logprobs") else None)
    return ChatRequest(body.get("messages"), decoding), ChatReply(body, served, decoding)


class ChatReply(OpenAIReply):
    ID_PREFIX = "chatcmpl"
    OBJECT = "chat.completion"
    CHUNK_OBJECT = "chat.completion.chunk"

    def __init__(self, body: Fields, served: ServedModel, decoding: Decoding) -> None:
        super().__init__(body, served)
        self._decoding = decoding

    def opening(self) -> str:
        role = {"delta": {"role": "assistant", "content": ""}, "logprobs": None}
        return "".join(
            self._chunk([{"index": choice, **role, "finish_reason": None}])
            for choice in range(self._decoding.choices)
        )

    def _content(self, choice: int, output: Delta) -> dict[str, Any]:
        logprobs = self._logprobs(output)
        if self.streamed:
            return {"delta": {"content": output.text} if output.text else {}, "logprobs": logprobs}
        message = {"role": "assistant", "content": output.text, "refusal": None}
        return {"message": message, "logprobs": logprobs}

    def _logprobs(self, output: Delta) -> dict[str, Any] | None:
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
        spelling = self._served.token_bytes(token)
        text = spelling.decode(errors="backslashreplace")
        return {"token": text, "logprob": finite(logprob), "bytes": list(spelling)}
