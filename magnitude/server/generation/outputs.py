"""A request's output and its figures, and their way from the engine thread to the event loop."""

import asyncio
import time
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import partial

from attrs import define, frozen

from magnitude.chat.conversation import Answer, Part
from magnitude.chat.guide import ReplyDelta
from magnitude.engine import jobs
from magnitude.engine.logits_processors import ProcessorError
from magnitude.engine.request import Delta, FinishReason
from magnitude.errors import MagnitudeError
from magnitude.interfaces.executor import TokenLogprob
from magnitude.server.http.errors import status_of
from magnitude.server.models.served import ChatRequest, SequenceRequest, ServedModel, TextRequest

REST_SECONDS = 0.06
"""The pause after a stream's write. Each waking of the loop stalls a kernel thread, and so all of
them, for about 0.3 ms: too much to spend on every token of a fast model."""


@frozen
class Echo:
    tokens: Sequence[int]
    logprobs: Sequence[TokenLogprob]
    """The first token has none."""


@frozen
class ChoiceOutput:
    """The next stretch of one choice."""

    parts: Sequence[Part] = ()
    logprobs: Sequence[TokenLogprob] = ()
    finish_reason: FinishReason | None = None
    stop_string: str | None = None
    echo: Echo | None = None
    """The prompt, which comes first if the request asks for it."""


@define
class RequestStats:
    """A request's tokens so far. A prompt counts once, however many choices it has."""

    model: str
    prompt: int = 0
    cached: int = 0
    generated: int = 0
    reasoning: int = 0
    drafted: int = 0
    accepted: int = 0
    inline_calls: int = 0
    diverged_at: int | None = None
    submitted_time: float = 0
    first_token_time: float | None = None
    last_token_time: float = 0

    @property
    def new(self) -> int:
        return self.prompt - self.cached

    @property
    def prefill_seconds(self) -> float:
        """The time to the first token, with any time spent in the engine's queue."""
        return 0 if self.first_token_time is None else self.first_token_time - self.submitted_time

    @property
    def decode_seconds(self) -> float:
        return 0 if self.first_token_time is None else self.last_token_time - self.first_token_time


@frozen
class SequenceProgress:
    """How far a request's first sequence has come, and what all of its sequences hold."""

    running: bool = False
    cached: int = 0
    computed: int = 0
    state_bytes: int = 0
    """The size of their pages, where those that are shared count in full."""


