"""Chooses, for each step, the drafters and lengths that promise the most tokens a second."""

import time
from collections import defaultdict, deque
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from statistics import median_low

import numpy as np

from magnitude.engine.jobs import GenerationJob
from magnitude.engine.model import LoadedModel
from magnitude.engine.scheduler import Step
from magnitude.engine.speculation.acceptance import Acceptance, Proposal
from magnitude.engine.speculation.costs import Curve, Load, StepCosts, load_of
from magnitude.engine.speculation.passes import Rows, most_tokens, queue_block, run_passes
from magnitude.errors import InsufficientMemoryError
from magnitude.graph.state import Recurrent
from magnitude.interfaces.drafter import Guess, Guesser
from magnitude.interfaces.executor import Span, StartedStep
from magnitude.kvcache.state import PageStore
from magnitude.utils.log import log
from magnitude.utils.sizes import round_up

MAX_DRAFT = 15
"""With the token before it, a draft then has 16 rows, the most that GEMV kernels take."""
LEAST_GAIN = 1.05
"""A draft must promise this much over a plain step, since both figures are estimates."""
PROBING_SHARE = 0.005
"""The share of the time spent on learning whether a drafter that has not been paying does now."""
LONGEST_REST = 7
"""Guessing takes time too. So text drafters skip up to about this many steps, the more the further
their last guess fell short of paying, or the more guesses in a row did."""
TYPICAL_DRAFT = 4
SPECULATIVE_MEMORY_SHARE = 0.25
"""Recurrent state is kept after each draft token, in pages that cached prefixes must give up."""
KEPT_PASSES = 5

Drafts = dict[GenerationJob, Sequence[int]]


class _Proposers:
    """What the drafters know of one request."""

    def __init__(self, guessers: Sequence[tuple[Guesser, Acceptance]]) -> None:
        self.guessers = guessers
        self.told = 0
        self.proposals: dict[Acceptance, Proposal] = {}
        """Each drafter has at most one proposal being scored, so that no token counts twice."""
        self.best: Proposal | None = None
        """The text drafters' best proposal for what follows all that they were told."""
        self.rests_until = 0
        self._misses = 0

    def rest(self, step: int, shortfall: float) -> None:
        """`shortfall` is how far the chance of `best` is below one that pays. Requests wake in the
        same steps, since the first guess after one, on cold caches, costs as much as several."""
        self._misses = self._misses + 1 if shortfall > 0 else 0
        if (steps := max(int(LONGEST_REST * shortfall), self._misses - 1)) > 0:
            self.rests_until = round_up(step + 2, 1 << min(steps, LONGEST_REST).bit_length())


