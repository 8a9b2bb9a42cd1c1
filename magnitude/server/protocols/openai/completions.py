"""POST /v1/completions"""

import codecs
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from magnitude.chat.conversation import Answer
from magnitude.engine.request import TokenLogprob
from magnitude.server.generation.reply import Output, Reply
from magnitude.server.models.served import TextRequest
from magnitude.server.params.answer_format import schemas_asked
from magnitude.server.params.fields import Fields
from magnitude.server.params.sampling import TOP_LOGPROBS, alternatives, read_decoding
from magnitude.server.params.spellings import NO_LIMIT
from magnitude.server.params.thinking import BUDGETS
from magnitude.server.params.unsupported import Neutral, empty, one_of, refuse
from magnitude.server.protocols.openai.reply import OpenAIReply, finite

DEFAULT_MAX_TOKENS = 16
"""OpenAI's default. A base model may never stop by itself."""

_RAW = "in completions, which only continue a raw prompt"
_CHAT_ONLY: Mapping[str, Neutral] = {
    "tools": empty,
    "tool_choice": one_of("none", "auto"),
    "system": empty,
    "add_special_tokens": one_of(True),
    **dict.fromkeys(BUDGETS, one_of(NO_LIMIT)),
}


def read_completion(body: Fields) -> tuple[TextRequest, Reply]:
    refuse(body, _CHAT_ONLY, _RAW)
    if schemas := schemas_asked(body):
        raise schemas[0][0].error(f"is not supported {_RAW}")
    asked = None if body.get("logprobs") is False else body.integer("logprobs", TOP_LOGPROBS)
    logprobs = alternatives(body, asked)
    decoding = read_decoding(body, logprobs=logprobs, default_limit=DEFAULT_MAX_TOKENS)
    return TextRequest(_prompts(body), decoding), CompletionReply(body, logprobs is not None)


def _prompts(body: Fields) -> Sequence[str | Sequence[int]]:
    prompt = body.get("prompt")
    if _is_prompt(prompt):
        return [prompt]
    if isinstance(prompt, list) and prompt and all(map(_is_prompt, prompt)):
        return prompt
    raise body.error("prompt", "must be a string, a list of token ids, or a list of those")


def _is_prompt(value: object) -> bool:
    if isinstance(value, list):
        return bool(value) and all(type(token) is int for token in value)
    return isinstance(value, str)


class CompletionReply(OpenAIReply):
    ID_PREFIX = "cmpl"
    OBJECT = CHUNK_OBJECT = "text_completion"

    def __init__(self, body: Fields, with_logprobs: bool) -> None:
        super().__init__(body)
        self._with_logprobs = with_logprobs
        self._offsets: defaultdict[int, _Offsets] = defaultdict(_Offsets)

    def _content(self, choice: int, output: Output) -> dict[str, Any]:
        return {
            "text": "".join(part.text for part in output.parts if isinstance(part, Answer)),
            "logprobs": self._logprobs(choice, output.logprobs) if self._with_logprobs else None,
            "finish_reason": output.finish_reason,
        }

    def _logprobs(self, choice: int, entries: Sequence[TokenLogprob]) -> dict[str, Any]:
        offsets, spell = self._offsets[choice], self.token_bytes
        return {
            "tokens": [self._name(entry.token) for entry in entries],
            "token_logprobs": [finite(entry.logprob) for entry in entries],
            "top_logprobs": [self._top(entry) for entry in entries],
            "text_offset": [offsets.place(spell(entry.token)) for entry in entries],
        }

    def _top(self, entry: TokenLogprob) -> dict[str, float]:
        """This API lists the chosen token even when it is not among the likeliest."""
        ranked = [*entry.top, (entry.token, entry.logprob)]
        return {self._name(token): finite(logprob) for token, logprob in ranked}

    def _name(self, token: int) -> str:
        return self.token_bytes(token).decode(errors="backslashreplace")


class _Offsets:
    """Where each token starts in a choice's text, in characters, which may span tokens."""

    def __init__(self) -> None:
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._length = 0

    def place(self, spelling: bytes) -> int:
        start = self._length
        self._length += len(self._decoder.decode(spelling))
        return start
