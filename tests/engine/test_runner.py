import asyncio
import threading
from queue import SimpleQueue

import numpy as np
import pytest

from magnitude.engine.jobs import Generation
from magnitude.engine.request import BusyError, Request, Sampling
from magnitude.engine.runner import Runner
from magnitude.errors import (
    ContextOverflowError,
    InsufficientMemoryError,
    MagnitudeError,
    RequestError,
)
from tests.engine.audit import assert_only_the_cache_holds_pages
from tests.support.fake_model import ALL_RETENTIONS, IM_END, VOCABULARY, fake_model

GREEDY = Sampling(temperature=0)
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

    def __init__(self, plan):
        self.reached, self.opened = threading.Event(), threading.Event()
        plan.before_step = self._hold

    def _hold(self, spans):
        self.reached.set()
        assert self.opened.wait(PATIENCE)


def greedy(prompt, max_tokens=None, **options):
    return Request(prompt=prompt, sampling=GREEDY, max_tokens=max_tokens, **options)


def tokens_of(deltas):
    return [token for delta in deltas for token in delta.tokens]


def start_together(runner, requests):
    recorders = [Recorder() for _ in requests]
    pairs = zip(requests, recorders, strict=True)
    runner.start([Generation(runner.model, each, tell, each.max_tokens) for each, tell in pairs])
    return recorders


def assert_still_serves(runner):
    assert tokens_of(runner.complete(greedy([9], 3))) == runner.model.plan.expected_greedy([9], 3)
    assert_only_the_cache_holds_pages(runner)


def test_seeded_answers_survive_batching_and_preemption():
    requests = [
        Request(
            prompt=[index] * (40 + index),
            sampling=Sampling(seed=index, top_p=0.9, frequency_penalty=0.1),
            max_tokens=100,
        )
        for index in range(5)
    ]
    with Runner(fake_model(retentions=ALL_RETENTIONS, state_budget=15_000)) as runner:
        alone = [tokens_of(runner.complete(request)) for request in requests]
        recorders = start_together(runner, requests)
        assert [each.outcome().finish_reason for each in recorders] == ["length"] * 5
        assert [each.tokens for each in recorders] == alone
        assert runner.preemptions > 0
        assert_still_serves(runner)


def test_output_is_clamped_to_the_context_and_a_full_prompt_is_refused():
    with Runner(fake_model(context=20)) as runner:
        for max_tokens in (None, 10**30):
            deltas = runner.complete(greedy([1] * 15, max_tokens))
            assert [delta.finish_reason for delta in deltas] == [None] * 4 + ["length"]
        with pytest.raises(ContextOverflowError, match="20 tokens > 19 maximum"):
            runner.submit(greedy([1] * 20), Recorder())


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"prompt": [1, VOCABULARY]}, "prompt"),
        ({"prompt": [-1]}, "prompt"),
        ({"prompt": [1], "sampling": Sampling(logit_bias={2**70: 1})}, "logit_bias"),
        ({"prompt": [1], "stop": "x"}, "stop"),
    ],
)
def test_what_depends_on_the_model_is_checked_at_once(fields, param):
    with Runner(fake_model(tokenizer=None)) as runner, pytest.raises(RequestError) as caught:
        runner.stream(Request(**fields))
    assert caught.value.param == param


def test_a_stop_token_ends_the_output_unless_ignored():
    with Runner(fake_model("hi")) as runner:
        assert tokens_of(runner.complete(greedy([1], 5))) == [*b"hi", IM_END]
        assert len(runner.complete(greedy([1], 5, ignore_eos=True))) == 5


def test_a_full_queue_refuses_until_there_is_room():
    model = fake_model()
    gate = Gate(model.plan)
    with Runner(model, max_requests=2) as runner:
        recorders = start_together(runner, [greedy([1], 2), greedy([2], 2)])
        with pytest.raises(BusyError, match="2 requests"):
            runner.submit(greedy([3]), Recorder())
        gate.opened.set()
        assert [each.outcome().finish_reason for each in recorders] == ["length"] * 2
        assert_still_serves(runner)


@pytest.mark.parametrize("prompt_tokens", [1, 500])
@pytest.mark.parametrize("how", ["cancel", "close", "drop"])
def test_a_cancelled_request_gets_no_further_step(prompt_tokens, how):
    model = fake_model()
    gate, recorder = Gate(model.plan), Recorder()
    request = greedy([1] * prompt_tokens)
    with Runner(model) as runner:
        handle = runner.submit(request, recorder) if how == "cancel" else runner.stream(request)
        assert gate.reached.wait(PATIENCE)
        if how == "drop":
            del handle
        else:
            getattr(handle, how)()
        gate.opened.set()
        assert_still_serves(runner)
    assert [len(spans) for spans in model.plan.steps] == [1] * 4
    assert recorder.tokens == []


