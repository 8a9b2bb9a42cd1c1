import errno
import os
import shutil
from types import SimpleNamespace

import numpy as np
import pytest
from attrs import evolve

from magnitude.checkpoint import quantized_cache
from magnitude.checkpoint.quantized_cache import quantize_all
from magnitude.errors import CheckpointError
from magnitude.weights.tensor import Tensor
from magnitude_plugins.quantizers.encoders import RECIPES

EIGHT, FOUR = (recipe.choose(256, False) for recipe in RECIPES)


class Model:
    """Two tensors that note which rows are read."""

    def __init__(self):
        random = np.random.default_rng(0)
        self.values = [random.standard_normal(s, np.float32) for s in ((1100, 256), (2, 3, 512))]
        self.reads = []
        self.jobs = [(self._tensor(0), EIGHT), (self._tensor(1), FOUR)]

    def _tensor(self, index):
        tensor = Tensor.constant(f"matrix{index}", self.values[index])
        return evolve(tensor, read=lambda a, b: self.reads.append(b - a) or tensor.read(a, b))

    def was_encoded(self, fingerprint="one"):
        """Load, check the result, and say whether the originals were needed."""
        self.reads.clear()
        self.check(quantize_all(self.jobs, fingerprint, threads=2))
        return bool(self.reads)

    def check(self, tensors):
        for tensor, values, (source, encoder) in zip(tensors, self.values, self.jobs, strict=True):
            assert (tensor.name, tensor.shape) == (source.name, source.shape)
            assert tensor.format == encoder.format
            expected = encoder.encode(values.reshape(-1, values.shape[-1]))
            assert np.array_equal(tensor.read(0, tensor.rows), expected)
            assert np.array_equal(tensor.read(2, 5), expected[2:5])


@pytest.fixture
def model():
    return Model()


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("MAGNITUDE_HOME", str(tmp_path))
    return tmp_path / "weights"


def test_weights_are_encoded_once_in_small_chunks(model, caplog):
    assert model.was_encoded()
    assert sum(model.reads) == 1106
    assert max(model.reads) < 1100
    assert not model.was_encoded()
    assert not caplog.text


def test_no_jobs_write_nothing(folder):
    assert quantize_all([], "one", 1) == []
    assert not folder.exists()


def test_the_key_covers_the_model_and_the_encoding(model):
    assert model.was_encoded()
    assert model.was_encoded("two")
    tensor, _ = model.jobs[0]
    for job in [
        (tensor, FOUR),
        (tensor, evolve(EIGHT, version=99)),
        (evolve(tensor, name="x"), FOUR),
    ]:
        model.jobs[0] = job
        assert model.was_encoded()


def overwrite_a_byte(path):
    data = bytearray(path.read_bytes())
    data[1000] ^= 1
    path.write_bytes(data)


@pytest.mark.parametrize(
    ("pattern", "damage"),
    [
        ("*.bin", overwrite_a_byte),
        ("*.bin", lambda path: os.truncate(path, 100)),
        ("*.bin", os.remove),
        ("*.json", lambda path: path.write_text("{")),
        ("*.json", lambda path: path.write_text('{"version": 0, "data": {}}')),
        ("*.json", os.remove),
    ],
)
def test_a_damaged_entry_is_rebuilt(model, folder, pattern, damage):
    model.was_encoded()
    damage(*folder.glob(pattern))
    assert model.was_encoded()
    assert not model.was_encoded()


def test_an_entry_that_was_only_touched_is_kept(model, folder):
    model.was_encoded()
    os.utime(*folder.glob("*.bin"))
    assert not model.was_encoded()


def test_the_least_recently_used_entry_is_evicted(model, folder, monkeypatch):
    monkeypatch.setattr(quantized_cache, "CAP_BYTES", 700_000)  # room for two
    model.was_encoded("old")
    model.was_encoded("new")
    for record in folder.glob("*.json"):
        os.utime(record, (0, 1000))
    assert not model.was_encoded("old")
    model.was_encoded("third")
    assert len(list(folder.iterdir())) == 4
    assert not model.was_encoded("old")
    assert model.was_encoded("new")


def fail_to_flush(descriptor):
    raise OSError(errno.ENOSPC, "No space left on device")


@pytest.mark.parametrize(
    ("patch", "reason"),
    [
        ((quantized_cache, "CAP_BYTES", 1000), "over the cache's cap of 1 kB"),
        ((shutil, "disk_usage", lambda path: SimpleNamespace(free=5)), "has no room for"),
        ((os, "fsync", fail_to_flush), "No space left"),
    ],
)
def test_without_room_weights_are_encoded_as_read(
    model, folder, monkeypatch, caplog, patch, reason
):
    monkeypatch.setattr(*patch)
    assert model.was_encoded()
    assert reason in caplog.text
    assert not list(folder.iterdir())


def test_an_unusable_folder_is_reported(model, folder, caplog):
    folder.write_text("in the way")
    assert model.was_encoded()
    assert "not cached" in caplog.text


def test_an_entry_evicted_while_in_use_is_still_readable(model, folder, caplog):
    tensors = quantize_all(model.jobs, "one", 1)
    shutil.rmtree(folder)
    model.check(tensors)
    assert caplog.text.count("Quantizing weights again") == 1


def test_only_abandoned_scratch_folders_are_removed(model, folder):
    for name in (".partial-dead", ".partial-live"):
        (folder / name).mkdir(parents=True)
        (folder / name / "entry.bin").touch()
        os.utime(folder / name, (0, 1000))
    os.utime(folder / ".partial-dead/entry.bin", (0, 1000))
    model.was_encoded()
    assert [path.name for path in folder.glob(".partial-*")] == [".partial-live"]


def test_a_bad_weight_names_its_tensor_and_leaves_nothing(model, folder):
    model.values[1][1, 1, 1] = np.nan
    with pytest.raises(CheckpointError, match=r"matrix1.*NaN"):
        quantize_all(model.jobs, "one", 2)
    assert not list(folder.iterdir())
