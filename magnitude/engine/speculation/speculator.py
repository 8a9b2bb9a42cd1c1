"""Speculative decoding as the stepper sees it: drafts before a step, and its time afterwards."""

from collections.abc import Callable, Sequence

from magnitude.engine.jobs import GenerationJob, Job
from magnitude.engine.model import LoadedModel
from magnitude.engine.scheduler import Drafts, Step
from magnitude.engine.speculation.costs import load_of
from magnitude.engine.speculation.policy import Policy
from magnitude.interfaces.executor import StartedStep
from magnitude.kvcache.prefix_cache import PrefixCache


class Speculator:
    """Drafts for the jobs that `decoding` gives, if the model has drafters."""

    def __init__(
        self,
        model: LoadedModel,
        cache: PrefixCache,
        decoding: Callable[[], Sequence[GenerationJob]],
        clock: Callable[[], float],
    ) -> None:
        drafts = model.drafting.texts or model.drafting.passes
        self.policy = Policy(model, cache.store, clock) if drafts else None
        self._evict, self._decoding, self._clock = cache.evict, decoding, clock
        self._since: float | None = None
        """When the device turned to the step that will end next, if that is known."""

    @property
    def ran_draft_graph(self) -> bool:
        return bool(self.policy and self.policy.drafting_seconds)

    def should_draft(self) -> bool:
        """Whether a draft is worth waiting for the step in flight."""
        return bool(self.policy and (jobs := self._decoding()) and self.policy.should_draft(jobs))

    def propose(self) -> Drafts:
        if not (self.policy and (jobs := self._decoding())):
            return {}
        drafts = self.policy.propose(jobs, self._evict)
        return {job.sequence: draft for job, draft in drafts.items()}

    def queue_draft(self, step: Step, started: StartedStep) -> None:
        if self.policy:
            self.policy.queue_draft(step, started)

    def start_timing(self) -> None:
        self._since = self._clock()

    def stop_timing(self) -> None:
        self._since = None

    def step_ended(self, step: Step) -> None:
        if not self.policy:
            return
        since, self._since, spans = self._since, self._clock(), step.values()
        load, drafted = None, sum(span.speculative for span in spans)
        if since is not None and all(
            len(s.tokens) == s.outputs == 1 + s.speculative for s in spans
        ):
            load = load_of(len(spans), sum(span.start + 1 for span in spans))
        self.policy.timed(load, drafted, self._since - (since or 0))
        # After verifying drafts a GPU is idle, so learning waits until it has its next step.
        if not (drafted and any(span.samples for span in spans)):
            self.learn()

    def learn(self) -> None:
        if self.policy:
            self.policy.learn()

    def close(self) -> None:
        if self.policy:
            self.policy.close()

    def leave(self, job: Job) -> None:
        if self.policy and isinstance(job, GenerationJob):
            self.policy.leave(job)
