import os
import struct
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import gguf
import numpy as np
import psutil
import pytest

from magnitude.catalog.resolve import open_checkpoint
from magnitude.checkpoint.gguf.header import TENSOR_TYPES
from magnitude.errors import CheckpointError
from tests.checkpoint.samples import (
    ARRAYS,
    contents,
    entry,
    holds_the_arrays,
    key,
    raw_gguf,
    refusal,
    text,
    write_gguf,
)
from tests.support.resources import hub_folder, peer, peer_gguf


@pytest.fixture
def path(tmp_path):
    return tmp_path / "tiny.gguf"


@pytest.fixture
def shards(path):
    write_gguf(path, split_max_tensors=2, small_first_shard=True)
    return sorted(path.parent.iterdir())


def test_metadata_and_tensors(path):
    metadata = {
        "llama.block_count": 3,
        "flags": [True, False],
        "nested": [[1, 2], [3]],
        "words": ["é", "", "x" * 3_000_000, "日本"],
        "tokenizer.chat_template": "{{ messages }}",
        "tokenizer.ggml.eos_token_id": 2,
        "tokenizer.ggml.eot_token_id": 7,
        "tokenizer.ggml.eom_token_id": -1,
        "general.sampling.temp": 0.5,
    }
    advice = {"general.sampling.top_p": 0.95, "general.sampling.top_k": -1}
    checkpoint = open_checkpoint(write_gguf(path, metadata | advice))
    assert (checkpoint.name, checkpoint.container, checkpoint.family) == ("tiny", "gguf", "llama")
    assert {name: checkpoint.config[name] for name in metadata} == metadata
    assert holds_the_arrays(checkpoint)
    assert checkpoint.tensors["matrix"].type == "F16"
    assert checkpoint.chat_template == "{{ messages }}"
    assert checkpoint.stop_tokens == {2, 7}
    assert checkpoint.sampling == {"temperature": 0.5, "top_p": 0.95, "top_k": 0}
    assert checkpoint.load_tokenizer() is None


@pytest.mark.full
def test_a_file_from_llama_cpp_reads_as_in_the_gguf_package():
    checkpoint = open_checkpoint(peer_gguf("q4_k_m"))
    reader = gguf.GGUFReader(peer_gguf("q4_k_m"))
    assert checkpoint.config == {
        name: field.contents() for name, field in reader.fields.items() if name[:5] != "GGUF."
    }
    assert contents(checkpoint) == {t.name: t.data.tobytes() for t in reader.tensors}
    for tensor in reader.tensors:
        ours = checkpoint.tensors[tensor.name]
        assert (ours.shape[::-1], ours.type) == (tuple(tensor.shape), tensor.tensor_type.name)


@pytest.mark.full
def test_shards_from_llama_cpp_equal_its_single_file(tmp_path):
    convert = [sys.executable, peer("llama.cpp/convert_hf_to_gguf.py"), hub_folder()]
    options = ["--outtype", "f16", "--split-max-tensors", "100", "--no-tensor-first-split"]
    subprocess.run([*convert, *options, "--outfile", tmp_path / "m.gguf"], check=True)
    checkpoint = open_checkpoint(tmp_path)
    assert len(checkpoint.files) == 4
    assert contents(checkpoint) == contents(open_checkpoint(peer_gguf("f16")))


def test_type_sizes_agree_with_the_gguf_package():
    for kind, sizes in gguf.GGML_QUANT_SIZES.items():
        # The package still has the size from when Q8_1's two factors were 32 bits.
        if kind in TENSOR_TYPES and kind.name != "Q8_1":
            assert TENSOR_TYPES[kind] == (kind.name, *sizes)


@pytest.mark.parametrize(("number", "name"), [(15, "Q8_K"), (999, "GGUF_999")])
def test_a_type_that_nothing_decodes_still_opens_so_that_it_can_be_named(path, number, name):
    path.write_bytes(raw_gguf(entries=[entry(dimensions=(256, 2), kind=number)]))
    tensor = open_checkpoint(path).tensors["t"]
    assert (tensor.type, tensor.shape) == (name, (2, 256))


def test_any_shard_or_their_folder_opens_the_set(shards):
    assert len(shards) == 3
    for model in [*shards, shards[0].parent]:
        checkpoint = open_checkpoint(model)
        assert (checkpoint.name, checkpoint.files) == ("tiny", tuple(shards))
        assert holds_the_arrays(checkpoint)


def test_a_missing_shard_is_named(shards):
    shards[1].unlink()
    assert f"shard 2 of 3 is missing: {shards[1]}" in refusal(shards[0])


def test_a_renamed_shard_is_refused(shards, path):
    assert "one of 3 shards" in refusal(shards[0].rename(path))


def test_shards_out_of_order_are_refused(shards):
    shards[2].write_bytes(shards[1].read_bytes())
    assert "is not shard 3 of 3" in refusal(shards[0])


