"""Sampling fields and limits. Every protocol takes them all, in every server's spelling."""

import math
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from magnitude.engine.request import MAX_LOGPROBS, SamplingParams
from magnitude.errors import RequestError
from magnitude.server.models.served import MAX_CHOICES, Decoding
from magnitude.server.params.fields import Fields
from magnitude.server.params.spellings import NO_LIMIT, Given, agreed, spelled, tightest
from magnitude.server.params.unsupported import UNSUPPORTED, refuse

TOP_LOGPROBS = range(MAX_LOGPROBS + 1)

_LIMITS = (
    *("max_output_tokens", "max_completion_tokens", "max_tokens"),
    *("n_predict", "num_predict", "max_new_tokens", "max_tokens_to_sample"),
)
_FILL_CONTEXT = -2
"""Ollama's other way of saying that there is no limit."""
_STOPS = ("stop", "stop_sequences", "stop_sequence", "stop_strings", "stopping_strings")
_CHOICES = ("n", "n_cmpl", "num_return_sequences")
_IGNORE_EOS = ("ignore_eos", "ban_eos_token")
_TOKEN_ID = re.compile(r"[0-9]{1,10}")

_Reader = Callable[[Fields, str], Any]


def _logit_bias(holder: Fields, name: str) -> dict[int, float] | None:
    """As in llama.cpp, pairs will do, `false` bans a token, and a token's biases add up."""
    given = holder.get(name)
    pairs = [*map(list, given.items())] if isinstance(given, dict) else given
    if not isinstance(pairs, list) or not all(isinstance(p, list) and len(p) == 2 for p in pairs):
        raise holder.error(name, "must be an object, or a list of [token id, bias] pairs")
    biases: dict[int, float] = {}
    for token, bias in pairs:
        # In a pair, llama.cpp takes even a string of digits for text.
        is_text = isinstance(token, str) and not isinstance(given, dict)
        if is_text or not _TOKEN_ID.fullmatch(str(token)):
            raise holder.error(name, "must be keyed by token ids")
        if bias is not False and (type(bias) not in (int, float) or abs(bias) > 2**64):
            raise holder.error(name, "must be made of numbers, or false to ban a token")
        biases[int(token)] = biases.get(int(token), 0) + (-math.inf if bias is False else bias)
    return biases or None


def _integer(special: Mapping[int, int | None]) -> _Reader:
    """Reads a whole number, of which some stand for another, or for none."""

    def read(holder: Fields, name: str) -> int | None:
        value = holder.integer(name)
        return value if value is None else special.get(value, value)

    return read


_SAMPLING: Mapping[str, Mapping[str, _Reader]] = {
    **{
        name: dict.fromkeys([name, *aliases], Fields.number)
        for name, *aliases in (
            ["temperature"],
            ["top_p"],
            ["min_p"],
            ["repetition_penalty", "repeat_penalty", "rep_pen"],
            ["presence_penalty"],
            ["frequency_penalty"],
        )
    },
    "top_k": {"top_k": _integer({-1: 0})},
    "seed": dict.fromkeys(["seed", "sampler_seed", "random_seed"], _integer({-1: None})),
    "repeat_last_n": {
        "repeat_last_n": _integer({-1: None}),
        # These say "every token" with the number that says "none" in llama.cpp.
        "repetition_penalty_range": _integer({0: None, -1: None}),
        "rep_pen_range": _integer({0: None, -1: None}),
    },
    "logit_bias": {"logit_bias": _logit_bias},
}
"""For each field of `SamplingParams`, its spellings, and how each is read."""


def read_decoding(
    body: Fields,
    *,
    logprobs: int | None = None,
    default_limit: int | None = None,
    most_choices: int = MAX_CHOICES,
) -> Decoding:
    refuse(body, UNSUPPORTED)
    within = range(1, most_choices + 1)
    choices = _setting(body, _CHOICES, lambda holder, name: holder.integer(name, within)) or 1
    if body.integer("best_of") not in (None, 1, choices):
        raise body.error("best_of", "is not supported")
    sampling = {name: agreed([*_readings(body, name)]) for name in _SAMPLING}
    if _setting(body, ["do_sample"], Fields.flag) is False:
        sampling["temperature"] = 0
    limit = tightest(spelled(body, _LIMITS), "the output limit", 1, (NO_LIMIT, _FILL_CONTEXT))
    return Decoding(
        sampling=sampling,
        choices=choices,
        max_tokens=None if limit == NO_LIMIT else limit or default_limit,
        stop=_stops(body),
        logprobs=logprobs,
        ignore_eos=any(given.holder.flag(given.name) for given in spelled(body, _IGNORE_EOS)),
    )


def alternatives(body: Fields, asked: int | None) -> int | None:
    """How many log-probabilities to list: as the protocol's own fields ask, or as llama.cpp's."""
    return asked or body.integer("n_probs", TOP_LOGPROBS) or asked


def _setting(body: Fields, names: Sequence[str], read: _Reader) -> Any:
    return agreed([(given, read(given.holder, given.name)) for given in spelled(body, names)])


def _readings(body: Fields, field: str) -> Iterator[tuple[Given, Any]]:
    readers = _SAMPLING[field]
    for given in spelled(body, readers):
        value = readers[given.name](given.holder, given.name)
        try:
            if value is not None:
                SamplingParams(**{field: value})
        except RequestError as error:  # It must name the field as the client spelled it.
            raise given.error(str(error).removeprefix(f"{field} ")) from None
        yield given, value


def _stops(body: Fields) -> list[str]:
    """Those of every spelling. Some clients send one list under two names."""
    stops: list[str] = []
    for given in spelled(body, _STOPS):
        more = given.value if isinstance(given.value, list) else [given.value]
        if not all(isinstance(stop, str) for stop in more):
            raise given.error("must be a string or a list of strings")
        known = {"", *stops}
        stops += [stop for stop in more if stop not in known]
    return stops
