"""Verification, and the choice of what to verify, on a device whose clock is simulated."""

from collections import Counter
from functools import cache, partial
from itertools import count
from math import sin
from operator import eq
from random import Random
from statistics import harmonic_mean

import numpy as np
import pytest
from attrs import evolve
from hypothesis import given, settings
from hypothesis import strategies as st

from magnitude.engine.jobs import GenerationJob
from magnitude.engine.model import DraftPasses, SpeculativeConfig
from magnitude.engine.request import Request, SamplingParams
from magnitude.engine.speculation.policy import MAX_DRAFT
from magnitude.engine.stepper import Stepper
from magnitude.errors import MagnitudeError
from magnitude.graph.state import Paged, Recurrent, Window
from magnitude.interfaces.drafter import DRAFT_NOISE, Guess, TextDrafter
from magnitude.interfaces.executor import check_spans
from magnitude.kvcache.prefix_cache import PrefixCache
from magnitude.kvcache.state import PageStore
from tests.engine.audit import audit
from tests.engine.test_core import greedy
from tests.engine.test_overlap import UNCHANGED, sampling_model
from tests.support.fake_model import ALL_RETENTIONS, fake_model
from tests.support.guides import Masking

WRONG, FORBIDDEN = 0, 263


def drafter(guess, name="test"):
    """`guess(history, limit)` gives tokens, or a `Guess`."""

    class Guesser:
        def __init__(self):
            self.history = []

        def extend(self, tokens):
            self.history += tokens

        def guess(self, limit):
            result = guess(self.history, limit)
            return result if isinstance(result, Guess) else Guess(result)

        def close(self):
            pass

    return TextDrafter(name=name, start=lambda: Guesser)


def copying(texts, right=lambda: MAX_DRAFT):
    """Knows how these texts go on, and errs after `right()` tokens."""

    def guess(history, limit):
        text = next(text for text in texts if text[: len(history)] == history)
        tokens, kept = text[len(history) :][:limit], right()
        return [token ^ (index >= kept) for index, token in enumerate(tokens)]

    return drafter(guess)


class Machine:
    """A step is 1 second of `work`, and `row_cost` for each further row. On the clock, that takes
    `pace(steps so far, rows)` times as long."""

    def __init__(
        self, model, *texts, passes=None, row_cost=0.0, pace=lambda step, rows: 1, costs=None
    ):
        self.model = evolve(model, drafting=SpeculativeConfig(texts, passes, costs))
        self.executor, self.seconds, self.work, self.spans = model.executor, 0.0, 0.0, []
        self.cache = PrefixCache(PageStore(model.executor.pools, model.state_budget))
        self.stepper = Stepper(self.model, self.cache, lambda job: None, lambda: self.seconds)
        self.row_cost, self.steps = row_cost, 0
        schedule = self.stepper.scheduler.schedule

        def timed(*arguments):
            step = schedule(*arguments)
            self.spans += step.values()
            rows = sum(len(span.tokens) for span in step.values())
            self.work += (work := 1 + self.row_cost * (rows - 1))
            self.seconds += work * pace(self.steps, rows)
            self.steps += bool(step)
            return step

        self.stepper.scheduler.schedule = timed

    def serve(self, *requests):
        """The deltas of each."""
        outputs = [[] for _ in requests]
        self.jobs = [
            GenerationJob(self.model, request, output.append, request.max_tokens)
            for request, output in zip(requests, outputs, strict=True)
        ]
        self.stepper.enter(self.jobs)
        while self.stepper.busy:
            self.stepper.step()
        return outputs

    def texts(self, *requests):
        return [
            [*request.prompt, *(delta.tokens[0] for delta in deltas)]
            for request, deltas in zip(requests, self.serve(*requests), strict=True)
        ]

    def rejections(self):
        """How many draft tokens each verification kept, for those of one request."""
        pairs = zip(self.spans, self.spans[1:], strict=False)
        return {later.start - span.start - 1 for span, later in pairs if span.speculative}


def model(make=fake_model, **options):
    return make(**{"max_outputs": 32, "max_rows": 64, "context": 4096} | options)


