"""Every variant of every kernel, with the signature that MLX writes, compiles as C++ for OpenCL.

That language has Metal's address spaces, which the emulator's plain C++ cannot check. MLX passes an
array of under 8 elements as `constant`, so each kernel is called with short and long ones.
"""

import re
import subprocess
from itertools import product
from pathlib import Path

import mlx.core as mx
import numpy as np
import pytest

from benchmarks.metal_counts import TrustingRuntime
from magnitude import api
from magnitude.interfaces.registry import installed
from magnitude_plugins.backends.metal import attention, entries, matmuls, runtime, weights
from magnitude_plugins.backends.metal.layout import FLOAT32, Compact, Layout, layout_of
from tests.portability.zig import zig_cc

CLANG = [zig_cc("", "")[0], "clang", "-x", "clcpp", "-cl-std=clc++2021", "-cl-no-stdinc"]
CLANG += ["-target", "spir64", "-Werror", "-Wno-unknown-attributes"]
SHIM = Path(__file__).with_name("opencl.h").read_text()
FORMATS = {name: f for name, f in installed().formats.items() if isinstance(f, api.Format)}
# Safetensors checkpoints bring formats of their own, with these kinds of factor.
OTHER_LAYOUTS = [
    Layout(3, scale=Compact("bf16", 32), minimum=Compact("bf16", 32)),
    Layout(4, table=tuple(range(16)), scale=Compact("f32", 64, group=16, e4m3=True)),
    Layout(7, scale=Compact("f16", 64, group=32, wide=True)),
]
CACHES = [
    api.KVCache(1, 256, 256),
    api.KVCache(1, 4, 4),
    api.KVCache(1, 576, 512, latent=True),
    api.KVCache(1, 512, 512, latent=True),
]


def sources(calls):
    """The text that MLX would give Apple's compiler for each kernel that `calls` yields from."""
    records = []
    mx.export_function(records.append, lambda _: list(calls(TrustingRuntime())), mx.zeros(1))
    kernels = (each for each in records if each.get("name") == "CustomKernel")
    return {each["arguments"][1]: each["arguments"][0] for each in kernels}


def clang(texts, *options):
    """One run for all, since starting the compiler takes longer than a kernel does."""
    unit = [SHIM]
    for number, (text, name) in enumerate(texts.items()):
        unit += [f"namespace variant{number} {{", f'#line 1 "{name}"', text, "}"]
        unit += [f"#undef {macro}" for macro in re.findall(r"#define (\w+)", text)]
    command = [*CLANG, *options, "-"]
    return subprocess.run(command, input="\n".join(unit), capture_output=True, text=True)


def on_weights(runtime):
    layouts = {layout_of(format, 256) for format in FORMATS.values()} - {FLOAT32}
    for layout, count in product([*layouts, *OTHER_LAYOUTS], (1, 9)):
        columns = layout.scale.block if layout.scale else 32
        matrix = weights.sample_matrix(layout, columns, 1, count)
        x, picks = mx.zeros((count, columns)), mx.zeros((count, 1), mx.uint32)
        yield weights.rows_of(runtime, matrix, picks.squeeze(1))
        for chosen in (None, picks):
            yield matmuls.matmul(runtime, matrix, x, chosen, {"custom": 1})
    matrix = weights.sample_matrix(layout_of(FORMATS["Q4_K"], 1024), 1024, 1, 9)
    for name, values in matmuls.parameters(runtime, matrix, True).items():
        for value in values:
            yield matmuls.matmul(runtime, matrix, mx.zeros((1, 1024)), None, {name: value})


def on_caches(runtime):
    for kv, rows in product(api.Device.kv_formats, (1, 8)):
        index = entries.entry_of(api.KVCache(1, 128, 0, latent=True), kv)
        yield entries.encode(runtime, index, mx.zeros((rows, 128)), None)
        for cache in CACHES:
            entry = entries.entry_of(cache, kv)
            keys, values = entry.sample(rows)
            yield entries.encode(runtime, entry, keys, None if cache.latent else values)
            for sparse, heads in product((False, True), {1, rows}):
                sight, queries = attention.sample_sight(entry, 1, heads, rows, 1, sparse)
                yield from attention.attend_stored(runtime, sight, queries, 1.0, 64, {})


def test_every_variant_compiles():
    texts = sources(on_weights) | sources(on_caches)
    done = clang(texts, "-fsyntax-only")
    assert (done.returncode, done.stderr[:3000]) == (0, "")
    files = {name for name in runtime.kernel_texts() if name.endswith(".metal")}
    assert {f"{name.split('_')[2]}.metal" for name in texts.values()} == files
    for name in ("codes", "scale", "picks", "wanted", "keys", "queries", "begins", "parts"):
        spaces = re.findall(rf"const (\w+) \w+\* {name} \[\[", "".join(texts))
        assert set(spaces) == {"constant", "device"}, name
    assert max(text.count("[[buffer(") for text in texts) <= 31


@pytest.mark.parametrize(("rows", "compiles"), [(9, True), (1, False)])
def test_a_pointer_into_the_wrong_address_space_is_caught(rows, compiles, monkeypatch):
    texts = runtime.kernel_texts()
    wrong = texts["expand.metal"].replace("const auto unit", "const device uint* unit")
    monkeypatch.setitem(texts, "expand.metal", wrong)
    matrix = weights.sample_matrix(layout_of(FORMATS["Q4_0"], 32), 32, 1, rows)
    found = sources(lambda runtime: [weights.rows_of(runtime, matrix, mx.zeros(1, mx.uint32))])
    done = clang(found, "-fsyntax-only")
    assert (done.returncode == 0) == compiles
    assert compiles or "__constant" in done.stderr


@pytest.mark.parametrize(("name", "straddling"), [("Q4_K", 0), ("Q8_0", 0), ("Q6_K", 4)])
def test_decoding_shifts_only_the_codes_that_lie_across_two_words(name, straddling):
    """Shifts are slow on M1 and M2. LLVM's optimizer stands in for Apple's."""
    matrix = weights.sample_matrix(layout_of(FORMATS[name], 1024), 1024, 1, 9)
    x = mx.array(np.ones((1, 1024), np.float32))
    found = sources(lambda runtime: [matmuls.matmul(runtime, matrix, x, None, {"rows": 4})])
    code = clang(found, "-O2", "-S", "-emit-llvm", "-o", "-").stdout
    words = re.findall(r"(%\w+) = load i32", code)
    shifts = [
        line
        for line in re.findall(r"(?:lshr|fshl).*", code)
        if set(words) & set(re.findall(r"%\w+", line))
    ]
    assert len(re.findall(r"= [us]itofp", code)) >= 4 * 32
    assert len(shifts) <= 4 * straddling