class OutputCollector:
    """Submits a request's sequences and collects their output. It lives on the event loop."""

    def __init__(self, served: ServedModel, stats: RequestStats, streamed: bool) -> None:
        self._served = served
        self._stats = stats
        self._streamed = streamed
        self._wake_on_token = streamed
        self._loop = asyncio.get_running_loop()
        self._deltas: deque[tuple[int, Delta]] = deque()
        self._error: MagnitudeError | None = None
        self._ready = asyncio.Event()
        self.choices: list[SequenceRequest] = []
        """The sequences: the request's own, then those that were added."""
        self._own = 0
        self._per_prompt = 1
        self._unechoed: set[int] = set()
        self._prompt_only = False
        self._jobs: list[jobs.GenerationJob] = []
        self._finished = 0
        self._closed = False

    def submit(self, request: ChatRequest | TextRequest) -> None:
        """Starts the sequences, on a worker thread. The client may leave meanwhile."""
        choices = self._served.prepare(request)
        self._own, self._per_prompt = len(choices), request.params.choices
        self._prompt_only = request.params.max_tokens == 0
        if isinstance(request, TextRequest) and request.echo:
            self._unechoed.update(range(len(choices)))
        self._stats.prompt = sum(len(c.request.prompt) for c in choices[:: self._per_prompt])
        self._stats.submitted_time = time.monotonic()
        for choice in choices:
            self.add(choice)

    def add(self, choice: SequenceRequest) -> None:
        """Starts one more sequence. Like `submit`, it runs on a worker thread."""
        if not self._closed:
            listener = partial(self._listen, len(self.choices))
            self.choices.append(choice)
            self._served.core.submit(choice.request, listener, self._jobs.append)
        if self._closed:
            self._cancel()

    @property
    def checks(self) -> bool:
        """Whether `take` may wait for a validator, and so must stay off the event loop."""
        return any(choice.check for choice in self.choices)

    def generated(self, sequence: int) -> int:
        return self._jobs[sequence].generated

    async def wait(self) -> bool:
        """Returns, when there may be something to take, whether there will be more after it."""
        if self._finished < len(self._jobs):
            await self._ready.wait()
        self._ready.clear()
        if self._streamed:
            self._wake_on_token = False
            self._loop.call_later(REST_SECONDS, self._end_rest)
        self._count_usage()
        return self._error is None and self._finished < len(self._jobs)

    def take(self) -> Iterator[tuple[int, ChoiceOutput]]:
        """Yields what has arrived, by sequence. Then raises the error, if one ended a job."""
        while self._deltas:
            choice, delta = self._deltas.popleft()
            if choice in self._unechoed:
                self._unechoed.remove(choice)
                prompt = self.choices[choice].request.prompt
                yield choice, ChoiceOutput(echo=Echo(prompt, self._jobs[choice].prompt_logprobs))
            yield choice, self._output(choice, delta)
        if self._error:
            raise self._error

    def progress(self) -> SequenceProgress:
        """The progress, with fresh stats. With no lock, the figures may be a step apart."""
        self._count_usage()
        states = [state for job in self._jobs if (state := job.sequence.state)]
        if not states:
            return SequenceProgress()
        size = sum(
            len(table.pages) * page_bytes
            for state in states
            for table, (_, page_bytes) in zip(state.tables, state.store.groups, strict=True)
        )
        return SequenceProgress(True, self._jobs[0].sequence.cached or 0, states[0].length, size)

    def close(self) -> None:
        self._closed = True
        self._cancel()
        self._count_usage()

    def _cancel(self) -> None:
        for job in self._jobs:
            job.cancel()

    def _output(self, choice: int, delta: Delta) -> ChoiceOutput:
        reason = delta.finish_reason
        if not isinstance(delta, ReplyDelta):
            stop_string = self._jobs[choice].usage.stop_string if reason == "stop" else None
            parts = [Answer(delta.text)] if delta.text else []
            return ChoiceOutput(parts, delta.logprobs, reason, stop_string)
        self._stats.reasoning += delta.in_reasoning * len(delta.tokens)
        if check := self.choices[choice].check:
            check.add(delta.parts, delta.whole_calls, complete=reason == "stop")
        return ChoiceOutput(delta.parts, delta.logprobs, reason, delta.stop_string)

    def _count_usage(self) -> None:
        """Counts a prompt once: one of its choices computes what the others then find cached."""
        usages, step = [job.usage for job in self._jobs], self._per_prompt
        self._stats.cached = sum(
            min(usage.cached_tokens for usage in usages[start : start + step])
            for start in range(0, min(len(usages), self._own), step)
        )
        self._stats.drafted = sum(usage.drafted for usage in usages)
        self._stats.accepted = sum(usage.accepted for usage in usages)
        self._stats.diverged_at = usages[0].diverged_at if usages else None

    def _end_rest(self) -> None:
        # In this order, and the reverse in `_listen`, no token can be missed by both threads.
        self._wake_on_token = True
        if self._deltas:
            self._ready.set()

    def _listen(self, choice: int, event: Delta | MagnitudeError) -> None:
        """Takes one event of a sequence. It runs on the engine thread."""
        if isinstance(event, MagnitudeError):
            model_failed = status_of(event) == 500 and not isinstance(event, ProcessorError)
            if self._error is None and model_failed:
                self._served.note_failure()
            self._error = event
        else:
            if self._prompt_only:
                event = Delta(tokens=(), text="", finish_reason="length")
            stats = self._stats
            stats.generated += len(event.tokens)
            stats.last_token_time = time.monotonic()
            stats.first_token_time = stats.first_token_time or stats.last_token_time
            self._deltas.append((choice, event))
            if event.finish_reason:
                self._served.note_success()
                self._finished += 1
            elif not (self._wake_on_token and _shows(event)):
                return  # Waking for nothing would make the first text wait out a rest.
        with suppress(RuntimeError):  # The loop has closed, so nobody is waiting.
            self._loop.call_soon_threadsafe(self._ready.set)


def _shows(delta: Delta) -> bool:
    return bool(delta.text or delta.logprobs or (isinstance(delta, ReplyDelta) and delta.parts))