@pytest.mark.parametrize("make", [fake_model, sampling_model])
@pytest.mark.parametrize("kind", [Paged(), Paged(2), Window(5), Window(70), Recurrent()], ids=str)
def test_a_rejection_at_any_place_leaves_the_state_right(kind, make):
    request = greedy([1, 2, 3], 900)
    [text] = Machine(model(retentions=[kind])).texts(request)
    places = count()
    machine = Machine(model(make, retentions=[kind]), copying([text], lambda: next(places) % 17))
    assert machine.texts(request) == [text]
    assert machine.rejections() == set(range(MAX_DRAFT + 1))
    assert machine.stepper.accepted == machine.jobs[0].usage.accepted > 600


def test_a_plan_that_chooses_does_not_wait_while_a_drafts_cost_is_learnt():
    request = greedy([1, 2, 3], 400)
    [text] = Machine(model()).texts(request)
    machine = Machine(model(sampling_model), copying([text]))
    costs, running = machine.stepper.speculator.policy._costs, []
    record = costs.record

    def watched(load, drafted, seconds):
        running.extend([machine.executor.unfinished] * bool(drafted))
        record(load, drafted, seconds)

    costs.record = watched
    assert machine.texts(request) == [text]
    assert len(running) >= sum(span.speculative > 0 for span in machine.spans) - 1 > 10
    assert all(running)


def test_a_draft_that_the_host_samples_is_learnt_from_at_once():
    request = evolve(greedy([1, 2, 3], 400), processors=UNCHANGED)
    [text] = Machine(model()).texts(request)
    machine = Machine(model(sampling_model), copying([text]))
    assert machine.texts(request) == [text]
    assert machine.spans[-1].speculative
    assert machine.stepper.speculator.policy._unlearnt is None


class EveryThirdIsAVowel(Masking):
    def mask(self):
        return np.isin(np.arange(264), list(b"aeiou")) if self.count % 3 == 2 else None


@settings(max_examples=30)
@given(st.integers(0, 10**6), st.sampled_from([22_000, 60_000, 10**9]))
def test_drafts_change_nothing_that_any_request_receives(seed, budget):
    random = Random(seed)
    shared = random.choices(range(256), k=70)
    requests = [
        Request(
            prompt=[*shared[: random.choice([0, 70])], index],
            sampling=SamplingParams(
                seed=index,
                temperature=random.choice([0, 1]),
                top_k=random.choice([0, 5]),
                repetition_penalty=random.choice([1, 1.3]),
                frequency_penalty=random.choice([0, 0.5]),
            ),
            max_tokens=random.choice([1, 2, 9, 70]),
            stop=random.choice([(), ("ab", "e", "zq")]),
            logprobs=random.choice([None, 2]),
            guide=random.choice([None, EveryThirdIsAVowel]),
        )
        for index in range(5)
    ]
    plain = Machine(model(retentions=ALL_RETENTIONS))
    expected, texts = plain.serve(*requests), plain.texts(*requests)
    guesses = copying([[*text, 5, 5, 5] for text in texts], lambda: random.randrange(8))
    machine = Machine(model(retentions=ALL_RETENTIONS, state_budget=budget), guesses)
    for _ in range(2):  # The second time, from prefixes that were kept while drafting.
        assert machine.serve(*requests) == expected
        audit(machine.cache.store, [entry.snapshot for entry in machine.cache.entries])


def chi_squared_of_sampled_tokens():
    """Of tokens in the place of a draft's first, against the model's own distribution."""
    chances = {ord("a"): 0.5, ord("b"): 0.3, ord("c"): 0.15, ord("d"): 0.05}
    fake = model()
    row = np.full(264, -1e9, np.float32)
    row[list(chances)] = np.log(list(chances.values()))
    fake.executor._logits = lambda views: row
    machine = Machine(fake, drafter(lambda history, limit: [ord("b")] * limit))
    seen = Counter()
    for seed in range(20):
        first = len(machine.spans)
        [text] = machine.texts(
            Request(prompt=[1], sampling=SamplingParams(seed=seed), max_tokens=150)
        )
        seen.update(text[span.start + 1] for span in machine.spans[first:] if span.speculative)
    assert seen.total() > 150
    expected = {token: chance * seen.total() for token, chance in chances.items()}
    return sum((seen[token] - mean) ** 2 / mean for token, mean in expected.items())


