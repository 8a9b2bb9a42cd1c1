"""Experts get very unequal shares of a prompt, and each share takes a loop of its own width."""

import numpy as np
import pytest

from magnitude import api
from magnitude.testing.cases.case import Data
from magnitude.testing.schedules import Feed
from tests.gpus.comparing import beside_reference
from tests.gpus.graphs import matrix

pytest.importorskip("torch")
pytest.importorskip("cuda.bindings")

SHARES = 1, 32, 33, 0, 96, 97, 129


@pytest.mark.full
@pytest.mark.parametrize("place", range(3))
def test_every_width_gives_the_references_results(device, each_matmul, place):
    data, experts = Data(sum(SHARES)), len(SHARES)
    routes = np.random.default_rng(0).permutation(np.repeat(range(experts), SHARES))
    chosen = data.given(routes[:, None])
    up = matrix(data, "Q4_K", experts, 32, 256)
    matrices = up, up, matrix(data, "Q8_0", experts, 144, 32)
    mixed = api.expert_mlp(data.normal(256), chosen, chosen * 0 + 1, matrices, "silu")
    outputs = {"out": api.scan("linear", 1.0, mixed)}  # one wrong row would move the sum by 5%

    def one_prompt(run):
        run.step(Feed(run.store.sequence(), data.length, outputs=1))

    def choose(values):
        return values[place % len(values)]

    for _ in each_matmul():
        results = beside_reference(device, data, outputs, one_prompt, choose)
        got, expected = (each["out"] for each in results)
        assert np.linalg.norm(got - expected) < 4e-3 * np.linalg.norm(expected)
