import os
import re
import subprocess
import sys

import numpy as np
import pytest
from gguf import GGML_QUANT_SIZES
from gguf import GGMLQuantizationType as Type

import magnitude
from magnitude.errors import CheckpointError, UnsupportedError
from tests.checkpoint.samples import entry, raw_gguf
from tests.quantizers.stored import (
    BLOCK_TYPES,
    DECODED_TYPES,
    VOCABULARY,
    dequantized,
    loaded,
    write_mixed_llama,
    write_tensors,
)
from tests.support.graphs import relative_error
from tests.support.quantized import check_quantized
from tests.support.resources import peer

AT_FILE_SIZE = ["Q2_K", "Q3_K", "IQ4_NL", "IQ4_XS", "MXFP4"]
UNPACKED = ["IQ1_S", "IQ1_M", "IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ3_XXS", "IQ3_S", "TQ1_0"]


def assert_same_numbers(tensor, expected):
    with np.errstate(all="ignore"):
        ours = tensor.floats()
    finite = np.isfinite(expected)
    assert finite.mean() > 0.8
    assert np.array_equal(ours[finite], expected[finite])
    assert not np.isfinite(ours[~finite]).any()


@pytest.mark.parametrize("name", DECODED_TYPES)
def test_random_bytes_load_exactly_as_gguf_decodes_them(tmp_path, name):
    block, size = GGML_QUANT_SIZES[Type[name]]
    raw = np.random.default_rng(0).integers(0, 256, (3, 100, 768 // block * size), np.uint8)
    tensor = loaded(write_tensors(tmp_path / "m.gguf", {"t": (raw, name)}))["t"]
    assert_same_numbers(tensor, dequantized(raw, name))
    assert np.array_equal(tensor.read(97, 105), tensor.read(0, 300)[97:105])


NEWER_GGUF = """
import sys, gguf, numpy as np
kind, writer = gguf.GGMLQuantizationType[sys.argv[1]], gguf.GGUFWriter("m.gguf", "llama")
raw = np.random.default_rng(0).integers(0, 256, (64, 90), np.uint8)
np.save("values.npy", gguf.dequantize(raw, kind))
writer.add_tensor("t", raw, raw_dtype=kind)
writer.write_header_to_file(), writer.write_kv_data_to_file(), writer.write_tensors_to_file()
writer.close()
"""


@pytest.mark.parametrize("name", ["Q1_0", "Q2_0"])
def test_types_that_only_the_gguf_package_in_llama_cpp_decodes(tmp_path, name):
    environment = os.environ | {"PYTHONPATH": str(peer("llama.cpp/gguf-py"))}
    command = [sys.executable, "-W", "ignore", "-c", NEWER_GGUF, name]
    subprocess.run(command, cwd=tmp_path, env=environment, check=True)
    assert_same_numbers(loaded(tmp_path / "m.gguf")["t"], np.load(tmp_path / "values.npy"))


@pytest.mark.parametrize("name", ["I8", "I16", "I32", "I64", "F64"])
def test_plain_numbers(tmp_path, name):
    values = np.arange(-6, 6).reshape(3, 4).astype(f"{name[0].lower()}{int(name[1:]) // 8}")
    tensor = loaded(write_tensors(tmp_path / "m.gguf", {"t": (values, name)}))["t"]
    assert np.array_equal(tensor.floats(), values)


def test_integers_that_a_float_would_round_are_refused(tmp_path):
    path = write_tensors(tmp_path / "m.gguf", {"ids": (np.int32([[2**24 + 1]]), "I32")})
    with pytest.raises(CheckpointError, match=r"cannot read ids: .*16,777,217"):
        loaded(path)["ids"].floats()


@pytest.mark.parametrize("dimensions", [(0,), (0, 3), (256, 0)])
@pytest.mark.parametrize("name", ["IQ2_S", "NVFP4"])
def test_empty_tensors_open(tmp_path, name, dimensions):
    (path := tmp_path / "m.gguf").write_bytes(raw_gguf([], [entry(b"t", dimensions, Type[name])]))
    with pytest.raises(CheckpointError, match="settings lack"):
        magnitude.load(path, backend="reference")


def test_a_model_of_every_type_equals_its_floats_and_says_what_grew(tmp_path, caplog):
    tokens, logits = list(range(VOCABULARY)), []
    for as_floats in (False, True):
        path = write_mixed_llama(tmp_path / f"{as_floats}.gguf", BLOCK_TYPES, as_floats=as_floats)
        with magnitude.load(path, backend="reference", kv="f32", quantize="none") as engine:
            logits.append(engine.logits(tokens))
    assert relative_error(*logits) < 1e-6
    (notice,) = (line for line in caplog.messages if "weights are" in line)
    assert notice.startswith(f"{', '.join(sorted(UNPACKED))} weights are unpacked without loss")


@pytest.mark.full
@pytest.mark.parametrize(
    "types",
    [
        pytest.param(["IQ2_XS"], id="IQ2_XS"),
        pytest.param(BLOCK_TYPES, id="all", marks=pytest.mark.full),
    ],
)
def test_mixed_models_on_native_kernels(tmp_path, types, native):
    check_quantized(write_mixed_llama(tmp_path / "m.gguf", types), native)


RESIDENT = """
import sys, psutil, magnitude

def resident(path):
    with magnitude.load(path, backend="cpu", threads=1) as engine:
        engine.logits([1, 2, 3])
        return psutil.Process().memory_info().rss

_, small, large = map(resident, [sys.argv[1], *sys.argv[1:]])  # the first imports and compiles
print(large - small)
"""


@pytest.mark.full
@pytest.mark.parametrize(
    ("name", "growth"),
    [*((name, 1) for name in AT_FILE_SIZE), ("IQ2_XXS", 3.25 / 2.0625), ("IQ3_S", 4.25 / 3.4375)],
)
def test_resident_memory_on_the_cpu(tmp_path, name, growth):
    """What further layers cost, as the operating system counts it. -s prints the ratios."""
    small, large = (
        write_mixed_llama(tmp_path / f"{layers}.gguf", [name], width=2048, layers=layers)
        for layers in (2, 14)
    )
    resident = int(subprocess.check_output([sys.executable, "-c", RESIDENT, small, large]))
    ratio = resident / (large.stat().st_size - small.stat().st_size)
    large.unlink()
    print(f"\n{name}: {ratio:.2f}")
    assert ratio == pytest.approx(growth, rel=0.05)


@pytest.mark.parametrize("name", ["blk.0.ffn_up.scale", "blk.1.ffn_up.weight", "novel.weight"])
def test_a_tensor_that_nothing_consumed_is_an_error(tmp_path, name):
    extra = {name: (np.ones(1, np.float32), "F32")}
    path = write_mixed_llama(tmp_path / "m.gguf", ["Q8_0"], extra=extra)
    with pytest.raises(UnsupportedError, match=f"does not use: {re.escape(name)}$"):
        magnitude.load(path, backend="reference")
