"""Published Gemma configs build their graphs without weights, and hold the expected state."""

from functools import cache

import pytest

from benchmarks.shapes import MODELS
from magnitude.api import Paged, Window, ops
from tests.support.edits import token_bytes
from tests.support.parity import full_size_graph, state_bytes

# KiB a token, and MiB a sequence.
STATE = {
    "gemma-4-E2B-it": (6, 6),
    "gemma-4-E4B-it": (16, 20),
    "gemma-4-12B-it": (16, 320),
    "gemma-4-26B-A4B-it": (20, 200),
    "gemma-4-31B-it": (80, 800),
    "gemma-3-4b-it": (5 * 4, 29 * 4),  # 5 global and 29 local layers of 4 KiB a token
}


@cache
def published(name):
    return full_size_graph(name)


def of_kind(graph, kind):
    return [value.op for value in graph.values if isinstance(value.op, kind)]


def rotaries(graph):
    """The local one, then the global one."""
    return list(dict.fromkeys(op.rotary for op in of_kind(graph, ops.Rope)))


def test_every_config_is_covered():
    assert {name for name in MODELS if name.startswith("gemma")} == set(STATE)


@pytest.mark.parametrize("name", STATE)
def test_state_sizes(name):
    token, sequence = state_bytes(published(name))
    assert (token / 2**10, sequence / 2**20) == STATE[name]


@pytest.mark.parametrize("name", STATE)
def test_the_8_and_4_bit_cache_is_small(name, native):
    assert token_bytes(published(name), native, "k8v4") <= 0.42 * STATE[name][0] * 2**10


def test_gemma_3_with_the_few_settings_that_its_4b_states():
    def as_published(config):
        keys = ("hidden_size", "intermediate_size", "model_type", "num_hidden_layers")
        keys += ("rope_scaling", "sliding_window")
        return config | {"text_config": {key: config["text_config"][key] for key in keys}}

    graph = full_size_graph("gemma-3-4b-it", config=as_published)
    layers, (local, wide) = of_kind(graph, ops.Attention), rotaries(graph)
    assert [op.cache.retention for op in layers] == (([Window(1024)] * 5 + [Paged()]) * 6)[:34]
    assert {(op.cache.heads, op.cache.key_dim, op.scale) for op in layers} == {(4, 256, 1 / 16)}
    assert local.frequencies == pytest.approx([1e4 ** (-i / 128) for i in range(128)])
    assert wide.frequencies == pytest.approx([1e6 ** (-i / 128) / 8 for i in range(128)])
    assert graph.context == 131072


def test_gemma_4_turns_a_quarter_of_each_global_head_and_does_not_scale_scores():
    graph = published("gemma-4-12B-it")
    local, wide = rotaries(graph)
    assert local.frequencies == pytest.approx([1e4 ** (-i / 128) for i in range(128)])
    assert wide.frequencies == pytest.approx([1e6 ** (-i / 256) for i in range(64)] + [0] * 192)
    assert {op.scale for op in of_kind(graph, ops.Attention)} == {1}


def sources(graph):
    """The layer whose cache each layer reads."""
    caches = [op.cache for op in of_kind(graph, ops.Attention)]
    return [caches.index(cache) for cache in caches]


def test_the_last_18_layers_of_the_e4b_share_two_caches():
    assert sources(published("gemma-4-E4B-it")) == [*range(24), *([22] * 5 + [23]) * 3]


def test_the_e2b_widens_the_layers_that_share_caches():
    graph = published("gemma-4-E2B-it")
    assert sources(graph) == [*range(15), *([13] * 4 + [14]) * 4]
    widths = [t.columns for t in graph.tensors if "down_proj" in t.name]
    assert widths == [6144] * 15 + [12288] * 20


def test_the_per_layer_table_is_only_looked_up():
    graph = published("gemma-4-E4B-it")
    [table] = [tensor for tensor in graph.tensors if tensor.shape == (262144, 42 * 256)]
    assert table.format.name == "BF16"
    assert [type(v.op) for v in graph.values if table in v.op.tensors] == [ops.Embed]
