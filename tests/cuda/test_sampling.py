"""The GPU's sampler against the engine's, which is its specification."""

from contextlib import closing

import numpy as np
import pytest

from magnitude import api
from magnitude.engine.request import SamplingParams
from magnitude.engine.sampler import Sampler, uniform
from tests.gpus.graphs import K8V4

SETTINGS = [
    {"temperature": 0},
    {"temperature": 0, "logit_bias": {7: 50.0}},
    {"temperature": 1},
    {"temperature": 0.6, "top_k": 20, "top_p": 0.95},
    {"temperature": 1.7, "top_k": 900},
    {"temperature": 1, "top_k": 1},
    {"temperature": 1.2, "top_p": 0.9},
    {"temperature": 1, "top_p": 1e-6},
    {"temperature": 2, "min_p": 0.05, "logit_bias": {3: -100.0, 260: 4.0}},
    {"temperature": 0.8, "top_k": 10**6, "top_p": 0.5, "min_p": 0.2},
]


def executor_for(device, logits):
    """Token i has row i as its logits."""
    graph = api.Graph({"logits": api.embed(api.Tensor.constant("logits", logits))}, 64)
    return closing(device.load(graph).compile(K8V4, {}))


def choose(executor, rows, draws):
    return executor.start([api.Span([row], 0, 1, []) for row in rows], draws)


@pytest.mark.parametrize("width", [2500, pytest.param(248320, marks=pytest.mark.full)])
def test_it_chooses_what_the_engine_would(device, width):
    random = np.random.default_rng(0)
    flat, peaked = random.normal(size=width), 5 * random.normal(size=width)
    logits = np.array([flat, peaked, np.round(2 * flat)], np.float32)  # the last is full of ties
    samplers = [
        Sampler(SamplingParams(seed=seed, **each), [], suppressed=[11, int(peaked.argmax())])
        for seed, each in enumerate(SETTINGS)
    ]
    cases = [(row, seed) for row in range(3) for seed in range(len(samplers))]
    with executor_for(device, logits) as executor:
        for position in range(2 if width > 10**4 else 4):
            draws = [samplers[seed].draw(position) for _, seed in cases]
            chosen = choose(executor, [row for row, _ in cases], draws)()
            for (row, seed), token in zip(cases, chosen, strict=True):
                ids, weights = samplers[seed].distribution(logits[row].copy())
                index = token if ids is None else ids.tolist().index(token)
                ends = np.cumsum(weights, dtype=np.float64) / weights.sum(dtype=np.float64)
                start = ends[index - 1] if index else 0
                assert start - 1e-5 <= uniform(seed, position) <= ends[index] + 1e-5, (row, seed)
                assert weights[index] > 0


def test_a_logit_that_is_no_number_chooses_nothing(device):
    logits = np.zeros((4, 700), np.float32)
    logits[0, 600], logits[1, 5], logits[2], logits[3, :699] = np.nan, np.inf, -np.inf, -np.inf
    draws = [Sampler(SamplingParams(seed=1), []).draw(0)] * 4
    with executor_for(device, logits) as executor:
        assert choose(executor, range(4), draws)() == [-1, -1, -1, 699]


def test_a_step_can_read_the_choices_of_one_that_is_still_running(device):
    draw = Sampler(SamplingParams(temperature=0), []).draw(0)
    with executor_for(device, np.roll(np.eye(50), 1, axis=1)) as executor:  # i is followed by i + 1
        first = choose(executor, [10, 20], [draw] * 2)
        second = choose(executor, [-2, 30, -1], [draw] * 3)
        with pytest.raises(ValueError, match="two steps"):
            choose(executor, [0], [draw])
        assert (first(), second()) == ([11, 21], [22, 31, 12])
        with pytest.raises(ValueError, match="token ids"):
            choose(executor, [-4], [draw])
