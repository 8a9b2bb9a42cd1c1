import re
from contextlib import closing

import pytest
from hypothesis import given
from hypothesis import strategies as st

import magnitude
from magnitude import InsufficientMemoryError, OptionError
from magnitude.api import Footprint, Paged, Recurrent, Window
from magnitude.catalog.resolve import open_checkpoint
from magnitude.loader import load
from magnitude.loader.memory_budget import fit, memory_limit
from magnitude.loader.memory_estimate import MemoryEstimator
from magnitude.loader.options import EngineOptions
from magnitude_plugins.backends.cpu.device import CpuDevice
from tests.core.tiny import CONTEXT

PAGE, FIXED, PLENTY = 1000, 1_000_000, 2**50
PAGED = (Paged(),)


def fitted(pages=None, longest=4096, available=PLENTY, kinds=PAGED, context=None):
    """`pages` sets --memory to the fixed cost and that many pages of 64 tokens."""
    footprint = Footprint(FIXED - 100, 100, [(kind, PAGE) for kind in kinds], max_rows=64)
    memory = None if pages is None else FIXED + pages * PAGE
    limit = memory_limit(memory, available, total=available)
    return fit(footprint, longest, context, limit, explicit=limit == memory)


@given(st.integers(4, 100))
def test_the_context_is_the_longest_that_the_model_allows_and_memory_holds(pages):
    result = fitted(pages)
    assert (result.context, result.state_budget) == (min(64 * pages, 4096), pages * PAGE)


def test_a_chosen_context_leaves_the_rest_to_other_requests():
    result = fitted(50, context=100)
    assert (result.context, result.state_budget) == (100, 50 * PAGE)


def test_windows_and_recurrences_do_not_limit_the_context():
    assert fitted(8, longest=2**31 - 1, kinds=[Window(128), Recurrent()]).context == 2**31 - 1


@pytest.mark.parametrize("pages", [None, 10**6])
def test_a_tenth_of_what_is_available_is_left_alone(pages):
    assert fitted(pages, available=2 * FIXED).state_budget == 0.8 * FIXED


def test_the_suggested_context_is_the_longest_that_fits():
    with pytest.raises(InsufficientMemoryError, match="--memory allows") as caught:
        fitted(10, context=641)
    suggested = int(re.search(r"--context (\d+) would fit", str(caught.value))[1])
    assert fitted(10, context=suggested).context == 640


def test_a_uselessly_short_context_is_granted_only_when_asked_for():
    with pytest.raises(InsufficientMemoryError, match="--context 128 would fit"):
        fitted(2)
    assert fitted(2, longest=100).context == 100


@pytest.mark.parametrize("available", [0, FIXED])
def test_weights_that_do_not_fit(available):
    with pytest.raises(InsufficientMemoryError, match=r"needs 1 MB.*room for.*smaller quantiz"):
        fitted(available=available)


def test_a_context_beyond_the_model(tiny):
    with pytest.raises(OptionError, match=f"at most {CONTEXT}"):
        magnitude.load(tiny, backend="cpu", context=CONTEXT + 1)


def test_a_context_chosen_from_memory_is_announced_and_can_be_filled(tiny, notices):
    with magnitude.load(tiny, backend="cpu", kv="f16", memory="6MB") as engine:
        assert 256 <= engine.context < CONTEXT
        assert f"Memory holds {engine.context} of the model's {CONTEXT} tokens." in notices
        assert len(engine.generate([1] * (engine.context - 1)).tokens) == 1


@pytest.mark.parametrize(
    ("memory", "limit", "said"),
    [
        ("80MB", 80e6, "Allowing 80 MB on cpu, though only 50 MB is free."),
        ("1000TB", 45e6, "so its limit is 45 MB."),
    ],
)
def test_a_limit_is_believed_if_the_device_has_that_much(
    tiny, monkeypatch, notices, memory, limit, said
):
    monkeypatch.setattr(CpuDevice, "available_memory", lambda self: 50 * 10**6)
    estimator = MemoryEstimator(EngineOptions(backend="cpu", memory=memory))
    assert estimator.budget == limit and notices[0].endswith(said)


def test_a_server_loads_within_a_believed_limit_and_warns_of_swapping(tiny, monkeypatch, notices):
    monkeypatch.setattr(CpuDevice, "available_memory", lambda self: 100_000)
    monkeypatch.setattr(load, "unused_memory", lambda: 100_000)
    estimator = MemoryEstimator(EngineOptions(backend="cpu", kv="f16", memory="80MB"))
    with closing(estimator.estimate(open_checkpoint(tiny)).load()) as model:
        assert model.context == CONTEXT
    allowed, swapping = notices
    assert allowed.startswith("Allowing") and "100 kB of memory is unused" in swapping


def test_no_weight_is_loaded_when_the_machine_is_too_small(tiny, monkeypatch):
    monkeypatch.setattr(CpuDevice, "available_memory", lambda self: 100_000)
    monkeypatch.setattr(CpuDevice, "load", lambda *_: pytest.fail("weights were loaded"))
    with pytest.raises(InsufficientMemoryError, match="there is room for 90 kB"):
        magnitude.load(tiny, backend="cpu")
