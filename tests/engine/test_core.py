import asyncio
import threading
from queue import SimpleQueue

import numpy as np
import pytest

from magnitude.engine.core import EngineCore
from magnitude.engine.jobs import GenerationJob
from magnitude.engine.request import Request, SamplingParams
from magnitude.errors import (
    BusyError,
    ContextOverflowError,
    InsufficientMemoryError,
    MagnitudeError,
    RequestError,
)
from tests.engine.audit import assert_only_the_cache_holds_pages
from tests.support.fake_model import ALL_RETENTIONS, IM_END, VOCABULARY, fake_model

GREEDY = SamplingParams(temperature=0)
PATIENCE = 30


class Recorder:
    """A listener whose outcome can be waited for."""

    def __init__(self):
        self.tokens = []
        self._ended = SimpleQueue()

    def __call__(self, event):
        self.tokens += getattr(event, "tokens", ())
        if isinstance(event, MagnitudeError) or event.finish_reason:
            self._ended.put(event)

    def outcome(self):
        return self._ended.get(timeout=PATIENCE)


class Gate:
    """Holds the engine thread inside its next step until opened."""

    def __init__(self, executor):
        self.reached, self.opened = threading.Event(), threading.Event()
        executor.before_step = self._hold

    def _hold(self, spans):
        self.reached.set()
        assert self.opened.wait(PATIENCE)


def greedy(prompt, max_tokens=None, **options):
    return Request(prompt=prompt, sampling=GREEDY, max_tokens=max_tokens, **options)


def tokens_of(deltas):
    return [token for delta in deltas for token in delta.tokens]


def start_together(core, requests):
    recorders = [Recorder() for _ in requests]
    pairs = zip(requests, recorders, strict=True)
    core.start([GenerationJob(core.model, each, tell, each.max_tokens) for each, tell in pairs])
    return recorders


def assert_still_serves(core):
    assert tokens_of(core.complete(greedy([9], 3))) == core.model.executor.expected_greedy([9], 3)
    assert_only_the_cache_holds_pages(core)


def test_seeded_answers_survive_batching_and_preemption():
    requests = [
        Request(
            prompt=[index] * (40 + index),
            sampling=SamplingParams(seed=index, top_p=0.9, frequency_penalty=0.1),
            max_tokens=100,
        )
        for index in range(5)
    ]
    with EngineCore(fake_model(retentions=ALL_RETENTIONS, state_budget=15_000)) as core:
        alone = [tokens_of(core.complete(request)) for request in requests]
        recorders = start_together(core, requests)
        assert [each.outcome().finish_reason for each in recorders] == ["length"] * 5
        assert [each.tokens for each in recorders] == alone
        assert core.preemptions > 0
        assert_still_serves(core)


def test_output_is_clamped_to_the_context_and_a_full_prompt_is_refused():
    with EngineCore(fake_model(context=20)) as core:
        for max_tokens in (None, 10**30):
            deltas = core.complete(greedy([1] * 15, max_tokens))
            assert [delta.finish_reason for delta in deltas] == [None] * 4 + ["length"]
        with pytest.raises(ContextOverflowError, match="20 tokens > 19 maximum"):
            core.submit(greedy([1] * 20), Recorder())


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"prompt": [1, VOCABULARY]}, "prompt"),
        ({"prompt": [-1]}, "prompt"),
        ({"prompt": [1], "sampling": SamplingParams(logit_bias={2**70: 1})}, "logit_bias"),
        ({"prompt": [1], "stop": "x"}, "stop"),
    ],
)
def test_what_depends_on_the_model_is_checked_at_once(fields, param):
    with EngineCore(fake_model(tokenizer=None)) as core, pytest.raises(RequestError) as caught:
        core.stream(Request(**fields))
    assert caught.value.param == param


def test_a_stop_token_ends_the_output_unless_ignored():
    with EngineCore(fake_model("hi")) as core:
        assert tokens_of(core.complete(greedy([1], 5))) == [*b"hi", IM_END]
        assert len(core.complete(greedy([1], 5, ignore_eos=True))) == 5


def test_a_full_queue_refuses_until_there_is_room():
    model = fake_model()
    gate = Gate(model.executor)
    with EngineCore(model, max_requests=2) as core:
        recorders = start_together(core, [greedy([1], 2), greedy([2], 2)])
        with pytest.raises(BusyError, match="2 requests"):
            core.submit(greedy([3]), Recorder())
        gate.opened.set()
        assert [each.outcome().finish_reason for each in recorders] == ["length"] * 2
        assert_still_serves(core)


@pytest.mark.parametrize("prompt_tokens", [1, 500])
@pytest.mark.parametrize("how", ["cancel", "close", "drop"])
def test_a_cancelled_request_gets_no_further_step(prompt_tokens, how):
    model = fake_model()
    gate, recorder = Gate(model.executor), Recorder()
    request = greedy([1] * prompt_tokens)
    with EngineCore(model) as core:
        handle = core.submit(request, recorder) if how == "cancel" else core.stream(request)
        assert gate.reached.wait(PATIENCE)
        if how == "drop":
            del handle
        else:
            getattr(handle, how)()
        gate.opened.set()
        assert_still_serves(core)
    assert [len(spans) for spans in model.executor.steps] == [1] * 4
    assert recorder.tokens == []


