"""Layers as wide as published models', 64k tokens deep, against `reference`. Needs a GPU."""

from contextlib import closing

import numpy as np
import pytest

from magnitude import api
from magnitude.interfaces.registry import installed
from magnitude.kvcache.state import PageStore
from magnitude.testing.cases.case import Data
from tests.gpus.graphs import attention_layer, delta_layer, expert_layer

pytestmark = pytest.mark.full
DEPTH, PIECE, VOCABULARY = 65536, 256, 8192
LAYERS = {
    "Qwen3.5-35B-A3B": (2048, 16, api.KVCache(2, 256, 256)),
    "Qwen3-8B": (4096, 32, api.KVCache(8, 128, 128)),
    "gemma-4-12B": (3840, 16, api.KVCache(1, 512, 512)),
    "DeepSeek-V2-Lite": (2048, 16, api.KVCache(1, 576, 512, latent=True)),
}


def outputs(device, graph, kv, feed):
    format = next(format for format in device.kv_formats if format.name == kv)
    with closing(device.load(graph)) as resident, closing(resident.compile(format, {})) as executor:
        return np.concatenate(list(feed(executor, np.random.default_rng(1))))


def errors(got, expected):
    return np.linalg.norm(got - expected, axis=1) / np.linalg.norm(expected, axis=1)


def reference():
    return installed().backends["reference"].open(None)


def deep_steps(executor, random):
    """Attending while filling would take the reference an hour, so the cache is put together from
    short sequences. Then comes a step of each size."""
    pages = range(DEPTH // 64 + 8)
    for page in pages:
        executor.pools[0].commit(page)

    def step(start, count, wanted, first_page=0):
        tokens = random.integers(VOCABULARY, size=count).tolist()
        span = api.Span(
            tokens, start, wanted, [api.PageTable(pages[first_page:][: stop(start + count)])]
        )
        return executor.run([span])["out"].copy()

    def stop(tokens):
        return -(-tokens // 64)

    for start in range(0, DEPTH, PIECE):
        step(0, PIECE, 0, start // 64)
    start = DEPTH
    for count in (1, 8, 13, 50, 200, 1):
        yield step(start, count, min(count, 32))
        start += count


@pytest.mark.parametrize("name", LAYERS)
def test_attention(real_gpu, device, name):
    width, heads, cache = LAYERS[name]
    data = Data(VOCABULARY)
    graph = api.Graph({"out": attention_layer(data, data.normal(width), heads, cache)}, 2 * DEPTH)
    exact = outputs(reference(), graph, "f32", deep_steps)
    assert errors(outputs(device, graph, "f16", deep_steps), exact).max() < 1e-2
    lost = errors(outputs(reference(), graph, "k8v4", deep_steps), exact).max()
    assert errors(outputs(device, graph, "k8v4", deep_steps), exact).max() < 1.5 * lost + 1e-2


def long_steps(executor, random):
    state = PageStore(executor.pools, 2**40).sequence()
    for count in (2048, 1, 8, 50, 777, 1):
        tokens = random.integers(VOCABULARY, size=count).tolist()
        while tokens:
            step, tokens = tokens[: executor.max_rows], tokens[executor.max_rows :]
            rows = executor.run([state.extend(step, 0 if tokens else min(count, 32))])["out"]
        yield rows.copy()


def test_the_delta_rule(real_gpu, device):
    data = Data(VOCABULARY)
    graph = api.Graph({"out": delta_layer(data, data.normal(2048), 16, 32, 128)}, DEPTH)
    expected = outputs(reference(), graph, "f32", long_steps)
    assert errors(outputs(device, graph, "f16", long_steps), expected).max() < 1e-2


def test_experts(real_gpu, device):
    """A running sum makes every row of a prompt count. A router's near-tie disturbs it a little."""
    data = Data(VOCABULARY)
    mixed = expert_layer(data, data.normal(2048), 64, 8, 512)
    graph = api.Graph({"out": api.scan("linear", 0.9, mixed)}, DEPTH)
    expected = outputs(reference(), graph, "f32", long_steps)
    assert np.median(errors(outputs(device, graph, "f16", long_steps), expected)) < 2e-3
