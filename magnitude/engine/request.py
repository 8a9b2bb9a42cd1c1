"""What is asked of the engine, and what it streams back."""

import math
import reprlib
from collections.abc import Callable, Mapping, Sequence
from numbers import Integral, Real
from typing import Any, Literal, Protocol

import numpy as np
from attrs import Attribute, define, field, frozen
from numpy.typing import NDArray

from magnitude.engine.sequence import RowInput
from magnitude.errors import MagnitudeError, RequestError
from magnitude.interfaces.controls import Adjust

FinishReason = Literal["stop", "length"]

MAX_LOGPROBS = 20
MAX_STOP_STRINGS = 32
MAX_STOP_LENGTH = 1024
MAX_BIAS = 100

_Validator = Callable[[object, "Attribute[Any]", Any], None]


def _is_whole(value: object) -> bool:
    return isinstance(value, Integral) and not isinstance(value, bool)


def _is_number(value: object) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool)


def _invalid(param: str, expected: str, value: object) -> RequestError:
    # Python refuses to print integers of thousands of digits.
    huge = isinstance(value, int) and value.bit_length() > 128
    shown = "a number that large" if huge else reprlib.repr(value)
    return RequestError(f"{param} must be {expected}, not {shown}", param)


def _number(low: float, high: float) -> _Validator:
    def check(_: object, attribute: "Attribute[Any]", value: Any) -> None:
        if not (_is_number(value) and low <= value <= high):  # NaN fails every comparison.
            raise _invalid(attribute.name, f"a number from {low} to {high}", value)

    return check


def _whole(low: int, high: int | None = None, *, optional: bool = False) -> _Validator:
    def check(_: object, attribute: "Attribute[Any]", value: Any) -> None:
        if optional and value is None:
            return
        if not (_is_whole(value) and low <= value and (high is None or value <= high)):
            bounds = f"of at least {low}" if high is None else f"from {low} to {high}"
            raise _invalid(attribute.name, f"a whole number {bounds}", value)

    return check


def _logit_bias(biases: Mapping[int, float]) -> Mapping[int, float]:
    if not isinstance(biases, Mapping):
        raise _invalid("logit_bias", "a mapping from token ids to numbers", biases)
    for token, bias in biases.items():
        if not _is_whole(token):
            raise _invalid("logit_bias", "keyed by token ids", token)
        if not (_is_number(bias) and (-MAX_BIAS <= bias <= MAX_BIAS or bias == -math.inf)):
            raise _invalid("logit_bias", f"made of numbers from -{MAX_BIAS} to {MAX_BIAS}", bias)
    return {int(token): float(bias) for token, bias in biases.items()}


def _stop_strings(stop: str | Sequence[str]) -> Sequence[str]:
    strings = (stop,) if isinstance(stop, str) else stop
    if not isinstance(strings, Sequence) or len(strings) > MAX_STOP_STRINGS:
        raise _invalid("stop", f"a string or a list of at most {MAX_STOP_STRINGS}", stop)
    for string in strings:
        if not isinstance(string, str) or not 0 < len(string) <= MAX_STOP_LENGTH:
            raise _invalid("stop", f"made of strings of 1 to {MAX_STOP_LENGTH} characters", string)
    return tuple(strings)


def token_ids(tokens: Sequence[int], param: str = "prompt") -> Sequence[int]:
    """A private copy of a caller's token ids, as plain integers."""
    given: Any = tokens.tolist() if isinstance(tokens, np.ndarray) else tokens
    if isinstance(given, str | bytes) or not isinstance(given, Sequence):
        raise _invalid(param, "a list of token ids", given)
    if not given:
        raise RequestError(f"{param} must hold at least one token", param)
    if set(map(type, given)) == {int}:
        return tuple(given)
    for token in given:
        if not _is_whole(token):
            raise _invalid(param, "made of token ids", token)
    return tuple(map(int, given))


def check_vocabulary(tokens: Sequence[int], vocabulary: int, param: str) -> None:
    for token in (min(tokens, default=0), max(tokens, default=0)):
        if not 0 <= token < vocabulary:
            raise _invalid(param, f"made of token ids from 0 to {vocabulary - 1}", token)


