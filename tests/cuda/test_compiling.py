"""NVRTC needs no GPU, so every kernel is compiled here for each generation of chip."""

import re
from concurrent.futures import ThreadPoolExecutor

import pytest

from magnitude import api
from tests.gpus.graphs import K8V4, every_op

pytest.importorskip("cuda.bindings")

from magnitude_plugins.backends.cuda import bandwidth, byte_exact
from magnitude_plugins.backends.cuda.chip import Chip
from magnitude_plugins.backends.cuda.compiler import Compiler, headers
from magnitude_plugins.backends.cuda.division import divide
from magnitude_plugins.backends.cuda.expert_bus import Repacker
from magnitude_plugins.backends.cuda.outcomes import CHOOSING
from magnitude_plugins.backends.cuda.program import CudaPrograms
from magnitude_plugins.backends.cuda.sampling import SamplingKernels
from magnitude_plugins.backends.cuda.source import KernelWriter, literal, member
from magnitude_plugins.backends.cuda.weights import pack_kernel
from magnitude_plugins.backends.gpu import RowOp, chains_of, default_choice
from tests.support.edits import by_default
from tests.support.full_size import full_size_graph

CHIPS = {
    80: Chip(80, 108, 163 << 10),
    89: Chip(89, 128, 99 << 10),
    90: Chip(90, 132, 227 << 10),
    120: Chip(120, 170, 99 << 10),
}


def sources_for(chip, kv=K8V4, tuned=False):
    graph = every_op()
    programs = CudaPrograms(graph, chip, kv)
    used = programs.all if tuned else (programs.body(1), programs.body(2048), programs.tail(1))
    launches = [
        program.write(kernel, {name: v[-1 if tuned else 0] for name, v in kernel.space.items()})
        for program in used
        for kernel in program.kernels
    ]
    # GEMVs as small as these do not stream by default.
    for kernel in [each for each in used[0].kernels if "streaming" in each.space][:2]:
        launches.append(used[0].write(kernel, {**default_choice(kernel.space), "streaming": 1}))
    launches += [*SamplingKernels(graph.outputs["logits"]).all, CHOOSING]
    formats = {tensor.format for tensor in graph.tensors}
    packers = [pack_kernel(format)[0] for format in formats]
    offloaded = graph.with_offloading()
    own = CudaPrograms(offloaded, chip, kv).body(1).defaults
    launches += [
        launch for launch in own if re.search("exchange|fetched = true", launch.source.text)
    ]
    packers += [Repacker.of(experts).source for experts in offloaded.offloaded.values()]
    return {*(launch.source for launch in launches), *packers, bandwidth.SOURCE, byte_exact.SOURCE}


def test_these_kernels_use_every_template_that_others_do_not():
    """An entry point is a function that no header calls, so only generated source can."""
    text = b"".join(headers().values()).decode()
    defined = re.findall(r"^(?:template <.*> )?INLINE \w+ \*?(\w+)\(", text, re.MULTILINE)
    entry_points = {name for name in defined if len(re.findall(rf"\b{name}[<(]", text)) == 1}
    generated = "".join(source.text for source in sources_for(CHIPS[90]))
    assert len(entry_points) > 25
    assert {name for name in entry_points if not re.search(rf"\b{name}[<(]", generated)} == set()


@pytest.mark.parametrize("capability", by_default([89, 90], CHIPS))
@pytest.mark.parametrize(
    ("kv", "tuned"),
    [
        (K8V4, False),
        pytest.param(api.KVFormat("k8v8", 8, 8), True, marks=pytest.mark.full),
        pytest.param(api.KVFormat("f16", 16, 16), True, marks=pytest.mark.full),
    ],
    ids=["k8v4", "k8v8, tuned", "f16, tuned"],
)
def test_every_kernel_compiles(capability, kv, tuned):
    compiler = Compiler(CHIPS[capability])
    with ThreadPoolExecutor(2) as pool:
        for code, log in pool.map(compiler.compile, sources_for(CHIPS[capability], kv, tuned)):
            assert code.startswith(b"\x7fELF")
            assert not re.search("warning|serialized", log), log
            assert b"__cuda_syscall" not in code, "the driver emulates an instruction"
            assert b"_ZTA" not in code, "it reads a template's parameter from memory: see `known`"


@pytest.mark.parametrize(
    "config",
    ["gemma-4-12B-it"]
    + [
        pytest.param(name, marks=pytest.mark.full)
        for name in (
            "Qwen3.5-35B-A3B",
            "Qwen3.8-Flash-Next",
            "DeepSeek-V3.2",
            "DeepSeek-V4-Flash",
            "GLM-4.7-Flash",
            "gpt-oss-20b",
        )
    ],
)
@pytest.mark.parametrize("kv", [K8V4, api.KVFormat("f16", 16, 16)], ids=lambda kv: kv.name)
def test_published_shapes_fit_the_shared_memory_of_a_consumer_card(config, kv):
    programs = CudaPrograms(full_size_graph(config), CHIPS[89], kv)
    largest = max(launch.source.shared_bytes for p in programs.all for launch in p.defaults)
    assert largest <= CHIPS[89].shared_bytes


@pytest.mark.parametrize("vocabulary", [151936, 248320])
def test_a_drafters_noise_is_added_by_many_blocks(vocabulary):
    logits = api.row_input("logits", vocabulary)
    graph = api.Graph({"tokens": api.top_k(api.add_noise(logits), 1)}, 8)
    kernels = CudaPrograms(graph, CHIPS[90], K8V4).tail(8).kernels
    row_ops = ([op for op in kernel.ops if isinstance(op, RowOp)] for kernel in kernels)
    wide = [chain for own in row_ops for chain in chains_of(own) if chain[-1].width >= vocabulary]
    assert wide and all(divide(chain, 8, 128).parts > 8 for chain in wide)


def test_a_damaged_cached_kernel_is_not_loaded(tmp_path, monkeypatch):
    monkeypatch.setenv("MAGNITUDE_HOME", str(tmp_path))
    compiler = Compiler(CHIPS[80])
    code = compiler.build(bandwidth.SOURCE)
    assert compiler.cached(bandwidth.SOURCE) == code
    assert Compiler(CHIPS[89]).cached(bandwidth.SOURCE) is None
    (path,) = tmp_path.glob("cuda-kernels-*/*.cubin")
    path.write_bytes(path.read_bytes()[:-9])
    assert compiler.cached(bandwidth.SOURCE) is None


def test_text_from_outside_cannot_become_source():
    with pytest.raises(ValueError, match="format code"):
        literal("1); evil(")
    with pytest.raises(api.UnsupportedError, match="no Function named"):
        member("Function", "exp>(); evil<0")
    with pytest.raises(api.UnsupportedError, match="nan"):
        literal(float("nan"))
    assert "evil" not in KernelWriter("k").address("evil")
