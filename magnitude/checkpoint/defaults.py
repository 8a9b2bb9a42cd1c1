"""The publisher's generation settings, checked the same way for every container."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from magnitude.checkpoint.files import quoted
from magnitude.errors import CheckpointError
from magnitude.report import notice

_NO_TOKEN = (-1, 2**32 - 1)
_USABLE: dict[str, Callable[[float], bool]] = {
    "temperature": lambda value: 0 <= value <= 100,
    "top_k": lambda value: -1 <= value < 2**31 and value == int(value),
    "top_p": lambda value: 0 < value <= 1,
    "min_p": lambda value: 0 <= value <= 1,
    "repetition_penalty": lambda value: 0.01 <= value <= 100,
}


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
    """These are only advice, so a bad one is reported and left out."""
    defaults: dict[str, float] = {}
    for field, usable in _USABLE.items():
        value = settings.get(field)
        if value is None:
            continue
        if type(value) not in (int, float) or not usable(value):
            notice(f"Ignoring the default {field} of {quoted(value)} in {source}")
        elif field == "top_k":
            defaults[field] = max(int(value), 0)  # some publishers write -1 for "off"
        else:
            defaults[field] = float(f"{value:.7g}")  # a float32 0.6 reads as 0.60000002
    return defaults
