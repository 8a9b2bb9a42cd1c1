"""Every value of every parameter must give the default's results."""

from contextlib import closing

import numpy as np
import pytest

from magnitude import api
from magnitude.testing.cases.case import Data
from tests.gpus.graphs import K8V4, attention_layer, delta_layer, expert_layer, matrix


def test_a_candidate_is_timed_and_checked_in_decoding_and_in_prefill(device):
    data = Data(64)
    rows = api.previous(api.linear(data.normal(256), matrix(data, "Q4_K", 64, 256)))
    with closing(device.load(api.Graph({"out": rows}, 64))) as weights:
        kernels = {kernel.workload: kernel for kernel in weights.tunables(K8V4, 1 << 20)}
        for kernel in kernels["decode"], kernels["prefill"]:
            last = {name: values[-1] for name, values in kernel.parameters.items()}
            with kernel.bench() as compile_trial:
                expected, trial = compile_trial(kernel.default).result(), compile_trial(last)
                assert expected.std() > 0 and trial.seconds() > 0
                error = np.abs(trial.result() - expected).max() / np.abs(expected).max()
                assert error <= kernel.tolerance


@pytest.mark.full
def test_every_candidate_agrees_with_its_default(real_gpu, device):
    data = Data(500)
    x = data.normal(1024)
    x += attention_layer(data, x, 8, api.KVCache(2, 128, 128))
    x += expert_layer(data, x, 8, 2, 512)
    x += delta_layer(data, x, 2, 4, 128)
    graph = api.Graph({"logits": api.linear(x, matrix(data, "Q6_K", 500, 1024))}, 8192)
    with closing(device.load(graph)) as weights:
        kernels = weights.tunables(K8V4, 1 << 30)
        assert {kernel.workload for kernel in kernels} == {"decode", "batch", "prefill"}
        for kernel in kernels:
            with kernel.bench() as compile_trial:
                expected = compile_trial(kernel.default).result()
                assert np.isfinite(expected).all() and expected.std() > 0, kernel.name
                for name, values in kernel.parameters.items():
                    for value in values[1:]:
                        trial = compile_trial({**kernel.default, name: value})
                        assert trial.seconds() > 0
                        error = np.abs(trial.result() - expected).max() / np.abs(expected).max()
                        assert error <= kernel.tolerance, (kernel.name, name, value)
