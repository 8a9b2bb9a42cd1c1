"""A GEMM over experts computes whole bundles of tokens, however few of them chose each expert."""

import re

import pytest
from attrs import evolve

from magnitude import api
from magnitude.testing.cases.case import Data
from magnitude.testing.schedules import Feed
from magnitude_plugins.backends.vulkan.program import VulkanPrograms, dispatches
from tests.gpus.comparing import assert_rows_agree, beside_reference
from tests.gpus.graphs import K8V4, matrix
from tests.vulkan.test_compiling import AMD

pytest.importorskip("torch")


def routed(data, experts, chosen):
    weight = matrix(data, "Q4_0", experts, 64, 64)
    return {"out": api.previous(api.stacked_linear(data.normal(64), weight, chosen))}


@pytest.mark.parametrize(
    ("chip", "rows"),
    [
        (AMD, 2048),
        (evolve(AMD, cores=12), 512),
        (evolve(AMD, discrete=True, matrices=None), 512),
    ],
    ids=["Strix Halo", "Radeon 780M", "RX 6700 XT"],
)
def test_a_full_step_that_is_spread_evenly_fills_its_bundles(chip, rows):
    data = Data(8)
    graph = api.Graph(routed(data, 256, data.integers(0, 256, 8)), 8)
    assert chip.max_rows == rows
    kernels = dispatches(VulkanPrograms(graph, chip, K8V4).body(rows).waves)
    (gemm,) = (each.launch.source for each in kernels if each.launch.source.name == "gemm")
    tokens = gemm.constants[int(re.search(r"(\d+)\) const int TOKENS", gemm.text)[1])]
    assert tokens == rows * 8 // 256


def test_small_bundles_give_the_references_results(device):
    """One expert gets several bundles, and others a few tokens or none."""
    data = Data(33)
    chosen = data.given([[0, 1 + token % 20] for token in range(33)])

    def prompt(run):
        run.step(Feed(run.store.sequence(), 33, outputs=32))

    assert_rows_agree(*beside_reference(device, data, routed(data, 256, chosen), prompt), 2e-3)
