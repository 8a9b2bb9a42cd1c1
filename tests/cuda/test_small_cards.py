"""Chips with a consumer card's 99 KiB of shared memory, and a larger GPU that imitates one."""

import re
from itertools import product

import pytest
from attrs import evolve

from magnitude import api
from magnitude.testing.cases.case import Data
from magnitude.testing.schedules import Feed
from magnitude_plugins.backends.cuda.chip import IMITATION, Chip, imitated
from magnitude_plugins.backends.cuda.program import CudaPrograms
from tests.gpus.comparing import assert_rows_agree, beside_reference
from tests.gpus.graphs import K8V4, matrix

pytest.importorskip("torch")

F16 = api.KVFormat("f16", 16, 16)
AMPERE, ADA, BLACKWELL = (Chip(capability, 128, 99 << 10) for capability in (86, 89, 120))
HOPPER = Chip(90, 132, 227 << 10)
CACHES = {
    "128": api.KVCache(1, 128, 128),
    "256": api.KVCache(1, 256, 256),
    "512": api.KVCache(1, 512, 512),
    "latent": api.KVCache(1, 576, 512, latent=True),
}


def attending(data, cache):
    values = None if cache.latent else data.normal(cache.value_dim)
    written = api.cache_write(data.normal(cache.key_dim), values, cache)
    return {"out": api.attention(data.normal(2 * cache.key_dim), written)}


def prompt_then_token(run):
    state = run.store.sequence()
    run.step(Feed(state, 130, outputs=2))
    run.step(Feed(state, 1))


@pytest.mark.full
@pytest.mark.parametrize("heads", ["512", "latent"])
def test_attention_in_99_kib(gpu, device, heads):
    gpu.chip = evolve(gpu.chip, shared_bytes=99 << 10)
    data = Data(131)
    outputs = attending(data, CACHES[heads])
    assert_rows_agree(*beside_reference(device, data, outputs, prompt_then_token), 2e-3)


@pytest.mark.parametrize(
    ("heads", "pick"),
    [("256", 0)]
    + [
        pytest.param(*each, marks=pytest.mark.full)
        for each in [("256", 1), ("256", -1), ("128", 0), ("128", -1), ("latent", -1)]
    ],
)
def test_every_division_of_decoding_attention_is_right(gpu, device, heads, pick):
    def decoding(run):
        state = run.store.sequence()
        for _ in range(10):
            run.step(Feed(state, 7))

    gpu.chip = evolve(gpu.chip, shared_bytes=99 << 10)
    data = Data(70)
    outputs = attending(data, CACHES[heads])
    got, expected = beside_reference(
        device, data, outputs, decoding, lambda values: values[min(pick, len(values) - 1)]
    )
    assert_rows_agree(got, expected, 2e-3)


@pytest.mark.parametrize("kv", [K8V4, F16], ids=lambda kv: kv.name)
@pytest.mark.parametrize("heads", CACHES)
def test_decoding_attention_has_warps_enough_and_every_choice_fits(heads, kv):
    program = CudaPrograms(api.Graph(attending(Data(8), CACHES[heads]), 8), ADA, kv).body(1)
    (kernel,) = (each for each in program.kernels if "stages" in each.space)
    default = program.write(kernel).source
    resident = min((100 << 10) // (default.shared_bytes + 1024), 2) * default.threads // 32
    assert resident >= (8 if kv is K8V4 else 4)
    choices = [dict(zip(kernel.space, c, strict=True)) for c in product(*kernel.space.values())]
    sources = [program.write(kernel, choice).source for choice in choices]
    assert max(source.shared_bytes for source in sources) <= ADA.shared_bytes
    assert max(source.threads for source in sources) <= 256
    assert default.threads == 256 or len({source.threads for source in sources}) > 1


def set_aside(percent, sizes):
    """The KiB that the driver makes of a percentage, by the CUDA programming guide."""
    return next(size for size in sizes if 100 * size >= percent * sizes[-1])


def test_shared_memory_is_set_aside_only_for_kernels_that_overlap():
    for chip in AMPERE, ADA, Chip(80, 108, 163 << 10):
        assert chip.carveout(4096, pdl=True) == -1
    assert HOPPER.carveout(4096, pdl=False) == BLACKWELL.carveout(4096, pdl=False) == -1
    assert HOPPER.carveout(4096, pdl=True) == HOPPER.carveout(78 << 10, pdl=True) == 72
    assert set_aside(BLACKWELL.carveout(4096, pdl=True), (0, 8, 16, 32, 64, 100)) == 64
    assert BLACKWELL.carveout(43 << 10, pdl=True) == -1, "two such blocks need more than 64 KiB"


def test_a_gpu_imitates_a_lesser_chip_only(monkeypatch):
    monkeypatch.delenv(IMITATION, raising=False)
    assert imitated(HOPPER) == HOPPER
    monkeypatch.setenv(IMITATION, "sm_89")
    chip = imitated(HOPPER)
    assert (chip.shared_bytes, chip.has_pdl, chip.has_wgmma) == (99 << 10, False, False)
    sizes = 0, 8, 16, 32, 64, 100, 132, 164, 196, 228
    assert {set_aside(chip.carveout(4096, pdl), sizes) for pdl in (False, True)} == {100}
    monkeypatch.setenv(IMITATION, "sm_120")
    assert set_aside(imitated(HOPPER).carveout(4096, pdl=True), sizes) == 64
    for wanted in "sm_120", "sm_80", "4090":
        monkeypatch.setenv(IMITATION, wanted)
        with pytest.raises(api.OptionError, match=f"one of sm_86, sm_89 on this GPU.*{wanted}"):
            imitated(ADA)


def test_an_imitation_is_built_for_the_real_gpu_without_its_own_instructions(monkeypatch):
    nvrtc = pytest.importorskip("cuda.bindings.nvrtc")
    from magnitude_plugins.backends.cuda.compiler import Compiler

    def instructions(chip):
        """The words in the PTX that NVRTC makes on its way to machine code."""
        found, destroy = set(), nvrtc.nvrtcDestroyProgram

        def read_first(program):
            nvrtc.nvrtcGetPTX(program, ptx := bytes(nvrtc.nvrtcGetPTXSize(program)[1]))
            found.update(re.findall(r"\w+", ptx.decode()))
            destroy(program)

        data = Data(8)
        matmul = api.linear(data.normal(512), matrix(data, "Q4_0", 64, 512))
        programs = CudaPrograms(api.Graph({"out": api.previous(matmul)}, 8), chip, K8V4)
        (gemm,) = (each for each in programs.body(2048).defaults if each.source.name == "gemm")
        with monkeypatch.context() as patch:
            patch.setattr(nvrtc, "nvrtcDestroyProgram", read_first)
            Compiler(chip).compile(gemm.source)
        return found & {"sm_90", "sm_90a", "wgmma", "griddepcontrol", "mma"}

    monkeypatch.setenv(IMITATION, "sm_89")
    assert instructions(HOPPER) >= {"sm_90a", "wgmma", "griddepcontrol"}
    assert instructions(imitated(HOPPER)) == {"sm_90", "mma"}
