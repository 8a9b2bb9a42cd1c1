"""The GPU accepts a draft, and goes on to the next before the host has seen any token."""

import time
from contextlib import closing

import numpy as np
import pytest
from attrs import evolve

from magnitude.engine.request import Request, SamplingParams
from magnitude.engine.speculation import policy
from magnitude.engine.speculation.passes import queue_block, run_passes
from magnitude.interfaces.executor import RowSampling
from magnitude.kvcache.state import PageStore
from magnitude.loader.load import load_model
from magnitude.loader.options import EngineOptions
from tests.engine.test_speculation import Machine
from tests.placement.test_unasked import install

block_models = pytest.importorskip("tests.drafters.block_models")
pytestmark = pytest.mark.full
NOISE = 3 * np.random.default_rng(0).gumbel(size=(256, 512)).astype(np.float32)


def loaded(drafter, device, monkeypatch):
    install(monkeypatch, "cuda", [1 << 34], lambda _: device)
    options = EngineOptions(kv="f16", quantize="none", draft=str(drafter.folder), context=200)
    return closing(load_model(drafter.target.folder, options, tune=False))


def test_queued_drafts_change_no_token_of_requests_that_follow_one_another(device, monkeypatch):
    """So hot a sampler mostly takes what the noise says, as does the drafter."""
    drafter, queued = block_models.tiny_drafter("dspark"), []
    monkeypatch.setattr(policy, "queue_block", lambda *a: queued.append(a) or queue_block(*a))
    requests = [
        Request(
            prompt=drafter.target.tokens[seed : seed + 50],
            sampling=SamplingParams(temperature=6, seed=seed),
            max_tokens=30,
            ignore_eos=True,
        )
        for seed in range(2)
    ]
    with loaded(drafter, device, monkeypatch) as model:
        plain = Machine(model)
        expected = [plain.texts(request) for request in requests]
        plain.cache.clear()
        machine = Machine(model, passes=model.drafting.passes, pace=lambda *_: 100)
        machine.stepper.speculator.policy._clock = time.perf_counter
        assert [machine.texts(request) for request in requests] == expected
    assert len(queued) > 6 and machine.stepper.accepted > 12


@pytest.mark.parametrize("name", ["dflash2", "dspark"])
def test_a_queued_draft_is_the_one_that_the_host_would_ask_for(name, device, monkeypatch):
    """The rounds cross a page's end, and the sampled tokens agree again after a rejection."""
    with loaded(drafter := block_models.tiny_drafter(name), device, monkeypatch) as model:
        executor, tokens, seen = model.executor, drafter.target.tokens, set()
        state = PageStore(executor.pools, 1 << 30).sequence()
        executor.run([state.extend(tokens[:52], 0)])

        def noise_from(position, noisy):
            return lambda count: NOISE[position : position + count] if noisy else None

        for drafted, kept, noisy in (
            (4, 2, 1),
            (4, 4, 0),
            (4, 0, 1),
            (0, 0, 0),
            (2, 2, 1),
            (4, 3, 1),
        ):
            at = state.length
            given, right = [*tokens[at : at + 1 + drafted]], tokens[at + 1 : at + 2 + drafted]
            if kept < drafted:
                given[kept + 1] ^= 1
            span = evolve(state.extend(given, len(given), drafted), samples=True)
            started = executor.start([span])
            started.sample([RowSampling(mask=np.arange(model.vocabulary) == t) for t in right])
            wait = queue_block(model, state, span, started, noise_from(at + 1, noisy))
            assert [*started.wait()[0].tokens] == [*right]
            state.keep(1 + kept)
            queued, noise = wait(), noise_from(state.length + 1, noisy)
            [expected] = run_passes(model, [(state, right[kept])], 1, [noise])
            assert queued.keys() == expected.keys() == {"tokens", "confidence"}
            assert all(np.array_equal(queued[key], expected[key]) for key in expected)
            seen.add(queued["tokens"].tobytes())
        assert len(seen) == 6