@pytest.mark.parametrize("failure", [RuntimeError("boom"), asyncio.CancelledError("boom")])
def test_a_listener_that_raises_cancels_only_its_own_request(failure, caplog):
    def listener(event):
        raise failure

    with EngineCore(fake_model()) as core:
        core.submit(greedy([1]), listener)
        assert_still_serves(core)
    assert caplog.text.count("boom") == 1


@pytest.mark.parametrize("place", ["run", "commit"])
def test_a_failed_step_fails_its_requests_and_spares_those_waiting(place):
    model = fake_model(max_outputs=1)
    owner = model.executor if place == "run" else model.executor.pools[0]

    def fail_once(_):
        delattr(owner, place)
        raise RuntimeError("boom")

    setattr(owner, place, fail_once)
    with EngineCore(model) as core:
        failed, waiting = start_together(core, [greedy([1], 2), greedy([2], 2)])
        assert "boom" in str(failed.outcome())
        assert waiting.outcome().finish_reason == "length"
        assert_still_serves(core)


def test_nan_logits_fail_only_their_own_request():
    model = fake_model()
    run = model.executor.run

    def poison(spans):
        outputs = run(spans)
        outputs["logits"][[span.tokens == [13] for span in spans], 5] = np.nan
        return outputs

    model.executor.run = poison
    with EngineCore(model) as core:
        poisoned, healthy = start_together(core, [greedy([13], 4), greedy([1], 4)])
        assert "logit of nan" in str(poisoned.outcome())
        assert healthy.outcome().finish_reason == "length"
        assert healthy.tokens == model.executor.expected_greedy([1], 4)


def test_a_request_that_outgrows_memory_fails_rather_than_being_cut_short():
    with EngineCore(fake_model(state_budget=1000)) as core:
        with pytest.raises(InsufficientMemoryError):
            core.complete(greedy([1] * 60, 10))
        assert_still_serves(core)


def test_an_engine_that_cannot_clean_up_fails_everything_and_says_so():
    model = fake_model(max_outputs=1)
    model.executor.pools[0].release = lambda page: 1 / 0
    with EngineCore(model) as core:
        for recorder in start_together(core, [greedy([1], 1), greedy([2], 1)]):
            assert "stopped after ZeroDivisionError" in str(recorder.outcome())
        assert not core.alive


def test_closing_fails_unfinished_requests_and_frees_the_model():
    model = fake_model(max_outputs=1)
    core = EngineCore(model)
    model.executor.before_step = lambda spans: core.close()
    for recorder in start_together(core, [greedy([1], 5), greedy([2], 5)]):
        assert "closed before" in str(recorder.outcome())
    core.close()
    assert model.executor.closed
    assert not core.alive
    with pytest.raises(MagnitudeError, match="is closed"):
        core.logits([1])


def test_a_kept_prefix_is_continued_without_computing_it_again():
    model = fake_model(retentions=ALL_RETENTIONS)
    with EngineCore(model) as core:
        recorder = Recorder()
        first = GenerationJob(model, greedy(range(100)), recorder, 5, keep_prefix=True)
        core.start([first])
        recorder.outcome()
        assert first.prefix.tokens == (*range(100), *recorder.tokens[:4])
        for ending in ([1, 2], [3]):
            model.executor.steps.clear()
            prompt, recorder = [*first.prefix.tokens, *ending], Recorder()
            core.start([GenerationJob(model, greedy(prompt), recorder, 3, origin=first.prefix)])
            recorder.outcome()
            assert recorder.tokens == model.executor.expected_greedy(prompt, 3)
            assert model.executor.steps[0][0].tokens == ending
        for prompt in (first.prefix.tokens, [5] * 200):
            with pytest.raises(ValueError, match="must continue"):
                GenerationJob(model, greedy(prompt), recorder, 1, origin=first.prefix)
        core.release(first.prefix)
        assert_still_serves(core)


def test_sampling_starts_from_the_publishers_usable_defaults(caplog):
    defaults = {"temperature": 0.6, "top_k": 20.0, "min_p": 0.1, "top_p": 7.0}
    with EngineCore(fake_model(sampling=defaults)) as core:
        assert core.sampling(temperature=None, min_p=0) == SamplingParams(temperature=0.6, top_k=20)
    assert "top_p must be" in caplog.text


def test_a_step_that_failed_leaves_nothing_in_the_prefix_cache():
    def fail_the_third(spans):
        if len(executor.steps) == 2:
            executor.before_step = lambda spans: None
            raise RuntimeError("broken")

    with EngineCore(fake_model()) as core:
        executor, request = core.model.executor, greedy(range(200), 3)
        executor.before_step = fail_the_third
        with pytest.raises(MagnitudeError, match="broken"):
            core.complete(request)
        assert tokens_of(core.complete(request)) == executor.expected_greedy(request.prompt, 3)
