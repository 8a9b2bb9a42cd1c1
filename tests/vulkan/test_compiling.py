"""Kernels for GPUs that are not here."""

from ctypes import c_void_p

import pytest
from attrs import evolve

from magnitude_plugins.backends.vulkan import vk
from magnitude_plugins.backends.vulkan.chip import Chip
from magnitude_plugins.backends.vulkan.compiler import spirv
from magnitude_plugins.backends.vulkan.driver import Gpu
from magnitude_plugins.backends.vulkan.library import Library
from magnitude_plugins.backends.vulkan.program import VulkanPrograms, dispatches
from magnitude_plugins.backends.vulkan.sampling import sampling_waves
from tests.gpus.graphs import K8V4, every_op
from tests.support.resources import missing_tool
from tests.vulkan.conftest import validated_adapters

AMD = Chip(
    subgroup=64,
    cores=40,
    shared_bytes=64 << 10,
    most_threads=1024,
    half_arithmetic=True,
    matrices=(16, 16, 16),
    discrete=False,
)
INTEL = evolve(AMD, subgroup=16, shared_bytes=32 << 10, matrices=(8, 16, 16))


def sources_for(chip):
    programs = VulkanPrograms(graph := every_op(), chip, K8V4)
    used = programs.body(1), programs.body(32), programs.body(chip.max_rows), programs.tail(1)
    waves = *(program.waves for program in used), *sampling_waves(graph.outputs["logits"], chip)
    return {each.launch.source for each in dispatches(*waves)}


@pytest.mark.parametrize(
    "chip", [AMD, pytest.param(INTEL, marks=pytest.mark.full)], ids=["amd", "intel"]
)
def test_the_kernels_with_cooperative_matrices_become_spirv(chip):
    sources = [source for source in sources_for(chip) if source.name in ("gemm", "attention")]
    assert sources
    for source in sources:
        assert b"SPV_KHR_cooperative_matrix" in spirv(source.text)


@pytest.mark.full
@pytest.mark.parametrize("family", ["navi21", "vega10"])
def test_mesas_amd_driver_compiles_every_kernel(family, monkeypatch):
    """It can pretend to have a GPU, which runs nothing and has no semaphores."""
    found = [a for a in validated_adapters(RADV_FORCE_FAMILY=family) if "Null" in a.name]
    if not found:
        missing_tool("a RADV that knows RADV_FORCE_FAMILY")
    create = vk.create

    def without_semaphores(name, *arguments):
        return c_void_p() if name == "CreateSemaphore" else create(name, *arguments)

    monkeypatch.setattr(vk, "create", without_semaphores)
    chip = found[0].chip
    library = Library(Gpu(found[0], chip))
    assert chip.subgroup == 64
    assert all(library[source].value for source in sources_for(chip))
