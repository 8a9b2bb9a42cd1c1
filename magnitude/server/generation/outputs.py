"""Carries the output of one request's jobs from the engine thread to the event loop."""

import asyncio
import time
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from functools import partial

from attrs import frozen

from magnitude.chat.conversation import Answer
from magnitude.chat.guide import ReplyDelta
from magnitude.engine import jobs
from magnitude.engine.logits_processors import ProcessorError
from magnitude.engine.request import Delta
from magnitude.errors import MagnitudeError
from magnitude.server.generation.reply import Output, Tally
from magnitude.server.http.errors import status_of
from magnitude.server.models.served import ChatRequest, Choice, ServedModel, TextRequest

REST_SECONDS = 0.06
"""The pause after a stream's write. Each waking of the loop stalls a kernel thread, and so all of
them, for about 0.3 ms: too much to spend on every token of a fast model."""


@frozen
class Standing:
    """How far a request's first sequence has come, and what all of its sequences hold."""

    running: bool = False
    cached: int = 0
    computed: int = 0
    state_bytes: int = 0
    """Pages that are shared count in full."""


class Generation:
    """Made, awaited and closed on the event loop."""

    def __init__(self, served: ServedModel, tally: Tally, streamed: bool) -> None:
        self._served = served
        self._tally = tally
        self._streamed = streamed
        self._wake_on_token = streamed
        self._loop = asyncio.get_running_loop()
        self._deltas: deque[tuple[int, Delta]] = deque()
        self._error: MagnitudeError | None = None
        self._ready = asyncio.Event()
        self.choices: list[Choice] = []
        """One for each sequence: the request's own, then those that were added."""
        self._own = 0
        self._per_prompt = 1
        self._jobs: list[jobs.GenerationJob] = []
        self._finished = 0
        self._closed = False

    def submit(self, request: ChatRequest | TextRequest) -> None:
        """For a worker thread. The client may leave meanwhile."""
        choices = self._served.prepare(request)
        self._own, self._per_prompt = len(choices), request.decoding.choices
        self._tally.prompt = sum(len(c.request.prompt) for c in choices[:: self._per_prompt])
        self._tally.submitted_time = time.monotonic()
        for choice in choices:
            self.add(choice)

    def add(self, choice: Choice) -> None:
        """Start one more sequence. For a worker thread, as `submit` is."""
        if not self._closed:
            listener = partial(self._listen, len(self.choices))
            self.choices.append(choice)
            self._jobs.append(self._served.core.submit(choice.request, listener))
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

    def take(self) -> Iterator[tuple[int, Output]]:
        """What has arrived, by sequence. Then raises the error that ended a job, if one did."""
        while self._deltas:
            choice, delta = self._deltas.popleft()
            yield choice, self._output(choice, delta)
        if self._error:
            raise self._error

    def standing(self) -> Standing:
        """Also updates the tally. It takes no lock, so the figures may be a step apart."""
        self._count_usage()
        states = [state for job in self._jobs if (state := job.sequence.state)]
        if not states:
            return Standing()
        size = sum(
            len(table.pages) * page_bytes
            for state in states
            for table, (_, page_bytes) in zip(state.tables, state.store.groups, strict=True)
        )
        return Standing(True, self._jobs[0].sequence.cached or 0, states[0].length, size)

    def close(self) -> None:
        self._closed = True
        self._cancel()
        self._count_usage()

    def _cancel(self) -> None:
        for job in self._jobs:
            job.cancel()

    def _output(self, choice: int, delta: Delta) -> Output:
        reason = delta.finish_reason
        if not isinstance(delta, ReplyDelta):
            stop_string = self._jobs[choice].usage.stop_string if reason else None
            parts = [Answer(delta.text)] if delta.text else []
            return Output(parts, delta.logprobs, reason, stop_string)
        self._tally.reasoning += delta.in_reasoning * len(delta.tokens)
        if check := self.choices[choice].check:
            check.add(delta.parts, delta.whole_calls, complete=reason == "stop")
        return Output(delta.parts, delta.logprobs, reason, delta.stop_string)

    def _count_usage(self) -> None:
        """Of a prompt's choices, one computes what the others then find cached."""
        usages, step = [job.usage for job in self._jobs], self._per_prompt
        self._tally.cached = sum(
            min(usage.cached_tokens for usage in usages[start : start + step])
            for start in range(0, min(len(usages), self._own), step)
        )
        self._tally.drafted = sum(usage.drafted for usage in usages)
        self._tally.accepted = sum(usage.accepted for usage in usages)
        self._tally.diverged_at = usages[0].diverged_at if usages else None

    def _end_rest(self) -> None:
        # In this order, and the reverse in `_listen`, no token can be missed by both threads.
        self._wake_on_token = True
        if self._deltas:
            self._ready.set()

    def _listen(self, choice: int, event: Delta | MagnitudeError) -> None:
        """Runs on the engine thread."""
        if isinstance(event, MagnitudeError):
            model_failed = status_of(event) == 500 and not isinstance(event, ProcessorError)
            if self._error is None and model_failed:
                self._served.note_failure()
            self._error = event
        else:
            tally = self._tally
            tally.generated += len(event.tokens)
            tally.last_token_time = time.monotonic()
            tally.first_token_time = tally.first_token_time or tally.last_token_time
            self._deltas.append((choice, event))
            if event.finish_reason:
                self._served.note_success()
                self._finished += 1
            elif not self._wake_on_token:
                return
        with suppress(RuntimeError):  # The loop has closed, so nobody is waiting.
            self._loop.call_soon_threadsafe(self._ready.set)
