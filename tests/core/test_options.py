import pytest

import magnitude
from magnitude import OptionError
from magnitude.loader.options import EngineOptions, parse_size
from magnitude.loader.tuning.kernels import allowed_seconds


@pytest.mark.parametrize(
    ("text", "size"),
    [
        ("8GB", 8 * 10**9),
        ("1.5GiB", 3 << 29),
        (" 2 mb ", 2_000_000),
        ("4k", 4000),
        ("1TiB", 1 << 40),
        ("512", 512),
        (512, 512),
        (None, None),
    ],
)
def test_sizes(text, size):
    assert parse_size(text) == size


@pytest.mark.parametrize("text", ["", "GB", "-1GB", "1e9", "8XB", "inf", "9" * 400, True, -1, [1]])
def test_what_is_not_a_size(text):
    with pytest.raises(OptionError, match="memory must be a size"):
        parse_size(text)


@pytest.mark.parametrize("name", ["context", "threads"])
@pytest.mark.parametrize("value", [0, -4, 2**31, 2.0, "8", True])
def test_counts_are_whole_numbers_in_range(name, value):
    with pytest.raises(OptionError, match=f"{name} must be a whole number"):
        EngineOptions(**{name: value})


def test_names_ignore_case_and_spaces():
    assert EngineOptions(backend=" CPU", quantize="Q8_0") == EngineOptions(
        backend="cpu", quantize="q8_0"
    )


@pytest.mark.parametrize(
    ("name", "value", "offered"),
    [("backend", "tpu", "cpu"), ("kv", "f32", "k8v4"), ("quantize", "q1", "none")],
)
def test_an_unknown_name_is_refused_before_the_model_is_looked_for(name, value, offered, tmp_path):
    with pytest.raises(OptionError, match=f"{name} .*must be one of .*{offered}.*not '{value}'"):
        magnitude.load(tmp_path / "absent.gguf", **{name: value})


@pytest.mark.parametrize(("text", "seconds"), [("", 60), ("0", 0), (" 2.5 ", 2.5)])
def test_tuning_time(text, seconds, monkeypatch):
    monkeypatch.setenv("MAGNITUDE_TUNE_SECONDS", text)
    assert allowed_seconds() == seconds


@pytest.mark.parametrize("text", ["-1", "nan", "inf", "soon"])
def test_what_is_not_a_tuning_time(text, monkeypatch):
    monkeypatch.setenv("MAGNITUDE_TUNE_SECONDS", text)
    with pytest.raises(OptionError, match="MAGNITUDE_TUNE_SECONDS"):
        allowed_seconds()
