"""One step after another: schedule, start the executor, and hand each job its output.

With overlap scheduling, a step starts before the tokens of the one before it are read, so that the
device does not wait for the host. Its spans then hold a `pending_token` for each of those.
"""

import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from itertools import accumulate

from attrs import evolve, frozen

from magnitude.engine.jobs import GenerationJob, Job
from magnitude.engine.model import LoadedModel
from magnitude.engine.scheduler import Scheduler, Step
from magnitude.engine.sequence import TokenSequence
from magnitude.engine.speculation.speculator import Speculator
from magnitude.engine.time_share import TimeShare
from magnitude.errors import MagnitudeError
from magnitude.interfaces.executor import RowSampling, SpanOutput, StartedStep, returns_rows
from magnitude.kvcache.prefix_cache import PrefixCache
from magnitude.utils.log import log


@frozen
class _InFlight:
    step: Step
    started: StartedStep
    overlaps: bool
    """Whether the next step may start before this one is collected."""
    prompt_rows: int | None
    """Its rows of prompts, if those had to share the device with streams."""


class Stepper:
    """Runs the engine's steps, on its thread only. `on_end` is told of each job that leaves, before
    its listener."""

    def __init__(
        self,
        model: LoadedModel,
        cache: PrefixCache,
        on_end: Callable[[Job], None],
        clock: Callable[[], float] = time.perf_counter,
    ) -> None:
        executor = model.executor
        self.scheduler = Scheduler(
            cache, executor.max_rows, executor.max_outputs, executor.chunk_rows
        )
        self.jobs: dict[TokenSequence, Job] = {}
        self.speculator = Speculator(model, cache, self._decoding, clock)
        self.drafted = self.accepted = 0
        self._executor, self._cache, self._on_end = executor, cache, on_end
        self._time_share = TimeShare(clock)
        self._inputs = model.inputs
        if model.vision:
            model.vision.reserve, self.scheduler.unload = (
                self.scheduler.reserve,
                model.vision.unload,
            )
        self._in_flight: _InFlight | None = None

    @property
    def busy(self) -> bool:
        return bool(self.jobs or self._in_flight)

    def enter(self, jobs: Sequence[Job]) -> None:
        for job in jobs:
            self.jobs[job.sequence] = job
            self.scheduler.add(job.sequence)

    def stop_all(self, error: MagnitudeError) -> None:
        self.collect()
        for job in list(self.jobs.values()):
            self._retire(job)
            job.fail(error)

    def step(self) -> None:
        """Start the next step, and collect the one before it. Where they cannot overlap, only
        collect that one."""
        for job in [job for job in self.jobs.values() if job.cancelled]:
            self._retire(job)
        step: Step = {}
        try:
            step = self._with_inputs(self._schedule())
            started = self._start(step) if step else None
        except Exception as error:
            self._abandon(step, error)
        else:
            self._follow_with(started)

    def collect(self, keep_state: bool = True) -> None:
        """Wait for the step in flight, if there is one, and hand out its outputs. The states of the
        jobs that it finishes go to the prefix cache only with `keep_state`."""
        flight, self._in_flight = self._in_flight, None
        if not flight:
            return
        try:
            outputs = flight.started.wait()
        except Exception as error:
            self._spoil(flight.step, error)
            return
        for (sequence, span), output in zip(flight.step.items(), outputs, strict=True):
            # A job may have stopped, failed or been cancelled since its step started.
            if span.outputs and (job := self.jobs.get(sequence)):
                self._hand_out(job, output, span.speculative, keep_state)
        self._time_share.step_ended(flight.prompt_rows)
        self.speculator.step_ended(flight.step)

    def _schedule(self) -> Step:
        """A step in which prompts and streams compete overlaps no other, so that it can be
        timed."""
        if not self.jobs:
            return {}
        if not self._in_flight:
            self.speculator.start_timing()
            self._time_share.resume()
            return self.scheduler.schedule(self.speculator.propose, self._time_share.prompt_rows)
        if self.scheduler.contended and self._time_share.prompt_rows:
            return {}
        sampled = (self.jobs.get(s) for s, span in self._in_flight.step.items() if span.outputs)
        if all(job.may_overlap for job in sampled if job) and not self.speculator.should_draft():
            return self.scheduler.schedule(None, 0)
        return {}

    def _with_inputs(self, step: Step) -> Step:
        """A sequence whose inputs cannot be had fails alone, and leaves the step."""
        complete = {}
        for sequence, span in step.items():
            try:
                complete[sequence] = sequence.with_inputs(span, self._inputs)
            except Exception as error:
                self._fail([sequence], error)
        return complete

    def _start(self, step: Step) -> _InFlight:
        can = self._executor.capabilities
        if can.sampling:
            step = {
                each: evolve(span, samples=True)
                if span.outputs and self.jobs[each].samples_on_device
                else span
                for each, span in step.items()
            }
        spans = list(step.values())
        # How much of a draft is accepted decides where the next step starts.
        verifies = any(span.speculative for span in spans)
        if not verifies:
            for sequence, rows in zip(step, accumulate(s.outputs for s in spans), strict=True):
                if step[sequence].samples:
                    sequence.expect_token(rows - 1)
        prompt_rows = self.scheduler.prompt_rows if self.scheduler.contended else None
        overlaps = can.overlap and not (verifies or prompt_rows or returns_rows(spans))
        return _InFlight(step, self._executor.start(spans), overlaps, prompt_rows)

    def _follow_with(self, flight: _InFlight | None) -> None:
        """The step before is collected while its successor's forward pass runs. Its tokens then
        decide that one's penalties and masks."""
        overlapped = self._in_flight is not None
        self.collect()
        if not flight:
            return
        try:
            flight.started.sample(self._row_sampling(flight.step))
            self.speculator.queue_draft(flight.step, flight.started)
        except Exception as error:
            with suppress(Exception):
                flight.started.wait()
            self._spoil(flight.step, error)
            return
        self._in_flight = flight
        self.speculator.learn()
        if not flight.overlaps or self.speculator.ran_draft_graph:
            self.collect()
        elif not overlapped:
            self.speculator.stop_timing()  # It would include scheduling the next step too.

    def _row_sampling(self, step: Step) -> list[RowSampling]:
        rows: list[RowSampling] = []
        for sequence, span in step.items():
            if span.samples:
                try:
                    own = self.jobs[sequence].row_sampling() if sequence in self.jobs else ()
                except Exception as error:
                    self._fail([sequence], error)
                    own = ()
                rows += own or [RowSampling()] * span.outputs  # No one reads these.
        return rows

    def _spoil(self, step: Step, error: Exception) -> None:
        """Fails a step that had started. Snapshots were taken since, and others began from them."""
        self._fail([each for each in self.jobs if each in step or each.state], error)
        self._cache.clear()

    def _abandon(self, step: Step, error: Exception) -> None:
        """Fails the jobs of a step that could not start, whose states were extended for it."""
        sequences = list(step or self.scheduler.running)
        self.collect(keep_state=False)
        if unfinished := [sequence for sequence in sequences if sequence in self.jobs]:
            self._fail(unfinished, error)
        elif not sequences:
            raise error  # With no request to drop, the next step would fail in the same way.

    def _hand_out(self, job: Job, output: SpanOutput, drafted: int, keep_state: bool) -> None:
        accepted = job.usage.accepted
        try:
            finished = job.advance(output)
        except Exception as error:
            self._fail([job.sequence], error)
            return
        self.drafted += drafted
        self.accepted += job.usage.accepted - accepted
        if finished:
            self._retire(job, keep_state)
        elif isinstance(job, GenerationJob) and job.rejected:
            self._remove(job, keep_state)
            job.restart()
            self.enter([job])
        job.report()

    def _decoding(self) -> list[GenerationJob]:
        """The running jobs that have one token to compute and state to draft from, if the next step
        is theirs alone."""
        running = self.scheduler.running
        jobs = [
            self.jobs[s] for s, state in running.items() if 0 < state.length == len(s.tokens) - 1
        ]
        decoding = [job for job in jobs if isinstance(job, GenerationJob)]
        alone = len(decoding) == len(running) or not self._time_share.prompt_rows
        return decoding if alone else []

    def _retire(self, job: Job, keep_state: bool = True) -> None:
        self._remove(job, keep_state)
        self._on_end(job)

    def _remove(self, job: Job, keep_state: bool) -> None:
        self.scheduler.remove(job.sequence, keep_state=keep_state)
        del self.jobs[job.sequence]
        self.speculator.leave(job)

    def _fail(self, sequences: Sequence[TokenSequence], cause: Exception) -> None:
        log.debug("a step failed", exc_info=cause)
        if isinstance(cause, MagnitudeError):
            error = cause
        else:
            error = MagnitudeError(f"the model failed to run: {cause!r}")
            error.__cause__ = cause
        for job in [self.jobs[sequence] for sequence in sequences]:
            self._retire(job, keep_state=False)
            job.fail(error)
