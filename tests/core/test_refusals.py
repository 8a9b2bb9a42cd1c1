"""Bad models and settings, through the real command line and the real kernels."""

import os
import re
import struct

import gguf
import numpy as np
import pytest

import magnitude
from magnitude.utils import storage
from magnitude_plugins.backends.cpu.device import CpuDevice
from tests.cli.commands import REAL, finish
from tests.core.tiny import write_tiny

TENSOR = "blk.0.ffn_up.weight"


def refusal(model, *options, **variables):
    options = "--backend", "cpu", "--max-tokens", "4", *options
    done = finish("run", model, "Hi", *options, program=REAL, **variables)
    *before, last = done.stderr.splitlines()
    assert (done.returncode, done.stdout.strip()) == (1, ""), done.stderr
    assert last.startswith("error: ")
    # Progress may come first; a traceback or a warning may not.
    assert all(re.match(r"Load|Compiling|Checking|Tun|This processor", line) for line in before), (
        done.stderr
    )
    return last


def overwritten(model, folder, offset, data):
    content = bytearray(model.read_bytes())
    content[offset : offset + len(data)] = data
    (folder / model.name).write_bytes(content)
    return folder / model.name


def after_name(model):
    """Where TENSOR's rank is. Its two sizes, its type and its offset follow."""
    return model.read_bytes().index(TENSOR.encode()) + len(TENSOR)


@pytest.mark.parametrize("kept", [0, 1000, -1])
def test_a_truncated_file(tiny, tmp_path, kept):
    (tmp_path / "cut.gguf").write_bytes(tiny.read_bytes()[:kept])
    assert "cut.gguf" in refusal(tmp_path / "cut.gguf")


def test_a_corrupt_header(tiny, tmp_path):
    assert tiny.name in refusal(overwritten(tiny, tmp_path, 24, np.random.default_rng(0).bytes(99)))


def test_an_impossible_size(tiny, tmp_path):
    model = overwritten(tiny, tmp_path, after_name(tiny) + 4, struct.pack("<Q", 2**60))
    assert TENSOR in refusal(model)


@pytest.mark.parametrize(("number", "name"), [(999, "999"), (9, "Q8_1")])
def test_an_unknown_type(tiny, tmp_path, number, name):
    type_offset = after_name(tiny) + 4 + 16
    assert name in refusal(overwritten(tiny, tmp_path, type_offset, struct.pack("<I", number)))


def test_an_unknown_architecture(tmp_path):
    line = refusal(write_tiny(tmp_path / "other.gguf", family="novel"))
    assert "'novel'" in line and "llama" in line


@pytest.mark.parametrize(
    ("tensor", "scale", "tuning"),
    [
        (TENSOR, np.nan, "0"),
        (TENSOR, np.inf, "0"),
        ("blk.1.attn_k.weight", np.nan, "0"),
        ("blk.1.attn_v.weight", np.nan, "0"),
        ("output.weight", np.inf, "2"),
    ],
)
def test_a_scale_that_is_not_finite(tiny, tmp_path, tensor, scale, tuning):
    (offset,) = (t.data_offset for t in gguf.GGUFReader(tiny).tensors if t.name == tensor)
    model = overwritten(tiny, tmp_path, offset, np.float16(scale).tobytes())
    assert "weights may be damaged" in refusal(model, MAGNITUDE_TUNE_SECONDS=tuning)


def test_too_little_memory(tiny):
    assert re.search(
        "not enough memory.*--memory allows 100 kB", refusal(tiny, "--memory", "100kB")
    )


def test_memory_that_runs_out_while_loading(tiny, monkeypatch):
    monkeypatch.setattr(CpuDevice, "load", lambda *_: np.empty(2**62, np.uint8))
    with pytest.raises(magnitude.InsufficientMemoryError, match="the system refused"):
        magnitude.load(tiny, backend="cpu")


@pytest.mark.skipif(os.name == "nt", reason="Windows makes up a folder for any user")
def test_a_home_may_start_with_a_tilde_that_names_no_user(monkeypatch):
    monkeypatch.setenv("MAGNITUDE_HOME", "~no-such-user")
    assert storage.home().name == "~no-such-user"


def test_a_missing_compiler(tiny):
    assert "cannot run the C compiler no-such-cc" in refusal(tiny, MAGNITUDE_CC="no-such-cc")


def test_a_home_that_cannot_be_written(tiny):
    assert "MAGNITUDE_HOME" in refusal(tiny, MAGNITUDE_HOME=str(tiny / "below a file"))
