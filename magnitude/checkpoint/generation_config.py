"""The publisher's generation settings, checked the same way for every container."""

from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any

from magnitude.checkpoint.files import quoted
from magnitude.errors import CheckpointError
from magnitude.utils.log import notice

_NO_TOKEN = (-1, 2**32 - 1)
_USABLE: dict[str, Callable[[float], bool]] = {
    "temperature": lambda value: 0 <= value <= 100,
    "top_k": lambda value: -1 <= value < 2**31 and value == int(value),
    "top_p": lambda value: 0 < value <= 1,
    "min_p": lambda value: 0 <= value <= 1,
    "repetition_penalty": lambda value: 0.01 <= value <= 100,
    "presence_penalty": lambda value: -2 <= value <= 2,
    "frequency_penalty": lambda value: -2 <= value <= 2,
    "repeat_last_n": lambda value: -1 <= value < 2**31 and value == int(value),
}
_UNSUPPORTED: dict[str, object] = {
    **dict.fromkeys(("num_beams", "typical_p", "guidance_scale", "encoder_repetition_penalty"), 1),
    **dict.fromkeys(("top_h", "epsilon_cutoff", "eta_cutoff", "penalty_alpha", "dola_layers"), 0),
    **dict.fromkeys(("no_repeat_ngram_size", "encoder_no_repeat_ngram_size", "sequence_bias"), 0),
    **dict.fromkeys(("min_length", "min_new_tokens", "exponential_decay_length_penalty"), 0),
    **dict.fromkeys(("forced_bos_token_id", "begin_suppress_tokens", "force_words_ids"), 0),
    **dict.fromkeys(("stop_strings", "token_healing", "watermarking_config"), 0),
    **dict.fromkeys(("mirostat", "xtc_probability"), 0),
}
"""Settings that would change the answer, each with the value at which it does not."""


def token_ids(settings: Mapping[str, Any], key: str, source: Path) -> list[int]:
    """A setting that holds no id, one, or a list of them."""
    value = settings.get(key)
    listed = value if isinstance(value, list) else [value]
    ids = [token for token in listed if token is not None and token not in _NO_TOKEN]
    ids = [int(t) if isinstance(t, float) and t.is_integer() else t for t in ids]
    if not all(type(token) is int and 0 <= token < 2**31 for token in ids):
        raise CheckpointError(f"{source}: {key} must hold token ids, not {quoted(value)}")
    return ids


def sampling_defaults(settings: Mapping[str, Any], source: Path) -> dict[str, float]:
    """The publisher's sampling defaults. They are advice, so a bad one is reported and left out."""
    defaults: dict[str, float] = {}
    for field, usable in _USABLE.items():
        value = settings.get(field)
        if value is None:
            continue
        if type(value) not in (int, float) or not usable(value):
            notice(f"Ignoring the default {field} of {quoted(value)} in {source}")
        elif field == "top_k":
            defaults[field] = max(int(value), 0)  # some publishers write -1 for "off"
        elif field != "repeat_last_n":
            defaults[field] = float(f"{value:.7g}")  # a float32 0.6 reads as 0.60000002
        elif value >= 0:  # -1 is the whole text, as it is by default.
            defaults[field] = int(value)
    if settings.get("do_sample") is False:
        defaults["temperature"] = 0.0
    for field, neutral in _UNSUPPORTED.items():
        if (value := settings.get(field)) and value != neutral:
            notice(f"Ignoring the unsupported default {field} of {quoted(value)} in {source}")
    return defaults


def banned_tokens(
    settings: Mapping[str, Any], source: Path, stops: Collection[int]
) -> frozenset[int]:
    """The tokens that are never generated. As in transformers, a bad word cannot ban an EOS."""
    words = settings.get("bad_words_ids") or []
    if not (isinstance(words, list) and all(isinstance(word, list) for word in words)):
        notice(f"Ignoring the default bad_words_ids of {quoted(words)} in {source}")
        words = []
    if longer := [word for word in words if len(word) > 1]:
        notice(f"Ignoring the bad_words_ids of several tokens, {quoted(longer)}, in {source}")
    single = {"bad_words_ids": [word[0] for word in words if len(word) == 1]}
    banned = set(token_ids(single, "bad_words_ids", source)).difference(stops)
    return frozenset(banned.union(token_ids(settings, "suppress_tokens", source)))