@pytest.mark.parametrize("failure", [RuntimeError("boom"), asyncio.CancelledError("boom")])
def test_a_listener_that_raises_cancels_only_its_own_request(failure, caplog):
    def listener(event):
        raise failure

    with Runner(fake_model()) as runner:
        runner.submit(greedy([1]), listener)
        assert_still_serves(runner)
    assert caplog.text.count("boom") == 1


@pytest.mark.parametrize("place", ["run", "commit"])
def test_a_failed_step_fails_its_requests_and_spares_those_waiting(place):
    model = fake_model(max_outputs=1)
    owner = model.plan if place == "run" else model.plan.pools[0]

    def fail_once(_):
        delattr(owner, place)
        raise RuntimeError("boom")

    setattr(owner, place, fail_once)
    with Runner(model) as runner:
        failed, waiting = start_together(runner, [greedy([1], 2), greedy([2], 2)])
        assert "boom" in str(failed.outcome())
        assert waiting.outcome().finish_reason == "length"
        assert_still_serves(runner)


def test_nan_logits_fail_only_their_own_request():
    model = fake_model()
    run = model.plan.run

    def poison(spans):
        outputs = run(spans)
        outputs["logits"][[span.tokens == [13] for span in spans], 5] = np.nan
        return outputs

    model.plan.run = poison
    with Runner(model) as runner:
        poisoned, healthy = start_together(runner, [greedy([13], 4), greedy([1], 4)])
        assert "logit of nan" in str(poisoned.outcome())
        assert healthy.outcome().finish_reason == "length"
        assert healthy.tokens == model.plan.expected_greedy([1], 4)


def test_a_request_that_outgrows_memory_fails_rather_than_being_cut_short():
    with Runner(fake_model(state_budget=1000)) as runner:
        with pytest.raises(InsufficientMemoryError):
            runner.complete(greedy([1] * 60, 10))
        assert_still_serves(runner)


def test_an_engine_that_cannot_clean_up_fails_everything_and_says_so():
    model = fake_model(max_outputs=1)
    model.plan.pools[0].release = lambda page: 1 / 0
    with Runner(model) as runner:
        for recorder in start_together(runner, [greedy([1], 1), greedy([2], 1)]):
            assert "stopped after ZeroDivisionError" in str(recorder.outcome())
        assert not runner.alive


def test_closing_fails_unfinished_requests_and_frees_the_model():
    model = fake_model(max_outputs=1)
    runner = Runner(model)
    model.plan.before_step = lambda spans: runner.close()
    for recorder in start_together(runner, [greedy([1], 5), greedy([2], 5)]):
        assert "closed before" in str(recorder.outcome())
    runner.close()
    assert model.plan.closed
    assert not runner.alive
    with pytest.raises(MagnitudeError, match="is closed"):
        runner.logits([1])


def test_a_kept_prefix_is_continued_without_computing_it_again():
    model = fake_model(retentions=ALL_RETENTIONS)
    with Runner(model) as runner:
        recorder = Recorder()
        first = Generation(model, greedy(range(100)), recorder, 5, keep_prefix=True)
        runner.start([first])
        recorder.outcome()
        assert first.prefix.tokens == (*range(100), *recorder.tokens[:4])
        for ending in ([1, 2], [3]):
            model.plan.steps.clear()
            prompt, recorder = [*first.prefix.tokens, *ending], Recorder()
            runner.start([Generation(model, greedy(prompt), recorder, 3, origin=first.prefix)])
            recorder.outcome()
            assert recorder.tokens == model.plan.expected_greedy(prompt, 3)
            assert model.plan.steps[0][0].tokens == ending
        for prompt in (first.prefix.tokens, [5] * 200):
            with pytest.raises(ValueError, match="must continue"):
                Generation(model, greedy(prompt), recorder, 1, origin=first.prefix)
        runner.release(first.prefix)
        assert_still_serves(runner)


def test_sampling_starts_from_the_publishers_usable_defaults(caplog):
    defaults = {"temperature": 0.6, "top_k": 20.0, "min_p": 0.1, "top_p": 7.0}
    with Runner(fake_model(sampling=defaults)) as runner:
        assert runner.sampling(temperature=None, min_p=0) == Sampling(temperature=0.6, top_k=20)
    assert "top_p must be" in caplog.text


def test_a_step_that_failed_leaves_nothing_in_the_prefix_cache():
    def fail_the_third(spans):
        if len(plan.steps) == 2:
            plan.before_step = lambda spans: None
            raise RuntimeError("broken")

    with Runner(fake_model()) as runner:
        plan, request = runner.model.plan, greedy(range(200), 3)
        plan.before_step = fail_the_third
        with pytest.raises(MagnitudeError, match="broken"):
            runner.complete(request)
        assert tokens_of(runner.complete(request)) == plan.expected_greedy(request.prompt, 3)
