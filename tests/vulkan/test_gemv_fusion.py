"""Fusing a prologue and an epilogue into a GEMV must change nothing but the wave count."""

import pytest

from magnitude.testing.cases.case import Data
from magnitude.testing.schedules import Feed
from magnitude_plugins.backends.vulkan.program import VulkanPrograms
from tests.gpus.comparing import LENGTH, assert_rows_agree, beside_reference
from tests.gpus.fusible import convolved, gated_norm, long_rows, many_experts, mixture, stacked
from tests.gpus.graphs import K8V4
from tests.support.full_size import full_size_graph
from tests.vulkan.test_compiling import AMD

pytest.importorskip("torch")


def short_steps(run):
    first, second = run.store.sequence(), run.store.sequence()
    run.step(Feed(first, 1))
    run.step(Feed(first, 3, speculative=2, wrong=1), Feed(second, 1))
    first.keep(2)
    for _ in range(3):
        run.step(Feed(first, 1))
        run.step(Feed(second, 1))
    run.step(Feed(second, 2), Feed(first, 1))


@pytest.mark.parametrize(
    "choose", [None, pytest.param(lambda v: v[-1], id="tuned", marks=pytest.mark.full)]
)
@pytest.mark.parametrize(
    "build",
    [
        many_experts,
        *(
            pytest.param(build, marks=pytest.mark.full)
            for build in (convolved, gated_norm, mixture, stacked, long_rows)
        ),
    ],
)
def test_results_are_the_references(device, build, choose):
    """Rounding an input to 8 bits costs about 0.6%, and these have up to four such in a row."""
    data = Data(LENGTH)
    got, expected = beside_reference(device, data, build(data), short_steps, choose)
    assert_rows_agree(got, expected, 0.025)


@pytest.mark.parametrize(
    ("config", "layers", "each"), [("Qwen3-8B", 36, 7), ("Qwen3.5-35B-A3B", 40, 6.5)]
)
def test_waves_in_a_decoding_layer(config, layers, each):
    programs = VulkanPrograms(full_size_graph(config), AMD, K8V4)
    waves = len([*programs.body(1).waves, *programs.tail(1).waves])
    assert waves / layers == pytest.approx(each, abs=0.2)
