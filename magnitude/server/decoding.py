"""Sampling fields and limits. Every protocol takes them all, spelled as OpenAI's chat does."""

import re
from collections.abc import Mapping, Sequence

from magnitude.engine.request import MAX_LOGPROBS
from magnitude.errors import RequestError
from magnitude.server.fields import Fields, is_whole
from magnitude.server.service import MAX_CHOICES, Decoding

TOP_LOGPROBS = range(MAX_LOGPROBS + 1)

_NUMBERS = (
    "temperature",
    "top_p",
    "min_p",
    "repetition_penalty",
    "presence_penalty",
    "frequency_penalty",
)
_LIMITS = ("max_output_tokens", "max_completion_tokens", "max_tokens")
_TOKEN_ID = re.compile(r"[0-9]{1,10}")

# Ignoring these would give an answer that looks right and is not. Each lists the values, besides
# null, that ask for nothing. The later ones are other local servers' extensions.
_UNSUPPORTED: Mapping[str, Sequence[object]] = {
    "functions": [[]],
    "function_call": ["none", "auto"],
    "modalities": [["text"]],
    "audio": [],
    "web_search_options": [],
    "suffix": [""],
    "echo": [False],
    "grammar": [""],
    "json_schema": [],
    "structured_outputs": [],
    "guided_choice": [],
    "guided_grammar": [],
    "guided_json": [],
    "guided_regex": [],
    "min_tokens": [0],
    "prompt_logprobs": [],
    "stop_token_ids": [[]],
}


def refuse(body: Fields, unsupported: Mapping[str, Sequence[object]]) -> None:
    for name, harmless in unsupported.items():
        if body.get(name) not in (None, *harmless):
            raise body.error(name, "is not supported")


def read_decoding(
    body: Fields,
    *,
    logprobs: int | None = None,
    default_limit: int | None = None,
    most_choices: int = MAX_CHOICES,
    stop_field: str = "stop",
) -> Decoding:
    refuse(body, _UNSUPPORTED)
    choices = body.integer("n", range(1, most_choices + 1)) or 1
    if body.integer("best_of") not in (None, 1, choices):
        raise body.error("best_of", "is not supported")
    limits = (_limit(body, name) for name in _LIMITS)
    top_k = body.integer("top_k")
    return Decoding(
        sampling={
            **{name: body.number(name) for name in _NUMBERS},
            "top_k": 0 if top_k == -1 else top_k,  # Other servers spell "off" as -1.
            "seed": body.integer("seed"),
            "logit_bias": _logit_bias(body),
        },
        choices=choices,
        max_tokens=next(filter(None, limits), default_limit),
        stop=_stop(body, stop_field),
        logprobs=logprobs,
        ignore_eos=body.flag("ignore_eos"),
    )


def _limit(body: Fields, name: str) -> int | None:
    value = body.get(name)
    if value is None:
        return None
    if not is_whole(value) or value < 1:
        # An agent that finds this field's name in a message takes it for a context overflow.
        raise RequestError("the output limit must be a whole number of at least 1", name)
    return int(value)


def _stop(body: Fields, name: str) -> list[str]:
    value = body.get(name)
    stops = [] if value is None else value if isinstance(value, list) else [value]
    if not all(isinstance(stop, str) for stop in stops):
        raise body.error(name, "must be a string or a list of strings")
    return [stop for stop in stops if stop]


def _logit_bias(body: Fields) -> dict[int, object] | None:
    biases = body.object("logit_bias").values
    if not all(map(_TOKEN_ID.fullmatch, biases)):
        raise body.error("logit_bias", "must be keyed by token ids")
    return {int(token): bias for token, bias in biases.items()} or None