class Policy:
    def __init__(
        self, model: LoadedModel, store: PageStore, clock: Callable[[], float] = time.perf_counter
    ) -> None:
        self.drafting_seconds = 0.0
        """The time spent in the drafter's graph since the last `timed`."""
        self._model, self._store, self._clock = model, store, clock
        self._texts = [(drafter.start(), Acceptance()) for drafter in model.drafting.texts]
        self._passes, self._record = model.drafting.passes, Acceptance()
        self._proposers: dict[GenerationJob, _Proposers] = {}
        self._costs = StepCosts(MAX_DRAFT, model.drafting.costs_path)
        self._pass_seconds: dict[int, deque[float]] = defaultdict(lambda: deque([0.0], KEPT_PASSES))
        """A pass's times, by the number of sequences. The zero makes the drafter run at first."""
        self._probing_credit, self._passes_pay = 0.0, False
        self._queued: dict[GenerationJob, tuple[Span, Callable[[], Rows]]] = {}
        """The last step's span, and the draft that the device goes on to after it."""
        self._steps = 0
        self._unlearnt: tuple[Load, int, float] | None = None
        self._recurrent_bytes = sum(
            size for retention, size in store.groups if isinstance(retention, Recurrent)
        )

    def should_draft(self, jobs: Sequence[GenerationJob]) -> bool:
        """Whether to wait for the running step, so as to draft. Its tokens are not known."""
        curve = self._curve(jobs)
        if curve is None:
            return False
        # A guess goes on only if the running step confirms its first token. Waiting also idles the
        # device, by about as much as makes up the price of a first draft token.
        chances = {
            job: [proposal.chances[0] * chance for chance in proposal.chances]
            for job, proposal in self._text_proposals(jobs, curve).items()
        }
        waited = np.append(curve[0], curve[1:] + max(curve[1] - curve[0], 0))
        lengths, rate = _best_lengths(chances, waited, len(jobs))
        return bool(lengths or self._passes_to_run(jobs, curve, rate))

    def propose(self, jobs: Sequence[GenerationJob], make_room: Callable[[], bool]) -> Drafts:
        """The drafts to verify, for requests that are all about to decode."""
        curve = self._curve(jobs)
        if curve is None:
            return {}
        proposals = self._text_proposals(jobs, curve)
        lengths, rate = _best_lengths(_chances(proposals), curve, len(jobs))
        if count := self._passes_to_run(jobs, curve, rate) or bool(self._queued_for(jobs)):
            for job, proposal in self._draft(jobs, count, make_room).items():
                if job not in proposals or sum(proposal.chances) > sum(proposals[job].chances):
                    proposals[job] = proposal
            lengths, rate = _best_lengths(
                _chances(proposals), curve + self.drafting_seconds, len(jobs)
            )
        if lengths:
            self._costs.expect(_load(jobs), sum(lengths.values()), rate * curve[0] / len(jobs))
        return {job: proposals[job].tokens[:length] for job, length in lengths.items()}

    def queue_draft(self, step: Step, started: StartedStep) -> None:
        """Follows a step that has been sampled with the next draft, while drafting pays."""
        self._queued = {}
        if not (started.draft_next and self.drafting_seconds and self._passes_pay):
            return
        for job in self._proposers:
            span, state = step.get(job.sequence), job.sequence.state
            if span and state and self._curve([job]) is not None:
                with suppress(InsufficientMemoryError):  # `propose` then makes room.
                    if wait := queue_block(self._model, state, span, started, job.draft_noise):
                        self._queued[job] = span, wait

    def timed(self, load: Load | None, drafted: int, seconds: float) -> None:
        """Notes a step's time, drafting included. `load` is None unless every request decoded.
        The time counts from the next `learn`."""
        self.learn()
        self._steps += 1
        if load:
            self._unlearnt = load, drafted, seconds - self.drafting_seconds
            self._probing_credit += PROBING_SHARE * seconds
        self.drafting_seconds = 0.0

    def learn(self) -> None:
        """Updates the costs. This is apart from `timed`, so that a GPU need not wait for it."""
        if self._unlearnt:
            self._costs.record(*self._unlearnt)
            self._unlearnt = None

    def close(self) -> None:
        self._costs.save()

    def leave(self, job: GenerationJob) -> None:
        self._queued.pop(job, None)
        if proposers := self._proposers.pop(job, None):
            try:
                self._tell(proposers, job.sequence.tokens[proposers.told : job.known])
                for guesser, _ in proposers.guessers:
                    guesser.close()
            except Exception as error:
                log.warning("a drafter failed after its request: %r", error)

    def _curve(self, jobs: Sequence[GenerationJob]) -> Curve | None:
        if not all(job.generated for job in jobs):
            return None  # A first token does not wait for drafters to read the prompt.
        if not self._passes and all(map(self._rests, jobs)):
            return None
        executor = self._model.executor
        most = min(min(executor.max_outputs, executor.max_rows) - len(jobs), MAX_DRAFT * len(jobs))
        if self._recurrent_bytes:
            room = SPECULATIVE_MEMORY_SHARE * self._store.budget.limit
            most = min(most, int(room / self._recurrent_bytes))
        return self._costs.curve(_load(jobs), most) if most > 0 else None

    def _rests(self, job: GenerationJob) -> bool:
        return job in self._proposers and self._steps < self._proposers[job].rests_until

    def _proposers_of(self, job: GenerationJob) -> _Proposers:
        if job not in self._proposers:
            proposers = _Proposers([(create(), record) for create, record in self._texts])
            self._proposers[job] = proposers
            self._tell(proposers, job.sequence.tokens[: job.known - job.generated])
        proposers = self._proposers[job]
        self._tell(proposers, job.sequence.tokens[proposers.told : job.known])
        return proposers

    def _tell(self, proposers: _Proposers, tokens: Sequence[int]) -> None:
        if not tokens:
            return
        proposers.told += len(tokens)
        proposers.best = None
        for guesser, _ in proposers.guessers:
            guesser.extend(tokens)
        for record, proposal in list(proposers.proposals.items()):
            if not all(map(proposal.score, tokens)):
                del proposers.proposals[record]

    def _text_proposals(
        self, jobs: Sequence[GenerationJob], curve: Curve
    ) -> dict[GenerationJob, Proposal]:
        proposals = {}
        typical = min(TYPICAL_DRAFT * len(jobs), len(curve) - 1)
        paying = len(jobs) * float(curve[typical] / curve[0] - 1) / typical
        for job in jobs:
            if self._rests(job):
                continue
            proposers, limit = self._proposers_of(job), min(MAX_DRAFT, job.room - 1)
            if proposers.best is None and limit > 0:
                guesses = (
                    self._propose(proposers, record, guesser.guess(limit), limit)
                    for guesser, record in proposers.guessers
                )
                proposers.best = max(guesses, key=lambda each: sum(each.chances), default=None)
                chance = (
                    proposers.best.chances[0] if proposers.best and proposers.best.tokens else 0
                )
                proposers.rest(self._steps, paying - chance)
            if proposers.best and proposers.best.tokens:
                proposals[job] = proposers.best
        return proposals

    def _propose(
        self, proposers: _Proposers, record: Acceptance, guess: Guess, limit: int
    ) -> Proposal:
        tokens = [int(token) for token in guess.tokens[:limit]]
        confidence = None if guess.confidence is None else list(guess.confidence[: len(tokens)])
        if not all(0 <= token < self._model.vocabulary for token in tokens):
            raise ValueError(f"a drafter guessed tokens that the model lacks: {tokens}")
        proposal = record.proposal(Guess(tokens, confidence))
        if tokens:
            proposers.proposals.setdefault(record, proposal)
        return proposal

    def _passes_to_run(
        self, jobs: Sequence[GenerationJob], curve: Curve, rate_without: float
    ) -> int:
        self._passes_pay = False
        if not self._passes or all(job.room < 2 for job in jobs):
            return 0
        count = len(jobs)
        lengths = np.arange(1, min(most_tokens(self._passes), (len(curve) - 1) // count) + 1)
        if not len(lengths):
            return 0
        passes = np.ones_like(lengths) if self._passes.masks else lengths
        one_pass = median_low(self._pass_seconds[count])
        tokens = count * (1 + np.cumsum(self._record.usual(len(lengths))))
        rates = tokens / (curve[lengths * count] + passes * one_pass)
        if rates.max() > LEAST_GAIN * rate_without:
            self._passes_pay = True
            return int(passes[rates.argmax()])
        probe = int(passes[min(rates.argmax() + 1, len(passes) - 1)])
        return probe if self._probing_credit >= probe * one_pass else 0

    def _queued_for(self, jobs: Sequence[GenerationJob]) -> Callable[[], Rows] | None:
        """None too if the job's guide stopped at a token that the device accepted."""
        if [*self._queued] != [*jobs]:
            return None
        ((job, (span, wait)),) = self._queued.items()
        kept, last = job.known - 1 - span.start, job.sequence.tokens[-1]
        return None if last in span.tokens[kept : kept + 1] else wait

    def _draft(
        self, jobs: Sequence[GenerationJob], count: int, make_room: Callable[[], bool]
    ) -> dict[GenerationJob, Proposal]:
        sequences = [
            (job.sequence.state, job.sequence.tokens[-1]) for job in jobs if job.sequence.state
        ]
        noises, queued = [job.draft_noise for job in jobs], self._queued_for(jobs)
        while True:
            started = self._clock()
            try:
                results = (
                    [queued()] if queued else run_passes(self._model, sequences, count, noises)
                )
                break
            except InsufficientMemoryError:
                if not make_room():
                    return {}
        self.drafting_seconds = self._clock() - started
        self._pass_seconds[len(jobs)].append(self.drafting_seconds / count)
        self._probing_credit = 0.0
        proposals = {}
        for job, rows in zip(jobs, results, strict=True):
            confidence = rows["confidence"].ravel().tolist() if "confidence" in rows else None
            guess = Guess(rows["tokens"].ravel().astype(int).tolist(), confidence)
            limit = min(MAX_DRAFT, job.room - 1)
            proposals[job] = self._propose(self._proposers_of(job), self._record, guess, limit)
        return proposals


def _load(jobs: Sequence[GenerationJob]) -> Load:
    return load_of(len(jobs), sum(len(job.sequence.tokens) for job in jobs))


def _chances(proposals: Mapping[GenerationJob, Proposal]) -> dict[GenerationJob, Sequence[float]]:
    return {job: proposal.chances for job, proposal in proposals.items()}


def _best_lengths(
    chances: Mapping[GenerationJob, Sequence[float]], curve: Curve, sequences: int
) -> tuple[dict[GenerationJob, int], float]:
    """How many tokens of each proposal to verify, and the tokens a second that this promises."""
    plain = sequences / float(curve[0])
    # Chances fall along a draft, so the likeliest tokens are the starts of drafts.
    rows = [(chance, job) for job, own in chances.items() for chance in own]
    rows = sorted(rows, key=lambda row: -row[0])[: len(curve) - 1]
    if not rows:
        return {}, plain
    rates = (sequences + np.cumsum([chance for chance, _ in rows])) / curve[1 : len(rows) + 1]
    best = int(rates.argmax())
    if rates[best] <= LEAST_GAIN * plain:
        return {}, plain
    lengths: dict[GenerationJob, int] = defaultdict(int)
    for _, job in rows[: best + 1]:
        lengths[job] += 1
    return lengths, float(rates[best])
