"""The planner, on described machines."""

from itertools import combinations_with_replacement
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from magnitude.errors import InsufficientMemoryError
from magnitude.interfaces.registry import installed
from magnitude.loader.memory_budget import needed_bytes
from magnitude.loader.model_spec import ModelSpec
from magnitude.loader.options import EngineOptions
from magnitude.loader.placement.devices import DeviceBudget, DeviceSet
from magnitude.loader.placement.layer_split import LayerBudget, lay_out, speeds
from magnitude.loader.placement.loading import GraphCosts
from magnitude.loader.placement.planner import Planner
from magnitude_plugins.backends.cpu.device import CpuDevice
from tests.support.full_size import full_size_checkpoint

GB, LAYERS, TOKEN = 10**9, 40, 200
WEIGHTS = [22 * GB // LAYERS] * LAYERS


def budget(size, bandwidth, weights=WEIGHTS, token=TOKEN, **limits):
    def layer_bytes(tokens):
        return [each + token * tokens for each in weights]

    return LayerBudget(bytes=int(size), bandwidth=bandwidth, layer_bytes=layer_bytes, **limits)


def counts(*budgets, context=None, starts=range(LAYERS)):
    layout = lay_out(budgets, WEIGHTS, starts, 262_144, context)
    return layout and ([len(each) for each in layout.layers], layout.context)


def test_two_16_gb_cards_hold_a_22_gb_model_and_leave_the_cpu_out():
    cards = budget(13.2 * GB, 440), budget(13.2 * GB, 450)
    assert counts(budget(50 * GB, 60), *cards) == ([0, 20, 20], 262_144)


def test_the_cpu_gets_only_what_the_card_cannot_hold_with_a_useful_context():
    machine = budget(50 * GB, 60), budget(13.2 * GB, 450)
    assert counts(*machine, context=32_768) == ([17, 23], 32_768)
    # One layer more on the CPU takes 4% longer, and leaves 50 MB for each layer on the card.
    assert counts(*machine) == ([18, 22], 250_000)


def test_a_faster_card_is_filled_first():
    assert counts(budget(20 * GB, 300), budget(20 * GB, 1000), context=4096)[0] == [4, 36]


def test_too_little_memory_shortens_the_context_and_then_fails():
    assert counts(budget(11.1 * GB, 9), budget(11.1 * GB, 9)) == ([20, 20], 25_000)
    assert counts(budget(11.1 * GB, 9), budget(11.1 * GB, 9), context=25_001) is None
    assert counts(budget(11 * GB, 9), budget(11 * GB, 9)) is None


def test_counts_and_barred_cuts_are_kept():
    assert counts(budget(30 * GB, 1, least=5, most=5), budget(30 * GB, 9))[0] == [5, 35]
    assert counts(budget(30 * GB, 9), budget(30 * GB, 9), starts=range(14))[0] == [13, 27]


def test_noise_does_not_tell_equal_devices_apart():
    assert speeds([100, 90, 50, 85]) == [100, 100, 50, 100]


@given(
    weights=st.lists(st.integers(1, 9), min_size=1, max_size=6),
    devices=st.lists(
        st.tuples(st.integers(0, 30), st.sampled_from([1, 2, 4])), min_size=1, max_size=3
    ),
)
def test_no_layout_is_faster(weights, devices):
    def seconds(ranges):
        sizes = [sum(weights[layer] for layer in each) for each in ranges]
        fits = all(size <= limit for size, (limit, _) in zip(sizes, devices, strict=True))
        return sum(s / d[1] for s, d in zip(sizes, devices, strict=True)) if fits else None

    every = combinations_with_replacement(range(len(weights) + 1), len(devices) - 1)
    times = (seconds([*map(range, (0, *cuts), (*cuts, len(weights)))]) for cuts in every)
    best = min(filter(None, times), default=None)
    budgets = [budget(size, speed, weights, 0) for size, speed in devices]
    layout = lay_out(budgets, weights, range(len(weights)), 10, 10)
    assert (layout and seconds(layout.layers)) == (best and pytest.approx(best))
    if layout:
        assert [layer for each in layout.layers for layer in each] == [*range(len(weights))]


@pytest.mark.full
def test_22_gb_on_described_cards_with_the_backends_own_footprints():
    pytest.importorskip("cuda.bindings")
    from magnitude_plugins.backends.cuda.chip import Chip
    from magnitude_plugins.backends.cuda.device import CudaDevice
    from magnitude_plugins.backends.cuda.program import CudaPrograms
    from magnitude_plugins.backends.gpu import GpuDevice

    class Card(CudaDevice):
        def __init__(self):
            chip = Chip(89, 76, 99 << 10)
            GpuDevice.__init__(self, "a 16 GB card", 1, lambda g, kv: CudaPrograms(g, chip, kv))

    def larger(config):
        """At Q4_K, the published 256 experts come to 19.8 GB."""
        return config | {"text_config": config["text_config"] | {"num_experts": 288}}

    options, kv = EngineOptions(quantize="q4_k", draft="none"), CudaDevice.kv_formats[0]
    checkpoint = full_size_checkpoint("Qwen3.5-35B-A3B", config=larger)
    graph = ModelSpec(checkpoint, options, installed()).graph

    def described(label):
        if label == "cpu":
            return DeviceBudget(
                device=CpuDevice(1), label=label, backend="cpu", kind="cpu", limit=30 * GB
            )
        limit = int(0.9 * 16 * GB)
        return DeviceBudget(
            device=Card(), label=label, backend="cuda", kind="discrete", limit=limit
        )

    def placed(*labels):
        devices = DeviceSet(budgets=[*map(described, labels)], pipelined=True)
        speeds = SimpleNamespace(bandwidth=lambda budget: 60e9 if budget.on_host else 450e9)
        placement = Planner(devices, kv, speeds).place(GraphCosts(graph), None)
        footprint, context = placement.footprint(kv), placement.fit(kv).context
        assert 22 * GB < footprint.weights < needed_bytes(footprint, context) <= sum(devices.limits)
        return placement.describe()["layout"], context

    assert placed("cuda:0", "cuda:1", "cpu") == (
        "layers 1-20 on cuda:0, layers 21-40 on cuda:1",
        graph.context,
    )
    layout, context = placed("cuda", "cpu")
    assert context >= 32_768 and layout.endswith("-40 on cuda") and " on cpu, " in layout
    with pytest.raises(InsufficientMemoryError, match=r"do not fit in 14\.4 GB on cuda"):
        placed("cuda")
