"""Kernels for GPUs that are not here."""

import pytest
from attrs import evolve

from magnitude_plugins.backends.vulkan.chip import Chip
from magnitude_plugins.backends.vulkan.compiler import spirv
from magnitude_plugins.backends.vulkan.program import VulkanPrograms, dispatches
from magnitude_plugins.backends.vulkan.sampling import sampling_waves
from tests.gpus.graphs import K8V4, every_op
from tests.vulkan import radv

AMD = Chip(
    subgroup=64,
    cores=40,
    shared_bytes=64 << 10,
    most_threads=1024,
    half_arithmetic=True,
    matrices=(16, 16, 16),
    discrete=False,
    vendor="amd",
)
INTEL = evolve(AMD, subgroup=16, shared_bytes=32 << 10, matrices=(8, 16, 16), vendor="intel")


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
@pytest.mark.parametrize("family", ["navi31", "vega10"])
def test_mesas_amd_driver_compiles_every_kernel(family):
    with radv.radeon(family) as ask:
        sources = sources_for(ask(radv.chip))
        assert all(ask(radv.statistics, source)["Code size"] for source in sources)
