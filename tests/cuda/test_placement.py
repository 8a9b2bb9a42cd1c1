"""Pipeline stages give the numbers of a whole model."""

from contextlib import ExitStack, closing

import numpy as np
import pytest

from magnitude import api
from magnitude.graph.partition import Layers
from magnitude.loader.placement.pipeline_executor import PipelineWeights, Stage
from magnitude.testing.cases.case import Data
from magnitude.testing.schedules import Feed, Feeder
from tests.gpus.comparing import decoding_steps
from tests.gpus.graphs import K8V4, attention_layer, expert_layer, matrix


def two_layers(data):
    x, layers = data.normal(256), []
    for _ in range(2):
        x += attention_layer(data, x, 4, api.KVCache(2, 64, 64))
        layers.append(x := x + expert_layer(data, api.rms_norm(x, 256, 1e-6), 10, 2, 256))
    head = matrix(data, "Q8_0", 32, 256)
    taps = api.Taps(embedding=head, layers=layers, hidden=x, head=head)
    return api.Graph({"logits": api.linear(x, head)}, data.length, taps)


def results(weights, data):
    with ExitStack() as stack:
        stack.callback(weights.close)
        executor = stack.enter_context(closing(weights.compile(K8V4, {})))
        decoding_steps(run := Feeder(executor, data.tokens))
        run.step(Feed(run.store.sequence(), 140, outputs=3))
        return run.outputs["logits"]


@pytest.mark.full
def test_two_segments(device):
    graph = two_layers(data := Data(150))
    expected = results(device.load(graph), data)
    parts = [Layers(graph).stage(range(layer, layer + 1)) for layer in range(2)]
    segments = [Stage("cuda", part, lambda part=part: device.load(part), 2**30) for part in parts]
    logits = results(PipelineWeights([*graph.state_groups], segments), data)
    # The norm after the cut is a kernel of its own, where the whole model fuses it into a matmul.
    assert np.nanmax(abs(logits - expected)) < 0.01 * np.nanmax(abs(expected))
