"""One step after another: schedule, run the executor, and hand each job its share."""

import time
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import cast

from attrs import frozen

from magnitude.engine.jobs import Generation, Job
from magnitude.engine.model import LoadedModel
from magnitude.engine.scheduler import Scheduler, Step
from magnitude.engine.sequence import TokenSequence
from magnitude.engine.speculation.costs import Load, load_of
from magnitude.engine.speculation.policy import Policy
from magnitude.errors import MagnitudeError
from magnitude.interfaces.executor import ChoosingPlan
from magnitude.kvcache.prefix_cache import PrefixCache
from magnitude.utils.log import log


@frozen
class _Started:
    """A step that the executor is still running."""

    wait: Callable[[], Sequence[int]]
    step: Step


class Stepper:
    """For the engine thread only. `on_end` is told of each job that leaves, before its listener."""

    def __init__(
        self,
        model: LoadedModel,
        cache: PrefixCache,
        on_end: Callable[[Job], None],
        clock: Callable[[], float] = time.perf_counter,
    ) -> None:
        self.scheduler = Scheduler(cache, model.executor.max_rows, model.executor.max_outputs)
        self.jobs: dict[TokenSequence, Job] = {}
        self.drafted = self.accepted = 0
        drafts = model.drafting.texts or model.drafting.passes
        self.policy = Policy(model, cache.store, clock) if drafts else None
        self._executor, self._cache, self._on_end, self._clock = (
            model.executor,
            cache,
            on_end,
            clock,
        )
        self._choosing = model.executor if isinstance(model.executor, ChoosingPlan) else None
        self._started: _Started | None = None
        self._since: float | None = None
        """When the device turned to the step that will end next, if that is known."""

    @property
    def busy(self) -> bool:
        return bool(self.jobs or self._started)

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
        for job in [job for job in self.jobs.values() if job.cancelled]:
            self._retire(job)
        drawing = [
            j for j in self.jobs.values() if isinstance(j, Generation) and not j.needs_logits
        ]
        choosing = self._choosing if len(drawing) == len(self.jobs) else None
        may_run_ahead = choosing and drawing and all(job.may_run_ahead for job in drawing)
        if not self.jobs or (self._started and not may_run_ahead):
            self.collect()
            return
        step = None
        try:
            if self._started and self._tempted():
                finish: Callable[[], None] = self.collect
            else:
                self._since = self._since if self._started else self._clock()
                step = self.scheduler.schedule(None if self._started else self._propose)
                finish = self._launch(step, choosing) if step else self.collect
        except Exception as error:
            sequences = list(step or self.scheduler.running)
            self.collect(sound=False)  # That step may have finished them.
            if left := [sequence for sequence in sequences if sequence in self.jobs]:
                self._fail(left, error)
            elif not sequences:
                raise  # With no request to drop, the next step would fail in the same way.
        else:
            finish()

    def collect(self, sound: bool = True) -> None:
        """Wait for the step that has started. Unless `sound`, states have since been extended for
        one that did not run."""
        if not self._started:
            return
        started, self._started = self._started, None
        try:
            tokens = started.wait()
        except Exception as error:
            # Since that step started, snapshots were taken, and others began from them.
            spoiled = [
                sequence for sequence in self.jobs if sequence in started.step or sequence.state
            ]
            self._fail(spoiled, error)
            self._cache.clear()
            return

        def receive(job: Job, rows: slice) -> bool:
            return cast(Generation, job).receive(tokens[rows])

        self._hand_out(started.step, receive, sound, chosen=True)

    def _decoders(self) -> list[Generation]:
        """All that run, if they all have one token to compute, and state to draft from."""
        running = self.scheduler.running
        jobs = [
            self.jobs[t] for t, state in running.items() if 0 < state.length == len(t.tokens) - 1
        ]
        decoders = [job for job in jobs if isinstance(job, Generation)]
        return decoders if len(decoders) == len(running) else []

    def _tempted(self) -> bool:
        return bool(self.policy and (jobs := self._decoders()) and self.policy.tempted(jobs))

    def _propose(self) -> Mapping[TokenSequence, Sequence[int]]:
        if not (self.policy and (jobs := self._decoders())):
            return {}
        drafts = self.policy.propose(jobs, self._cache.evict)
        return {job.sequence: draft for job, draft in drafts.items()}

    def _launch(self, step: Step, choosing: ChoosingPlan | None) -> Callable[[], None]:
        """Returns what is left to do, which no longer puts the whole step at risk."""
        spans = list(step.values())
        if not choosing:
            logits = self._executor.run(spans)["logits"]
            return partial(self._hand_out, step, lambda job, rows: job.advance(logits[rows]))
        jobs = {
            cast(Generation, self.jobs[sequence]): s for sequence, s in step.items() if s.outputs
        }
        draws = [draw for job, span in jobs.items() for draw in job.draws(span.outputs)]
        verifies = any(span.speculative for span in spans)
        if not verifies:
            for output, job in enumerate(jobs):
                job.expect(output)
        started = _Started(choosing.start(spans, draws), step)

        def finish() -> None:
            # The step before is collected only now, so that the device stays busy.
            follows = self._started is not None
            self.collect()
            self._started = started
            if self.policy:
                self.policy.learn()
            if verifies or (self.policy and self.policy.drafting_seconds):
                self.collect()
            elif not follows:
                self._since = None

        return finish

    def _hand_out(
        self,
        step: Step,
        advance: Callable[[Job, slice], bool],
        sound: bool = True,
        chosen: bool = False,
    ) -> None:
        """`chosen` is whether the executor chose the tokens."""
        end = 0
        for sequence, span in step.items():
            rows, end = slice(end, end + span.outputs), end + span.outputs
            # A job may have stopped, failed or been cancelled since its step started.
            if span.outputs and (job := self.jobs.get(sequence)):
                accepted = job.usage.accepted
                try:
                    finished = advance(job, rows)
                except Exception as error:
                    self._fail([sequence], error)
                    continue
                self.drafted += span.speculative
                self.accepted += job.usage.accepted - accepted
                if finished:
                    self._retire(job, sound)
                elif isinstance(job, Generation) and job.rejected:
                    self._remove(job, sound)
                    job.restart()
                    self.enter([job])
                job.report()
        if self.policy:
            since, self._since = self._since, self._clock()
            drafted = sum(span.speculative for span in step.values())
            load = None if since is None else _load(step)
            self.policy.timed(load, drafted, self._since - (since or 0))
            # After drafts a GPU is idle, so learning waits until it has its next step.
            if not (drafted and chosen):
                self.policy.learn()

    def _retire(self, job: Job, sound: bool = True) -> None:
        self._remove(job, sound)
        self._on_end(job)

    def _remove(self, job: Job, sound: bool) -> None:
        self.scheduler.remove(job.sequence, sound=sound)
        del self.jobs[job.sequence]
        if self.policy and isinstance(job, Generation):
            self.policy.leave(job)

    def _fail(self, sequences: Sequence[TokenSequence], cause: Exception) -> None:
        log.debug("a step failed", exc_info=cause)
        if isinstance(cause, MagnitudeError):
            error = cause
        else:
            error = MagnitudeError(f"the model failed to run: {cause!r}")
            error.__cause__ = cause
        for job in [self.jobs[sequence] for sequence in sequences]:
            self._retire(job, sound=False)
            job.fail(error)


def _load(step: Step) -> Load | None:
    spans = step.values()
    if all(len(span.tokens) == span.outputs == 1 + span.speculative for span in spans):
        return load_of(len(spans), sum(span.start + 1 for span in spans))
    return None
