"""Decoding products do the steps around them, which must change nothing but the kernel count."""

import numpy as np
import pytest

from magnitude import api
from magnitude.testing.cases.case import Data
from tests.cuda.comparing import LENGTH, beside_reference
from tests.cuda.graphs import K8V4, matrix

pytest.importorskip("torch")
pytest.importorskip("cuda.bindings")

from magnitude_plugins.backends.cuda.chip import Chip
from magnitude_plugins.backends.cuda.program import Programs
from tests.support.full_size import full_size_graph


def project(data, x, rows):
    return api.linear(x, matrix(data, "Q8_0", rows, x.width))


def mixture(data):
    """One norm for three products, a router, experts beside a shared one, and a second norm."""
    x = data.normal(256) + project(data, data.normal(64), 256)
    h = api.rms_norm(x, data.constant(256), 1e-6)
    scores = project(data, h, 7)
    chosen = api.top_k(scores, 3)
    matrices = [matrix(data, "Q4_K", 7, 256, 256) for _ in range(3)]
    mixed = api.expert_mlp(h, chosen, api.softmax(api.gather(scores, chosen)), matrices, "silu")
    x += mixed + api.apply("sigmoid", project(data, h, 1)) * project(data, h, 256)
    return {"out": project(data, api.rms_norm(x, data.constant(256), 0.5), 40)}


def convolved(data):
    x = api.rms_norm(project(data, data.normal(64), 512), data.constant(512), 1e-6)
    long, short = (api.convolution(project(data, x, 40), data.constant(40, n)) for n in (4, 2))
    return {"long": api.apply("silu", long), "short": 1 - short / data.constant(40)}


def stacked(data):
    parts = api.stacked_linear(data.normal(64), matrix(data, "Q8_0", 3, 20, 64))
    return {"out": (api.apply("tanh", parts) - data.constant(3, 1)) * data.constant(20)}


def long_rows(data):
    """Each warp takes several tiles, and the last ones one fewer."""
    gate, up = (matrix(data, "Q4_K", 20, 19 * 256) for _ in range(2))
    x = data.normal(19 * 256)
    return {"out": api.apply("silu", api.linear(x, gate)) * api.linear(x, up)}


def scaled(size):
    def build(data):
        x = project(data, data.normal(64, size=size), 256)
        return {"out": project(data, api.rms_norm(x, 256, 1e-6), 40)}

    return pytest.param(build, id=f"norm of {size}", marks=pytest.mark.full)


@pytest.mark.parametrize(
    "choose", [None, pytest.param(lambda v: v[-1], id="tuned", marks=pytest.mark.full)]
)
@pytest.mark.parametrize(
    "build",
    [
        convolved,
        *(pytest.param(build, marks=pytest.mark.full) for build in (mixture, stacked, long_rows)),
        *map(scaled, (1e-3, 1e5)),
    ],
)
def test_results_are_the_references(device, build, choose):
    data = Data(LENGTH)
    got, expected = beside_reference(device, data, build(data), choose=choose)
    for name, rows in expected.items():
        errors = np.linalg.norm(got[name] - rows, axis=1) / np.linalg.norm(rows, axis=1)
        assert errors.max() < 4e-3, name


@pytest.mark.parametrize(
    ("config", "layers", "each"), [("Qwen3-8B.json", 36, 7), ("Qwen3.5-35B-A3B.json", 40, 8)]
)
def test_kernels_in_a_decoding_layer(config, layers, each):
    programs = Programs(full_size_graph(config), Chip(90, 132, 227 << 10), K8V4)
    assert round(len([*programs.body(1).kernels, *programs.tail(1).kernels]) / layers) == each
