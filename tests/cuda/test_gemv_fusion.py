"""Fusing a prologue and an epilogue into a GEMV must change nothing but the kernel count."""

import pytest

from magnitude import api
from magnitude.testing.cases.case import Data
from tests.gpus.comparing import LENGTH, assert_rows_agree, beside_reference
from tests.gpus.fusible import (
    convolved,
    gated_norm,
    long_rows,
    many_experts,
    mixture,
    project,
    recut,
    short_of_a_tile,
    stacked,
)
from tests.gpus.graphs import K8V4

pytest.importorskip("torch")
pytest.importorskip("cuda.bindings")

from magnitude_plugins.backends.cuda.chip import Chip
from magnitude_plugins.backends.cuda.program import CudaPrograms
from tests.support.full_size import full_size_graph


def scaled(size):
    def build(data):
        x = project(data, data.normal(64, size=size), 256)
        return {"out": project(data, api.rms_norm(x, 256, 1e-6), 40)}

    return pytest.param(build, id=f"norm of {size}", marks=pytest.mark.full)


@pytest.mark.full
@pytest.mark.parametrize("choose", [None, pytest.param(lambda v: v[-1], id="tuned")])
@pytest.mark.parametrize(
    "build",
    [
        convolved,
        recut,
        *(
            pytest.param(build, marks=pytest.mark.full)
            for build in (mixture, short_of_a_tile, stacked, long_rows, gated_norm, many_experts)
        ),
        *map(scaled, (1e-3, 1e5)),
    ],
)
def test_results_are_the_references(device, build, choose):
    data = Data(LENGTH)
    got, expected = beside_reference(device, data, build(data), choose=choose)
    assert_rows_agree(got, expected, 4e-3)


@pytest.mark.parametrize(
    ("config", "layers", "each"),
    [
        ("Qwen3-8B", 36, 7),
        ("Qwen3.5-35B-A3B", 40, 8),
        ("DeepSeek-V2-Lite", 27, 11),
        pytest.param("Nemotron-3.5-Lightning-30B-A3B", 52, 4, marks=pytest.mark.full),
    ],
)
def test_kernels_in_a_decoding_layer(config, layers, each):
    programs = CudaPrograms(full_size_graph(config), Chip(90, 132, 227 << 10), K8V4)
    assert round(len([*programs.body(1).kernels, *programs.tail(1).kernels]) / layers) == each
