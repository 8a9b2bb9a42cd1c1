"""Where the catalog's models go, with no option, on the computers that people own."""

import pytest
from attrs import evolve

from magnitude.errors import UnsupportedError
from magnitude.estimates.estimate import Estimator
from magnitude.estimates.models import listed, profile_devices
from magnitude.loader.options import EngineOptions
from tests.catalog.computers import GB, RATES, faster, hardware
from tests.catalog.test_built_in import ENTRIES

SMALL, DENSE = "qwen3.5-9b:q4", "qwen3.8-27b:q4"
EXPERTS, LARGE, HUGE = "qwen3.6-35b-a3b:q4", "qwen3.5-122b-a10b:q4", "deepseek-v4-flash:q4"
PROCESSOR = evolve(RATES, bandwidth=60e9, prefill_multiply=3e-12)
CARD = evolve(faster(5), prefill_multiply=3e-14)


def pc(computer, ram, *cards):
    """The system and the desktop take 6 GB of the computer's memory, and 1 of each card's."""
    seen = [
        hardware("Card", "discrete", size, size - 1, pci=(0, slot, 0))
        for slot, size in enumerate(cards)
    ]
    computer.rates, computer.rates_of["Card"] = PROCESSOR, CARD
    computer.with_cpu(ram, ram - 6).add("gpu", 20, *seen)


def unified(computer, ram, reach):
    """The GPU may take `reach` GB."""
    computer.with_cpu(ram, ram - 4)
    computer.add("gpu", 20, hardware("Chip", "integrated", reach, min(reach, ram - 4)))


def estimate(model, context=None, **options):
    id, _, name = model.partition(":")
    entry, options = ENTRIES[id], EngineOptions(**options)
    estimator, variant = Estimator(profile_devices(options), options), entry.variants[name]
    return estimator.complete(listed(model, entry, variant, context), entry, variant)


def where(model, **options):
    found = estimate(model, **options)
    assert not found.needs
    return [label for label, _ in found.layers] if found.layers else found.placement


@pytest.mark.parametrize(
    ("ram", "cards", "model", "expected"),
    [
        (32, [24], DENSE, "whole"),
        (32, [16, 16], EXPERTS, ["gpu:0", "gpu:1"]),
        (32, [24, 8], EXPERTS, ["gpu:0", "gpu:1"]),
        (32, [12], DENSE, ["cpu", "gpu"]),
        (32, [12], EXPERTS, "streamed"),
        (32, [8], EXPERTS, "streamed"),
        (64, [24, 24], LARGE, ["cpu", "gpu:0", "gpu:1"]),
        (16, [8], EXPERTS, "streamed"),
        (16, [8], DENSE, None),
    ],
    ids=str,
)
def test_a_pc(computer, ram, cards, model, expected):
    pc(computer, ram, *cards)
    assert where(model) == expected


@pytest.mark.parametrize(
    ("ram", "reach", "model", "expected"),
    [
        (17, 11.5, SMALL, "whole"),
        (17, 11.5, EXPERTS, None),
        (128, 64, EXPERTS, "whole"),
        (128, 64, LARGE, ["cpu", "gpu"]),
        (128, 128, LARGE, "whole"),
        (128, 128, HUGE, None),
    ],
    ids=["Mac", "Mac, too large", "Strix Halo", "Strix Halo, beyond", "Spark", "Spark, too large"],
)
def test_shared_memory_is_counted_once_and_never_offloaded_to(
    computer, ram, reach, model, expected
):
    unified(computer, ram, reach)
    assert where(model) == expected


def test_a_limit_on_shared_memory_holds_for_the_whole_model(computer):
    unified(computer, 128, 128)
    assert where(EXPERTS, memory="12GB") is None


def test_a_named_device_gets_no_help(computer):
    pc(computer, 64, 12, 12)
    assert where(DENSE, backend="gpu") and not where(DENSE, devices="gpu:1")


@pytest.mark.parametrize(("free", "expected"), [(2, "streamed"), (14, ["gpu:0", "gpu:1"])])
def test_a_limit_does_not_overfill_a_card_that_nobody_named(computer, free, expected):
    pc(computer, 64, 16, 16)
    first, second = computer.backends[-1].hardware()
    computer.backends.pop()
    computer.add("gpu", 20, first, evolve(second, available_bytes=free * GB))
    assert where(EXPERTS, memory="15GB") == expected
    assert profile_devices(EngineOptions(memory="15GB")).limits[:2] == [15 * GB, free * GB]


def test_the_cpu_joins_in_for_a_context_only_if_the_card_holds_under_half_of_it(computer):
    pc(computer, 64, 24)
    alone = {"draft": "none", "devices": "gpu"}
    sizes = {tokens: estimate(DENSE, tokens, **alone).memory_bytes for tokens in (10_000, 20_000)}
    little, enough = (estimate(DENSE, draft="none", memory=size) for size in sizes.values())
    assert (little.placement, little.needs) == ("split", {})
    assert (enough.placement, enough.needs) == ("split", {"context": 32768})


def test_a_card_that_does_not_open_is_left_out(computer, caplog):
    pc(computer, 32, 16, 16)

    def refuse(threads, index):
        raise UnsupportedError("it is too old")

    computer.backends[-1] = evolve(computer.backends[-1], open_numbered=refuse)
    assert where(DENSE) == ["cpu", "gpu:0"]
    assert caplog.text.count("Not using gpu:1: it is too old") == 1
