"""The trials that the tuner runs, for each kind of step that can be tuned."""

from contextlib import closing

import numpy as np
import pytest

from magnitude.api import Graph
from magnitude.interfaces.registry import installed
from magnitude.testing.cases import all_cases
from magnitude.testing.cases.case import Data

CASES = all_cases((), ["k8v4"])
RARER = [
    "projection/odd_floats",
    "projection/fused_codes",
    *(f"attention/{name}/k8v4" for name in ("windows", "log_total", "latent", "sparse_compressed")),
]


@pytest.mark.parametrize(
    "name", ["experts/codes", *(pytest.param(name, marks=pytest.mark.full) for name in RARER)]
)
def test_the_farthest_candidates_compute_the_same(name):
    case, device = CASES[name], installed().backends["cpu"].open(2)
    graph = Graph(case.build(Data(case.length)), case.length)
    with closing(device.load(graph)) as weights:
        kernels = weights.tunables(device.kv_formats[0], 2**28)
        assert "decode" in {kernel.workload for kernel in kernels}
        for kernel in kernels:
            last = {name: values[-1] for name, values in kernel.parameters.items()}
            results = []
            with kernel.bench() as compile_trial:
                for trial in map(compile_trial, (kernel.default, last)):
                    assert trial.seconds() > 0
                    results.append(trial.result())
            size = np.abs(results[0]).max()
            assert 0 < size < np.inf, kernel.name
            assert np.abs(results[1] - results[0]).max() <= kernel.tolerance * size, kernel.name