CHI_SQUARED_LIMIT = 16.3
"""Exceeded by chance once in 1,000, with three degrees of freedom."""


def test_sampling_keeps_the_models_distribution():
    assert chi_squared_of_sampled_tokens() < CHI_SQUARED_LIMIT


def test_that_check_fails_if_a_draft_gets_a_second_chance(monkeypatch):
    """The classic mistake: after a rejection, sampling again without removing the draft's token."""
    sample = GenerationJob._sample

    def generous(job, row):
        first = sample(job, row.copy())
        return first if first[0] == ord("b") else (job._sampler.sample(row, 10**6 + job.known), ())

    monkeypatch.setattr(GenerationJob, "_sample", generous)
    assert chi_squared_of_sampled_tokens() > CHI_SQUARED_LIMIT


@cache
def plain_texts(agents, length):
    return Machine(model()).texts(*(greedy([index], length) for index in range(agents)))


def speedup(row_cost, chance, agents, length, make=fake_model, seed=0, **options):
    """In work, so that the luck of a pace plays no part."""
    texts, random = plain_texts(agents, length), Random(seed)
    guesses = copying(texts, lambda: next(n for n in count() if n > 20 or random.random() > chance))
    machine = Machine(model(make), guesses, row_cost=row_cost, **options)
    assert machine.texts(*(greedy([index], length) for index in range(agents))) == texts
    return length * (1 + row_cost * (agents - 1)) / machine.work


def least_speedup(row_cost, chance, agents):
    def rate(length):
        tokens = sum(chance**place for place in range(length + 1))
        return tokens / (1 + row_cost * (agents * (length + 1) - 1))

    return max(0.97, 0.85 * max(map(rate, range(MAX_DRAFT + 1))) / rate(0))