def test_a_shard_of_another_model_is_refused(shards, tmp_path):
    arrays = ARRAYS | {"more": ARRAYS["gain"]}
    write_gguf(tmp_path / "b/tiny.gguf", None, arrays, split_max_tensors=2, small_first_shard=True)
    (tmp_path / "b" / shards[2].name).replace(shards[2])
    assert "another model" in refusal(shards[0])


def array(kind, count):
    return struct.pack("<IQ", kind, count)


DAMAGED = {
    "is empty": b"",
    "Git LFS pointer": b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 1\n",
    "a web page": b"\n<!DOCTYPE html><html>",
    "PyTorch pickle": b"PK\x03\x04" + bytes(50),
    "not a GGUF file": b"lmgg" + bytes(50),
    "big-endian": raw_gguf(version=3 << 24),
    "GGUF version 1;": raw_gguf(version=1),
    "GGUF version 4;": raw_gguf(version=4),
    "1,099,511,627,776 tensors": raw_gguf(counts=(2**40, 1)),
    "1,099,511,627,776 metadata keys": raw_gguf(counts=(0, 2**40)),
    "bytes in a name": raw_gguf([struct.pack("<Q", 2**62)]),
    "is not UTF-8": raw_gguf([key(b"\xff", 0, b"\0")]),
    "bytes long": raw_gguf([key(b"k", 8, struct.pack("<Q", 2**63))]),
    "items in 'k'": raw_gguf([key(b"k", 9, array(6, 2**33))]),
    "needs at least": raw_gguf([key(b"k", 9, array(8, 100_000))]),
    "nests too many": raw_gguf([key(b"k", 9, array(9, 1) * 5000)]),
    "unknown value type 13": raw_gguf([key(b"k", 13, b"")]),
    "appears twice": raw_gguf([key(b"k", 0, b"\0")] * 2),
    "power of two, not 0": raw_gguf([key(b"general.alignment", 4, bytes(4))]),
    "power of two, not 'x'": raw_gguf([key(b"general.alignment", 8, text(b"x"))]),
    "general.architecture": raw_gguf(counts=(0, 0)),
    "companion file (mmproj)": raw_gguf([key(b"general.type", 8, text(b"mmproj"))]),
    "chat_template is not text": raw_gguf([key(b"tokenizer.chat_template", 0, b"\1")]),
    "must hold token ids": raw_gguf([key(b"tokenizer.ggml.eos_token_id", 8, text(b"2"))]),
    "claims 5 dimensions": raw_gguf(entries=[entry(dimensions=(1,) * 5)]),
    "impossible shape (4294967296,": raw_gguf(entries=[entry(dimensions=(2**32, 2**32))]),
    "impossible shape (0,": raw_gguf(entries=[entry(dimensions=(2**63, 0))]),
    "not whole Q4_K blocks": raw_gguf(entries=[entry(dimensions=(128, 2), kind=12)]),
    "not aligned": raw_gguf(entries=[entry(offset=4)]),
    "is truncated": raw_gguf(entries=[entry(offset=2**63)]),
    "'t' and 'u' overlap": raw_gguf(entries=[entry(dimensions=(9,)), entry(b"u", offset=32)]),
    "two tensors named 't'": raw_gguf(entries=[entry(), entry(offset=32)]),
    "a tensor is named": raw_gguf(entries=[entry(b"\x1b[2J")]),
}


@pytest.mark.parametrize("problem", DAMAGED)
def test_a_damaged_file_is_refused_with_its_cause(path, problem):
    path.write_bytes(DAMAGED[problem])
    message = refusal(path)
    assert problem in message
    assert str(path) in message


def test_truncation_anywhere_is_noticed(path):
    whole = write_gguf(path, {"words": ["a", "b"]}, {"matrix": ARRAYS["matrix"]}).read_bytes()
    for size in range(1, len(whole)):
        path.write_bytes(whole[:size])
        assert "truncated" in refusal(path)


@pytest.mark.parametrize("change", [lambda path: os.truncate(path, 300), os.remove])
def test_a_file_that_changes_while_open_gives_an_error(path, change):
    tensor = open_checkpoint(write_gguf(path)).tensors["matrix"]
    change(path)
    with pytest.raises(CheckpointError, match=r"tiny\.gguf"):
        tensor.read(0, 6)


def test_reads_are_fresh_thread_safe_and_leave_no_file_open(path):
    values = np.arange(2000 * 64, dtype=np.float32).reshape(2000, 64)
    read = open_checkpoint(write_gguf(path, None, {"t": values})).tensors["t"].read
    with ThreadPoolExecutor(8) as pool:
        rows = list(pool.map(lambda row: read(row, row + 1), range(2000)))
    assert np.array_equal(np.vstack(rows).view(np.float32), values)
    assert rows[0].flags.writeable
    assert read(7, 7).shape == (0, 256)
    assert not [file for file in psutil.Process().open_files() if file.path.endswith(path.name)]
    with pytest.raises(IndexError):
        read(1999, 2001)


def test_the_fingerprint_follows_the_file(path):
    before = open_checkpoint(write_gguf(path)).fingerprint
    assert open_checkpoint(path.parent).fingerprint == before
    os.utime(path, (0, 1000))
    assert open_checkpoint(path).fingerprint != before
