"""Layers as wide as published models', 64k tokens deep, against `reference`. Needs a GPU."""

import numpy as np
import pytest

from magnitude import api
from magnitude.testing.cases.case import BYTE_OPERANDS, Data
from tests.gpus.full_width import (
    DEPTH,
    LAYERS,
    VOCABULARY,
    deep_steps,
    errors,
    long_steps,
    outputs,
    reference,
)
from tests.gpus.graphs import attention_layer, delta_layer, expert_layer

pytestmark = pytest.mark.full


@pytest.mark.parametrize("name", LAYERS)
def test_attention(real_gpu, device, each_matmul, name):
    width, heads, cache = LAYERS[name]
    data = Data(VOCABULARY)
    graph = api.Graph({"out": attention_layer(data, data.normal(width), heads, cache)}, 2 * DEPTH)
    exact = outputs(reference(), graph, "f32", deep_steps)
    lost = errors(outputs(reference(), graph, "k8v4", deep_steps), exact).max()
    for int8 in each_matmul():
        limit = BYTE_OPERANDS if int8 else 1e-2
        assert errors(outputs(device, graph, "f16", deep_steps), exact).max() < limit
        assert errors(outputs(device, graph, "k8v4", deep_steps), exact).max() < 1.5 * lost + limit


def test_the_delta_rule(real_gpu, device, each_matmul):
    data = Data(VOCABULARY)
    graph = api.Graph({"out": delta_layer(data, data.normal(2048), 16, 32, 128)}, DEPTH)
    expected = outputs(reference(), graph, "f32", long_steps)
    for int8 in each_matmul():
        worst = errors(outputs(device, graph, "f16", long_steps), expected).max()
        assert worst < (BYTE_OPERANDS if int8 else 1e-2)


def test_experts(real_gpu, device, each_matmul):
    """A running sum makes every row of a prompt count. A router's near-tie disturbs it a little."""
    data = Data(VOCABULARY)
    mixed = expert_layer(data, data.normal(2048), 64, 8, 512)
    graph = api.Graph({"out": api.scan("linear", 0.9, mixed)}, DEPTH)
    expected = outputs(reference(), graph, "f32", long_steps)
    for int8 in each_matmul():
        typical = np.median(errors(outputs(device, graph, "f16", long_steps), expected))
        assert typical < (BYTE_OPERANDS if int8 else 2e-3)
