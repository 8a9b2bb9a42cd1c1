"""What every protocol asks of the model, in terms that belong to none of them."""

import time
from collections.abc import Mapping, Sequence
from typing import Any

from attrs import evolve, frozen

from magnitude.chat import ChatFormat
from magnitude.chat.length import encode_raw
from magnitude.engine.request import Request
from magnitude.engine.runner import Runner
from magnitude.errors import ContextOverflowError, RequestError

MAX_CHOICES = 64
"""Sequences that one request may start: its prompts times `n`."""


@frozen(kw_only=True)
class Decoding:
    sampling: Mapping[str, Any]
    """Fields of `Sampling`. None keeps the publisher's default."""
    choices: int = 1
    max_tokens: int | None = None
    stop: Sequence[str] = ()
    logprobs: int | None = None
    ignore_eos: bool = False


@frozen
class ChatRequest:
    messages: Sequence[Mapping[str, Any]]
    decoding: Decoding


@frozen
class TextRequest:
    prompts: Sequence[str | Sequence[int]]
    decoding: Decoding


@frozen
class Work:
    """A tokenized request."""

    requests: Sequence[Request]
    """One for each choice, with the choices of a prompt together."""
    prompt_tokens: int
    """Counts each prompt once, however many choices it has."""


class ServedModel:
    def __init__(self, runner: Runner) -> None:
        self.runner = runner
        self.model = runner.model
        self.created = int(time.time())
        self._chat = ChatFormat(runner.model)

    def prepare(self, request: ChatRequest | TextRequest) -> Work:
        """Render and tokenize. This can take seconds, so keep it off the event loop."""
        decoding = request.decoding
        sampling = self.runner.sampling(**decoding.sampling)
        if isinstance(request, ChatRequest):
            prompts: list[Sequence[int]] = [self._chat.encode(request.messages)]
        elif len(request.prompts) * decoding.choices > MAX_CHOICES:
            raise RequestError(f"prompts times n must be at most {MAX_CHOICES}", "prompt")
        else:
            prompts = [self._tokens(prompt) for prompt in request.prompts]
        # The engine would refuse it too, but only after it had been checked once for each choice.
        longest = max(map(len, prompts))
        if longest >= self.model.context:
            raise ContextOverflowError(longest, self.model.context - 1)
        requests = [
            Request(
                prompt=prompt,
                sampling=evolve(sampling, seed=_seed_of_choice(sampling.seed, choice)),
                max_tokens=decoding.max_tokens,
                stop=decoding.stop,
                logprobs=decoding.logprobs,
                ignore_eos=decoding.ignore_eos,
                continues_text=isinstance(request, TextRequest),
            )
            for prompt in prompts
            for choice in range(decoding.choices)
        ]
        return Work(requests, sum(map(len, prompts)))

    def token_bytes(self, token: int) -> bytes:
        """How log-probabilities name a token, even one that has no text."""
        tokenizer = self.model.tokenizer
        if tokenizer is None or token >= tokenizer.size:
            return f"token_id:{token}".encode()
        return tokenizer.token_bytes(token)

    def _tokens(self, prompt: str | Sequence[int]) -> Sequence[int]:
        if not isinstance(prompt, str):
            return prompt
        if self.model.tokenizer is None:
            raise RequestError(f"{self.model.name} has no tokenizer: send token ids", "prompt")
        return encode_raw(prompt, self.model.tokenizer, self.model.context)


def _seed_of_choice(seed: int | None, choice: int) -> int | None:
    """Choices that shared a seed would all be the same."""
    return seed if seed is None else seed ^ (choice * 0x9E3779B1)
