import math
from contextlib import suppress

import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from magnitude.api import CheckpointError, Config

JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(), inner, max_size=3),
)


def test_spellings_defaults_and_null():
    config = Config({"llama.old": 3, "llama.new": None, "bare": 5}, "llama.")
    assert config.count("new", "old") == 3
    assert config.count("new", "bare", default=7) == 7
    assert "old" in config and "new" not in config
    assert config.flag("new", default=False) is False
    assert config.count("new", default=0, least=0) == 0
    with pytest.raises(CheckpointError, match=r"lack llama\.new"):
        config.count("new")


@pytest.mark.parametrize("value", [8, 8.0, np.uint32(8)])
def test_a_count_is_always_a_plain_integer(value):
    count = Config({"n": value}).count("n")
    assert (type(count), count) == (int, 8)


@pytest.mark.parametrize(
    ("getter", "values"),
    [
        ("count", [0, -1, 2**31, 1.5, True, "8", "8) + evil(", math.inf, math.nan, [8]]),
        ("number", [math.inf, -math.inf, math.nan, 1e39, 10**400, "1", False]),
        ("positive", [0, -1, 1e-40]),
        ("flag", [1, "true"]),
        ("text", [1, ["a"]]),
        ("items", [1, "ab"]),
        ("section", [[], "a"]),
    ],
)
def test_wrong_values_are_refused_by_name(getter, values):
    for value in values:
        with pytest.raises(CheckpointError, match="the model's key must be"):
            getattr(Config({"key": value}), getter)("key")


def test_lists():
    config = Config({"many": np.array([1, 2, 3]), "one": 4, "mixed": [1, "x"]})

    def counts(key, length=None):
        return [item.count("item") for item in config.items(key, length=length)]

    assert (counts("many"), counts("many", 2), counts("one", 2)) == ([1, 2, 3], [1, 2], [4, 4])
    assert counts("absent", 2) == []
    with pytest.raises(CheckpointError, match="many must be a list of 4"):
        counts("many", 4)
    with pytest.raises(CheckpointError, match="mixed item must be"):
        counts("mixed")


@given(JSON)
@example("long\n\x1b[2J" * 1000)
def test_any_value_gives_its_type_or_one_short_line(value):
    kinds = {"count": int, "number": float, "flag": bool, "text": str, "section": Config}
    for getter, kind in kinds.items():
        try:
            assert type(getattr(Config({"key": value}), getter)("key")) is kind
        except CheckpointError as error:
            assert str(error).isprintable() and len(str(error)) < 1000
    with suppress(CheckpointError):
        assert math.isfinite(np.float32(Config({"key": value}).number("key")))
