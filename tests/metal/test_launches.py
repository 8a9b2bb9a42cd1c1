"""What a step of a published model would launch on a Mac, from graphs that are never evaluated."""

import io
import re
import sys
from collections import Counter
from functools import cache

import mlx.core as mx
import pytest

from benchmarks import metal_counts, mlx_trace
from benchmarks.metal_counts import K8V4, our_launches, published_graph
from magnitude import api
from magnitude_plugins.backends.metal import batch
from magnitude_plugins.backends.metal.memory import PIECE_BYTES
from magnitude_plugins.backends.metal.step import attention_signature
from tests.support.graphs import random_matrix
from tests.support.resources import require_program

DENSE, EXPERTS, GEMMA = "Qwen3.8-27B", "Qwen3.6-35B-A3B", "gemma-4-31B-it"


@cache
def graph_of(name):
    """Enough layers to have each kind, and attention before the last, which a prompt skips."""
    return published_graph(name, layers=7 if name == GEMMA else 5)


def counted(name, rows, depth=0, choices=None):
    return Counter(each.name for each in our_launches(graph_of(name), rows, depth, choices))


def carried(x):
    """A prompt's step computes only what reaches some state."""
    return api.Graph({"y": api.scan("linear", 0, x)}, 2**14)


def moved(launches):
    return sum(each.read + each.written for each in launches)


def test_a_prompt_multiplies_all_experts_in_tiles():
    stacks = {v.op.weight.format.name for v in graph_of(EXPERTS).values if is_stack(v.op)}
    assert stacks == {"Q4_K", "Q6_K"}
    kernels = counted(EXPERTS, 512)
    assert kernels["GatherQMM"] and kernels["GatherMM"] and not kernels["matvec"]


def is_stack(op):
    return isinstance(op, api.ops.Linear) and op.stacked


@pytest.mark.parametrize(("name", "rows"), [(DENSE, 9), (DENSE, 16), (EXPERTS, 9), (EXPERTS, 16)])
def test_drafts_and_batches_multiply_out_no_scales(name, rows):
    kernels = counted(name, rows)
    assert kernels["matvec"] and not kernels["QuantizedMatmul"] + kernels["GatherQMM"]
    assert kernels["expand"] == 1  # the embedding


def test_nor_do_experts_until_mlx_would_tile_them():
    """Each token picks 8 of 256, and MLX wants 4 picks for each."""
    assert not counted(EXPERTS, 127)["GatherQMM"] and counted(EXPERTS, 128)["GatherQMM"]


@pytest.mark.parametrize("format", ["Q4_K", "Q4_0", "Q8_0"])
def test_scales_and_biases_take_one_pass_each(format):
    weight = random_matrix(format, 64, 768)
    x = api.linear(api.embed(random_matrix("F32", 8, 768)), weight)
    launches = our_launches(carried(x), 20, 0)
    assert sum(each.written == 4 * 64 * 768 // 32 for each in launches) == 2


@pytest.mark.parametrize("depth", [32_768, 120_000])
@pytest.mark.parametrize("name", [DENSE, EXPERTS])
def test_deep_prompts_keep_mlxs_fused_attention(name, depth):
    kernels = counted(name, 2048, depth)
    assert kernels["attention"] and not kernels["Softmax"]


def test_the_tuner_may_prefer_matmuls_to_it():
    node = next(n for n in api.fusion.fuse(graph_of(DENSE)) if isinstance(n, api.fusion.Attend))
    kernels = counted(DENSE, 512, 0, {attention_signature(node, K8V4, False): {"fused": 0}})
    assert kernels["Softmax"] and not kernels["attention"]


def test_heads_without_a_fused_kernel_pass_over_their_scores_five_times():
    """One kernel writes them, softmax reads and writes them, and two more read them. Reading the
    keys and values, and joining the blocks, take under two more."""
    near, far = (moved(our_launches(graph_of(GEMMA), 2048, depth)) for depth in (8192, 65_536))
    scores = 4 * 2048 * 32 * (65_536 - 8192)  # of the one global layer
    assert 5 < (far - near) / scores < 7


def test_a_window_without_one_scores_little_that_it_cannot_see():
    x = api.embed(random_matrix("F32", 8, 512))
    written = api.cache_write(x, None, api.KVCache(1, 512, 512, api.Window(128), latent=True))
    launches = our_launches(carried(api.attention(x, written)), 2048, 8192)
    assert 0 < sum(each.written for each in launches if each.name == "Softmax") <= 4 * 2048 * 384


@pytest.mark.parametrize(("gibibytes", "rows"), [(8, 512), (16, 1024), (32, 1024), (36, 2048)])
def test_steps_are_as_long_as_the_macs_memory_allows(gibibytes, rows, device, monkeypatch):
    monkeypatch.setattr(batch, "total_memory", lambda: gibibytes << 30)
    footprint = device.footprint(graph_of(EXPERTS), K8V4)
    assert footprint.max_rows == rows
    assert footprint.workspace < (gibibytes << 30) / 6
    largest = max(each.written for each in our_launches(graph_of(EXPERTS), rows, 200_000))
    assert largest < footprint.workspace / 4


def test_decoding_gathers_nothing():
    assert not counted(EXPERTS, 1, 4000)["Gather"]


@pytest.mark.full
@pytest.mark.parametrize("name", ["DeepSeek-V3", "DeepSeek-V3.2", "DeepSeek-V4-Flash"])
def test_deepseek_stays_within_its_workspace_at_any_depth(name, device):
    from tests.support.full_size import full_size_graph

    def four_layers(config):
        lists = {key: own[:4] for key, own in config.items() if isinstance(own, list)}
        return config | lists | {"num_hidden_layers": 4}

    graph = full_size_graph(name, config=four_layers)
    footprint = device.footprint(graph, K8V4)
    for rows in (1, footprint.max_rows):
        launches = our_launches(graph, rows, graph.context - rows)
        assert max(each.written for each in launches) <= footprint.workspace / 4
        sorts = [each.written for each in launches if each.name == "ArgSort"]
        assert max(sorts) <= PIECE_BYTES / 4


def test_the_counter_fuses_what_mlx_does():
    if not mx.metal.is_available():
        require_program("g++")  # MLX compiles for a CPU with it.

    def function(x, y):
        shared = mx.exp(x * 2 + y)
        return mx.tanh(shared.reshape(-1)) + 1, mx.sum(shared * shared - y), shared @ x.T

    x, y = mx.zeros((8, 16)), mx.zeros(16)
    mx.eval(x, y)
    mx.export_to_dot(drawing := io.StringIO(), *mx.compile(function)(x, y))
    real = re.findall(r'label ="(Compiled|\w+)', drawing.getvalue())
    with mlx_trace.as_on_metal():
        launches = mlx_trace.launches(lambda: mx.compile(function)(*mlx_trace.given((x, y))))
    kernels = sorted(name.replace("Sum", "Reduce") for name in real if name not in mlx_trace.VIEWS)
    assert sorted(each.name for each in launches) == kernels
    assert launches[0] == mlx_trace.Launch("Compiled", x.nbytes + y.nbytes + 4, x.nbytes)


def test_the_command_finds_that_a_token_reads_little_but_the_weights(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["metal_counts", "Qwen3-8B:q4_0", "--steps", "1:0"])
    metal_counts.main()
    cells = capsys.readouterr().out.splitlines()[-1].split("|")
    # Its layers have 6.95 billion weights of 4.5 bits, and its head 0.62 billion of 6.56.
    assert float(cells[5]) == pytest.approx((6.95 * 4.5 + 0.62 * 6.56) / 8, abs=0.1)
