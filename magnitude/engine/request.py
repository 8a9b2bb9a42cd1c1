"""What is asked of the engine, and what it streams back."""

from collections.abc import Callable, Mapping, Sequence
from typing import Literal

from attrs import field, frozen

from magnitude.errors import MagnitudeError

FinishReason = Literal["stop", "length"]


@frozen(kw_only=True)
class Sampling:
    """How to choose tokens. Construction raises `RequestError`, naming the field, on a bad value."""

    temperature: float = 1.0
    """0 is greedy."""
    top_k: int = 0
    """0 is off."""
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: Mapping[int, float] = field(factory=dict)
    seed: int | None = None


@frozen(kw_only=True)
class Request:
    prompt: Sequence[int]
    sampling: Sampling = Sampling()
    max_tokens: int | None = None
    """Clamped to the room left in the context, which is also the default."""
    stop: Sequence[str] = ()
    logprobs: int | None = None
    """None for no log-probabilities, else how many alternatives to list for each token."""
    ignore_eos: bool = False


@frozen
class TokenLogprob:
    """From the model's own distribution, before bias, penalties and temperature."""

    token: int
    logprob: float
    top: Sequence[tuple[int, float]]


@frozen(kw_only=True)
class Delta:
    """New output. `text` lags `tokens` while a character or a stop string may be incomplete."""

    tokens: Sequence[int]
    text: str
    logprobs: Sequence[TokenLogprob] = ()
    finish_reason: FinishReason | None = None
    """Set on the last delta only."""


Listener = Callable[[Delta | MagnitudeError], None]
"""Called on the engine thread, so it must not block. An error is the last call."""
