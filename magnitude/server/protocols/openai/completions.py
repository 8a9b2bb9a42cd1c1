"""POST /v1/completions"""

import codecs
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Annotated, Any

from pydantic import BeforeValidator, Field

from magnitude.chat.conversation import Answer
from magnitude.engine.request import TopLogprobs
from magnitude.interfaces.executor import TokenLogprob
from magnitude.server.generation.outputs import ChoiceOutput
from magnitude.server.models.served import TextRequest
from magnitude.server.params.conversation import BUDGETS, SCHEMAS
from magnitude.server.params.spellings import NO_LIMIT, spelled, spelled_alike
from magnitude.server.params.unsupported import Neutral, empty, equals, refused
from magnitude.server.protocols.openai.reply import OpenAIBody, OpenAIReply, finite
from magnitude.server.protocols.reply import Reply
from magnitude.utils.validation import Items, invalid, must, parse

DEFAULT_MAX_TOKENS = 16
"""OpenAI's default. A base model may never stop by itself."""

_RAW = "in completions, which only continue a raw prompt"
_CHAT_ONLY: Mapping[str, Neutral] = {
    "tools": empty,
    "tool_choice": equals("none", "auto"),
    "system": empty,
    "add_special_tokens": equals(True),
    **spelled_alike(equals(NO_LIMIT), BUDGETS),
}


def _as_batch(prompt: object) -> object:
    is_batch = isinstance(prompt, list) and prompt and not isinstance(prompt[0], int)
    return prompt if is_batch else [prompt]


class _CompletionBody(OpenAIBody):
    chat_only: None = refused(_CHAT_ONLY, _RAW)
    schemas: list[str] = spelled(SCHEMAS, list)
    """The paths of the fields that ask for one."""
    logprobs: Annotated[
        TopLogprobs | None, BeforeValidator(lambda n: None if n is False else n)
    ] = None
    prompt: Annotated[
        Items[str | Annotated[Items[int], Field(min_length=1)]],
        BeforeValidator(_as_batch),
        must("be a string, a list of token ids, or a list of those"),
    ]


def read_completion(given: object) -> tuple[TextRequest, Reply]:
    body = parse(_CompletionBody, given)
    if body.schemas:
        raise invalid(body.schemas[0], f"is not supported {_RAW}")
    logprobs = body.logprobs or body.n_probs or body.logprobs
    request = TextRequest(body.prompt, body.params(logprobs, DEFAULT_MAX_TOKENS))
    return request, CompletionReply(body, logprobs is not None)


class CompletionReply(OpenAIReply):
    ID_PREFIX = "cmpl"
    OBJECT = CHUNK_OBJECT = "text_completion"

    def __init__(self, body: OpenAIBody, with_logprobs: bool) -> None:
        super().__init__(body)
        self._with_logprobs = with_logprobs
        self._offsets: defaultdict[int, _Offsets] = defaultdict(_Offsets)

    def _content(self, choice: int, output: ChoiceOutput) -> dict[str, Any]:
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
