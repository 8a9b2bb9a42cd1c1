"""The forms of `Engine`'s methods for asyncio, and lists of prompts in both forms."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from magnitude import BusyError, ContextOverflowError, Engine, MagnitudeError, RequestError
from magnitude.engine.core import MAX_REQUESTS
from tests.support.fake_model import FakeTokenizer, fake_model

HI = [{"role": "user", "content": "Hi"}]
GREEDY = {"temperature": 0}
both_forms = pytest.mark.parametrize("form", ["thread", "asyncio"])


def call(form, engine, method, *arguments, **options):
    if form == "thread":
        return getattr(engine, method)(*arguments, **options)
    return asyncio.run(getattr(engine, "a" + method)(*arguments, **options))


class Gate:
    """Holds the engine within its steps, from the one after the first `free`, until it opens."""

    def __init__(self, model, free=0):
        self._steps, self._free = model.executor.steps, free
        self._reached, self._opened = threading.Event(), threading.Event()
        self.open = self._opened.set
        model.executor.before_step = self._hold

    def _hold(self, spans):
        if len(self._steps) >= self._free:
            self._reached.set()
            assert self._opened.wait(30)

    async def reached(self):
        assert await asyncio.to_thread(self._reached.wait, 30)

    def assert_all_stopped(self, engine):
        """After the step that was held, only a new request runs."""
        self.open()
        engine.generate([7], max_tokens=1)
        assert [[s.tokens for s in step] for step in self._steps[self._free + 1 :]] == [[[7]]]
        assert not engine._core.busy


class Lingering(ThreadPoolExecutor):
    """Keeps what it has run, as a worker does for a moment after it has given its result."""

    def __init__(self):
        super().__init__()
        self._kept = []

    def submit(self, *work):
        self._kept.append(work)
        return super().submit(*work)


@pytest.mark.parametrize(("method", "prompt"), [("generate", "Say"), ("chat", HI)])
def test_async_answers_are_those_of_threads(method, prompt):
    async def streamed(engine):
        stream = await getattr(engine, "a" + method)(prompt, stream=True, logprobs=1)
        return [delta async for delta in stream]

    with Engine(fake_model("naïve 🙂 text")) as engine:
        whole = call("thread", engine, method, prompt, logprobs=1)
        assert whole.text == "naïve 🙂 text"
        assert call("asyncio", engine, method, prompt, logprobs=1) == whole
        deltas = list(call("thread", engine, method, prompt, stream=True, logprobs=1))
        assert asyncio.run(streamed(engine)) == deltas


@pytest.mark.parametrize("prompt", [[1], [[1]] * 300], ids=["one", "batch"])
def test_cancelling_a_task_stops_its_generation(prompt):
    async def main():
        task = asyncio.create_task(engine.agenerate(prompt))
        await gate.reached()
        task.cancel()
        with pytest.raises(asyncio.CancelledError):
            await task

    gate = Gate(model := fake_model())
    with Engine(model) as engine:
        asyncio.run(main())
        gate.assert_all_stopped(engine)


@pytest.mark.parametrize("way", ["break", "raise", "cancel", "cancel in body", "aclose", "drop"])
def test_leaving_a_stream_stops_its_generation(way):
    async def read(stream):
        async for _ in stream:
            await gate.reached()
            if way == "break":
                break
            if way == "raise":
                raise KeyError
            waits.set()
            if way == "cancel in body":
                await asyncio.Event().wait()

    async def main():
        asyncio.get_running_loop().set_default_executor(Lingering())
        stream = await engine.agenerate([1], stream=True)
        if way == "drop":
            await gate.reached()
            del stream
        else:
            task = asyncio.create_task(read(stream))
            if way not in ("break", "raise"):
                await waits.wait()
                await stream.aclose() if way == "aclose" else task.cancel()
            await asyncio.gather(task, return_exceptions=True)
        # This blocks the loop, so nothing that was left for later can help.
        gate.assert_all_stopped(engine)

    gate, waits = Gate(model := fake_model(), free=1), asyncio.Event()
    with Engine(model) as engine:
        asyncio.run(main())


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(("method", "prompt"), [("agenerate", "Hi"), ("achat", HI)])
def test_the_loop_runs_while_a_prompt_is_tokenized_and_can_cancel_it(method, prompt, stream):
    began, cancelled = threading.Event(), threading.Event()

    class Slow(FakeTokenizer):
        def encode(self, text, **options):
            began.set()
            assert cancelled.wait(30)
            return super().encode(text, **options)

    async def main():
        task = asyncio.create_task(getattr(engine, method)(prompt, stream=stream))
        assert await asyncio.to_thread(began.wait, 30)
        task.cancel()
        with pytest.raises(asyncio.CancelledError):
            await task
        cancelled.set()

    with Engine(model := fake_model(tokenizer=Slow())) as engine:
        asyncio.run(main())  # It waits for the thread that tokenizes.
        assert not engine._core.busy and not model.executor.steps


def test_waiting_requests_hold_no_thread():
    async def main():
        asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(1))
        tasks = [asyncio.create_task(engine.agenerate(p, max_tokens=3, **GREEDY)) for p in prompts]
        async with asyncio.timeout(30):
            while len(engine._core._unfinished) < len(prompts):
                await asyncio.sleep(0.001)
        gate.open()
        return await asyncio.gather(*tasks)

    gate, prompts = Gate(model := fake_model()), [[n] for n in range(40)]
    with Engine(model) as engine:
        answers = asyncio.run(main())
    assert [a.tokens for a in answers] == [model.executor.expected_greedy(p, 3) for p in prompts]


@pytest.mark.parametrize("stream", [False, True])
def test_a_failed_step_reaches_the_task(stream):
    async def main():
        answer = await engine.agenerate([1], stream=stream)
        return [delta async for delta in answer]

    model = fake_model()
    model.executor.before_step = lambda spans: 1 / 0
    with Engine(model) as engine, pytest.raises(MagnitudeError, match="ZeroDivisionError"):
        asyncio.run(main())
    with pytest.raises(MagnitudeError, match="closed"):
        asyncio.run(main())


@both_forms
def test_a_batch_longer_than_the_queue_runs_together_and_keeps_its_order(form):
    model = fake_model()
    prompts = [[n % 250, n // 250] * (20 if n % 50 == 0 else 1) for n in range(MAX_REQUESTS + 44)]
    with Engine(model) as engine:
        answers = call(form, engine, "generate", prompts, max_tokens=4, **GREEDY)
    assert [a.tokens for a in answers] == [model.executor.expected_greedy(p, 4) for p in prompts]
    assert max(map(len, model.executor.steps)) == model.executor.max_outputs


@both_forms
def test_a_batch_waits_for_a_queue_that_others_fill(form, monkeypatch):
    gate = Gate(model := fake_model())
    with Engine(model) as engine:
        engine._core.max_requests, submit = 1, engine._core.submit
        other = engine.generate([1], max_tokens=1, stream=True)
        with pytest.raises(BusyError):
            call(form, engine, "generate", [2])

        def submit_then_open(*arguments):
            try:
                return submit(*arguments)
            finally:
                gate.open()

        monkeypatch.setattr(engine._core, "submit", submit_then_open)
        answers = call(form, engine, "generate", [[2], [3, 3]], max_tokens=1)
        assert [a.prompt_tokens for a in answers] == [1, 2] and len(list(other)) == 1


def test_token_ids_are_one_prompt_and_anything_that_holds_prompts_is_a_batch():
    with Engine(fake_model(lambda prompt: prompt.replace("|", ""))) as engine:
        for one in ([97, 98], (97, 98), np.array([97, 98]), [np.int32(97), 98], "ab"):
            assert engine.generate(one).text == "ab"
        for many in (["a", [98]], ([97], "b"), np.array([[97], [98]]), np.array(["a", "b"])):
            assert [each.text for each in engine.generate(many)] == ["a", "b"]
        assert [each.text for each in engine.generate(["a"])] == ["a"]
        replies = engine.chat([[{"role": "user", "content": word}] for word in ("one", "two")])
        assert [reply.text.split("\n")[1] for reply in replies] == ["one<im_end>", "two<im_end>"]
        for wrong in ([], [97, "b"], b"ab", {"a", "b"}):
            with pytest.raises(RequestError, match="prompt"):
                engine.generate(wrong)


@both_forms
@pytest.mark.parametrize(
    ("bad", "error"), [([1] * 1024, ContextOverflowError), ([999], RequestError), (5, RequestError)]
)
def test_a_bad_prompt_is_named_before_any_of_its_batch_runs(form, bad, error):
    with Engine(model := fake_model()) as engine:
        with pytest.raises(error, match=r"prompt\[300\]"):
            call(form, engine, "generate", [*["a"] * 300, bad])
        with pytest.raises(RequestError, match="cannot be streamed"):
            call(form, engine, "generate", ["a", "b"], stream=True)
    assert not model.executor.steps
