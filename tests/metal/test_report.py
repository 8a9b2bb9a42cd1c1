"""magnitude report"""

import re
from importlib.util import find_spec

import pytest
from typer.testing import CliRunner

from magnitude.cli.app import app
from magnitude.errors import MagnitudeError
from magnitude_plugins.backends.metal import step
from tests.core.tiny import write_tiny

pytest.importorskip("torch")
SMALL = ["--backend", "metal", "--prompt", "20", "--generate", "3", "--depth", "30"]


@pytest.fixture
def gguf(tmp_path):
    write_tiny(path := tmp_path / "tiny.gguf")
    return path


def report(model, cases="rms_norm", *more):
    done = CliRunner().invoke(app, ["report", str(model), *SMALL, "--cases", cases, *more])
    return done, {line[:12].strip(): line[13:] for line in done.stdout.splitlines()}


@pytest.mark.full
def test_it_checks_measures_and_says_why_there_is_no_comparison(gguf):
    done, lines = report(gguf)
    assert done.exit_code == 0, done.stdout
    assert lines["conformance"] == "1 of 1 cases passed"
    for depth in (0, 30):
        assert re.match(
            r"prefill 20: [\d.]+ tok/s, decode 3: [\d.]+ tok/s", lines[f"depth {depth}"]
        )
    assert re.match("not compared: it (is not installed|does not read GGUF)", lines["mlx-lm"])


def test_a_wrong_result_is_named_and_fails_the_command(gguf, monkeypatch):
    monkeypatch.setattr(step, "rms_norm", lambda x, gain, epsilon: x * 0.5)
    done, lines = report(gguf)
    assert isinstance(done.exception, MagnitudeError)
    assert lines["conformance"] == "0 of 1 cases passed"
    assert lines["FAILED"].startswith("rms_norm: ConformanceError")


def test_cases_that_match_nothing_are_refused_before_any_work(gguf):
    done, lines = report(gguf, "no such case")
    assert "no conformance case" in str(done.exception) and not lines


def test_so_are_several_devices(gguf):
    done, lines = report(gguf, "rms_norm", "--devices", "metal,cpu")
    assert "on one device" in str(done.exception) and not lines


@pytest.mark.full
@pytest.mark.skipif(not find_spec("mlx_lm"), reason="needs mlx-lm")
def test_beside_mlx_lm(tmp_path):
    from transformers import LlamaConfig

    from tests.support.parity import tiny_model

    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 2}
    folder = tiny_model(LlamaConfig(vocab_size=99, num_hidden_layers=2, **sizes), tmp_path).folder
    done, lines = report(folder)
    assert done.exit_code == 0, done.stdout
    assert re.match(r"prefill 20: [\d.]+ tok/s, decode 3: [\d.]+ tok/s", lines["mlx-lm"])