@pytest.mark.parametrize("make", [fake_model, sampling_model])
@pytest.mark.parametrize(
    ("row_cost", "chance", "agents"),
    [(0.3, 0, 1), (1, 0.9, 1), (0.5, 0.3, 1), (0.9, 0.5, 8), (0.1, 0.7, 1), (0.02, 0.95, 1)],
)
def test_the_policy_comes_near_the_best_fixed_length_and_never_far_below_none(
    row_cost, chance, agents, make
):
    least = least_speedup(row_cost, chance, agents)
    assert speedup(row_cost, chance, agents, 1500 // agents, make) >= least


DISTURBANCES = {
    "none": lambda step, random: 1,
    "a twofold drift": lambda step, random: 2 ** (0.5 + 0.5 * sin(step / 80)),
    "twofold jumps": lambda step, random: 1 + step // 60 % 2,
    "a slow start": lambda step, random: 1 + (step < 40),
    "stalls": lambda step, random: random.uniform(2, 6) if random.random() < 0.15 else 1,
}


@pytest.mark.parametrize(
    "disturbance",
    [
        pytest.param(name, marks=() if name == "stalls" else pytest.mark.full)
        for name in DISTURBANCES
    ],
)
@pytest.mark.parametrize(
    ("row_cost", "chance", "agents"),
    [(1, 0.9, 1), (0.3, 0.2, 1), (0.1, 0.7, 1), (0.9, 0.5, 8), (0.3, 0.3, 8)],
)
def test_so_it_does_when_times_vary_by_30_percent_and_the_pace_changes(
    row_cost, chance, agents, disturbance
):
    gains, length = [], 600 if agents == 1 else 300
    for seed, make in enumerate([fake_model, sampling_model] * 2):

        def pace(step, rows, random=Random(seed)):  # noqa: B008
            return random.uniform(0.7, 1.3) * DISTURBANCES[disturbance](step, random)

        gains.append(speedup(row_cost, chance, agents, length, make, seed, pace=pace))
    assert harmonic_mean(gains) >= least_speedup(row_cost, chance, agents)


def test_a_size_is_not_judged_by_its_first_step():
    compiled = set()

    def pace(step, rows):
        return 1 if rows in compiled else compiled.add(rows) or 5

    assert speedup(0.02, 0.95, 1, 1500, pace=pace) >= least_speedup(0.02, 0.95, 1)


def test_drafts_that_once_were_slow_are_tried_again():
    def pace(step, rows):
        return rows if step < 100 else 1

    assert speedup(0.02, 0.9, 1, 4000, pace=pace) > 2


@pytest.mark.parametrize("sequence", [list, np.array])
def test_the_surer_drafter_is_chosen_for_each_step(sequence):
    request = greedy([1], 600)
    [text] = Machine(model()).texts(request)

    def knowing(parity):
        def guess(history, limit):
            knows = len(history) // 100 % 2 == parity
            tokens = text[len(history) :][:limit] if knows else [WRONG] * limit
            return Guess(sequence(tokens), sequence([0.8 if knows else 0.4] * len(tokens)))

        return drafter(guess, str(parity))

    machine = Machine(model(), knowing(0), knowing(1))
    assert machine.texts(request) == [text]
    assert machine.seconds < 600 / 10


def test_a_plan_that_chooses_keeps_running_ahead_while_nothing_is_guessed():
    machine = Machine(model(sampling_model), drafter(lambda history, limit: []))
    machine.serve(greedy([1], 50))
    assert machine.executor.ahead == 49


@pytest.mark.parametrize("masks", [(), (9,) * 7], ids=["token by token", "block"])
def test_a_graph_drafter_rests_while_useless_and_returns_when_it_pays(masks):
    request, useful_from = greedy([1], 4000), 1500
    [text] = Machine(model(retentions=[Window(9)])).texts(request)
    passes = DraftPasses("graph", masks, bool(masks), 8, True, frozenset())
    machine = Machine(model(retentions=[Window(9)]), passes=passes, row_cost=0.05)
    wasted = []

    def draft(spans):
        [span] = spans
        machine.seconds += 0.1
        wasted.append(span.start < useful_from)
        rows = [*text, *[WRONG] * 20][span.start + (not masks) :][: len(span.tokens)]
        return {"tokens": np.array(rows, np.float32)[:, None] * (span.start >= useful_from)}

    machine.executor.draft = draft
    assert machine.texts(request) == [text]
    assert 0.1 * sum(wasted) < 0.02 * useful_from
    assert machine.seconds < useful_from + 2500 / 2


def queueing(text, right):
    """A device that accepts drafts itself. Its drafter errs after `right(position)` tokens."""
    passes = DraftPasses("graph", (9,) * 7, True, 1, True, frozenset([Paged()]))
    own = model(sampling_model, retentions=[Paged(), Window(9), Recurrent()])
    machine = Machine(own, passes=passes, row_cost=0.05)
    executor, start, asked = own.executor, own.executor.start, Counter()

    def draft(spans, way="by the host"):
        [span] = spans
        check_spans(spans, executor.pools, 8, 8, range(264))
        assert span.tokens[0] in (text[span.start], FORBIDDEN)
        machine.seconds += 0.1 * (way != "queued")
        asked[way] += 1
        rows = np.array([*text, *[WRONG] * 8][span.start :][:8], np.float32)
        rows[1 + right(span.start) :] = WRONG
        return {"tokens": rows[:, None]}

    def draft_next(verified, spans):
        chosen = executor.chosen
        kept = [*map(eq, chosen, verified.tokens[1:]), False].index(False)
        first, *masks = spans[kept].tokens
        rows = draft([evolve(spans[kept], tokens=[chosen[-1 - first], *masks])], "queued")

        def wait():
            machine.seconds += 0.1
            asked["used"] += 1
            asked["from elsewhere"] += spans[kept].start != machine.jobs[0].known - 1
            return rows

        return wait

    executor.draft = draft
    executor.start = lambda spans: evolve(start(spans), draft_next=partial(draft_next, spans[0]))
    return machine, asked


def test_the_device_goes_from_each_verification_to_the_next_draft_while_drafts_pay():
    request = greedy([1], 900)
    [text] = Machine(model(retentions=[Paged(), Window(9), Recurrent()])).texts(request)
    machine, asked = queueing(text, lambda at: 2 + at % 6 if at < 600 else 0)
    assert machine.texts(request) == [text]
    audit(machine.cache.store, [entry.snapshot for entry in machine.cache.entries])
    assert asked["queued"] - 1 <= asked["used"] > 4 * asked["by the host"]
    assert asked["queued"] < machine.steps - 150 and len(machine.rejections()) > 3


@pytest.mark.parametrize("way", ["changes its mode", "replaces a token"])
def test_a_queued_draft_is_not_used_after_a_guide(way):
    class Guide(Masking):
        mode = property(lambda self: way == "changes its mode" and self.count // 20)

        def mask(self, ahead=0):
            is_due = way == "replaces a token" and (self.count + ahead) % 25 == 24
            return np.arange(264) == FORBIDDEN if is_due else None

        def draft_masks(self, draft):
            return [self.mask(1 + ahead) for ahead in range(len(draft))]

        def rejects(self, token):
            self.forced = text[1 + self.count] if token == FORBIDDEN else None
            return token == FORBIDDEN

        def read(self, *token, **more):
            self.forced = None
            return super().read(*token, **more)

    request = greedy([1], 250)
    [text] = Machine(model(retentions=[Paged(), Window(9), Recurrent()])).texts(request)
    machine, asked = queueing(text, lambda at: 7)
    assert machine.texts(evolve(request, guide=Guide)) == [text]
    assert asked["used"] > 15 and not asked["from elsewhere"]


@pytest.mark.parametrize(
    ("masks", "skips_first"), [((), False), ((9,) * 4, False), ((9,) * 4, True)]
)
def test_each_row_of_a_draft_gets_the_noise_of_its_own_request_and_place(masks, skips_first):
    """Where all tokens are equally likely, only the noise tells which will be sampled."""

    def draft(spans):
        noise = [s.inputs.get(DRAFT_NOISE, np.zeros((len(s.tokens), 512))) for s in spans]
        return {"tokens": np.concatenate(noise)[:, :264].argmax(1)[:, None].astype(np.float32)}

    def even_model():
        fake = model(max_outputs=24)
        fake.executor._logits, fake.executor.draft = lambda views: np.zeros(264, np.float32), draft
        return fake

    settings = [{"seed": 1}, {"temperature": 0}, {"seed": 2, "temperature": 0.5}]
    requests = [
        Request(
            prompt=[1] * (1 + at), sampling=SamplingParams(**each), max_tokens=60, ignore_eos=True
        )
        for at, each in enumerate(settings)
    ]
    passes = DraftPasses("graph", masks, skips_first, 8, True, frozenset(), takes_noise=True)
    machine = Machine(even_model(), passes=passes)
    assert machine.texts(*requests) == Machine(even_model()).texts(*requests)
    assert all(job.usage.accepted == job.usage.drafted > 20 for job in machine.jobs)


@pytest.mark.parametrize("guess", [lambda *_: [10**6], lambda *_: 1 / 0])
def test_a_faulty_drafter_fails_the_request_and_not_the_engine(guess):
    machine = Machine(model(), drafter(guess))
    assert isinstance(machine.serve(greedy([1], 9))[0][-1], MagnitudeError)
    assert machine.serve(greedy([1], 1))[0][-1].finish_reason == "length"


def test_nothing_is_drafted_from_an_empty_state():
    machine, lengths = Machine(model(), drafter(lambda history, limit: [])), []

    def propose(jobs, make_room):
        lengths.extend(job.sequence.state.length for job in jobs)
        return {}

    machine.stepper.speculator.policy.propose = propose
    machine.serve(greedy([1], 3))
    assert lengths == [1, 2]