def _prompt(tokens: Sequence[int]) -> Sequence[int]:
    return token_ids(tokens)


def _flag(_: object, attribute: "Attribute[Any]", value: object) -> None:
    if not isinstance(value, bool):
        raise _invalid(attribute.name, "true or false", value)


@frozen(kw_only=True)
class SamplingParams:
    """How to choose tokens. A bad value raises `RequestError`, naming the field."""

    temperature: float = field(default=1.0, validator=_number(0, 100))
    """0 is greedy."""
    top_k: int = field(default=0, validator=_whole(0))
    """0 is off."""
    top_p: float = field(default=1.0, validator=_number(0, 1))
    min_p: float = field(default=0.0, validator=_number(0, 1))
    repetition_penalty: float = field(default=1.0, validator=_number(0.01, 100))
    """Counts the prompt and the output. The other two penalties count only the output."""
    presence_penalty: float = field(default=0.0, validator=_number(-2, 2))
    frequency_penalty: float = field(default=0.0, validator=_number(-2, 2))
    repeat_last_n: int | None = field(default=None, validator=_whole(0, optional=True))
    """How many of the latest tokens the three penalties count. None is all, and 0 is none."""
    logit_bias: Mapping[int, float] = field(factory=dict, converter=_logit_bias)
    """Minus infinity bans a token."""
    seed: int | None = field(default=None, validator=_whole(-(2**63), 2**64 - 1, optional=True))


class Guide(Protocol):
    """Steers one output and decodes it, as a chat reply needs. Used on the engine thread."""

    @property
    def needs_logits(self) -> bool:
        """Whether the next token should not be sampled without `mask`."""

    @property
    def forced(self) -> int | None:
        """The only token that may come next, if there is one."""

    @property
    def may_resample(self) -> bool:
        """Whether `rejects` may turn the next token down without forcing another."""

    def mask(self) -> NDArray[np.bool_] | None:
        """Which columns of the logits may come next. None allows all."""

    def rejects(self, token: int) -> bool:
        """Whether a sampled token must give way to `forced`, or to another under a new `mask`."""

    def read(self, token: int, logprobs: "Sequence[TokenLogprob]", last: bool) -> "Delta":
        """Takes a token that is kept. `last` says that there is no room for another."""


@frozen(kw_only=True)
class Request:
    """Checked on construction, except for what depends on the model: `EngineCore.submit` does
    that."""

    prompt: Sequence[int] = field(converter=_prompt)
    sampling: SamplingParams = SamplingParams()
    max_tokens: int | None = field(default=None, validator=_whole(1, optional=True))
    """Clamped to the room left in the context, which is also the default."""
    stop: Sequence[str] = field(default=(), converter=_stop_strings)
    logprobs: int | None = field(default=None, validator=_whole(0, MAX_LOGPROBS, optional=True))
    """None for no log-probabilities, else how many alternatives to list for each token."""
    ignore_eos: bool = field(default=False, validator=_flag)
    guide: "Callable[[Request, int], Guide] | None" = None
    """Called once, on the thread that submits the request, with the most tokens that may come."""
    processors: Mapping[str, Adjust] = field(factory=dict)
    """Logits processors by name. They see the logits in this order, before bias, penalties and the
    guide's mask."""
    inputs: Sequence[RowInput] = ()
    """What the model is given besides tokens. Where they overlap, rows of one name add up."""
    boundaries: Sequence[int] = ()
    """The few lengths of the prompt, ascending, after which later prompts are likely to differ."""


@define
class Usage:
    """How a request was served. Other threads may read it once a delta has arrived."""

    cached_tokens: int = 0
    """How much of the prompt was not computed for this request."""
    diverged_at: int | None = None
    """Where the prompt left the most similar cached text, if that text went on differently."""
    stop_string: str | None = None
    """The stop string that ended the output."""
    drafted: int = 0
    """How many draft tokens were verified."""
    accepted: int = 0


@frozen
class TokenLogprob:
    """A token's log-probability in the model's own distribution, before bias, penalties and
    temperature."""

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
