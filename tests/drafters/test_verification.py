"""Drafts verified by real kernels, on a tiny model of each kind of state."""

from contextlib import closing
from itertools import count

import pytest

from magnitude.engine.speculation.policy import MAX_DRAFT
from magnitude.loader.load import load_model
from magnitude.loader.options import EngineOptions
from tests.architectures.qwen_models import tiny_qwen
from tests.engine.test_core import greedy
from tests.engine.test_prefixes_on_models import KINDS, SLOW, Judge
from tests.engine.test_speculation import Machine, copying
from tests.support.near_ties import greedy_text_without_ties
from tests.support.parity import exactness


@pytest.mark.parametrize("kind", ["plain", "hybrid", "windowed", *SLOW])
def test_logits_are_right_after_a_rejection_at_every_place(kind, backend, tmp_path_factory):
    tiny = KINDS[kind](tmp_path_factory.getbasetemp())
    kv, tolerance = exactness(backend)
    options = EngineOptions(backend=backend, kv=kv, quantize="none", draft="none", context=150)
    places = count(MAX_DRAFT, -1)

    def propose(jobs, _):
        right = tiny.tokens[jobs[0].known :][: min(MAX_DRAFT, jobs[0].room - 1)]
        kept = max(next(places), 0) if jobs[0].generated else 0
        return {jobs[0]: [t ^ (i >= kept) for i, t in enumerate(right)]} if right else {}

    with closing(load_model(tiny.folder, options)) as model:
        machine = Machine(model, copying([]))
        machine.stepper.speculator.policy.propose = propose
        judge = Judge(tiny, 3, len(tiny.tokens), tolerance)
        for delta in machine.serve(judge.request)[0]:
            judge(delta)
    judge.check()
    assert machine.rejections() == set(range(MAX_DRAFT + 1))


@pytest.mark.full_if_native
@pytest.mark.parametrize("variant", ["qwen3", "qwen3.5-text-yarn"])
def test_a_prefix_hit_restores_the_drafters_state_and_no_rejected_draft(variant, backend):
    """A model drafts for itself, so it errs only where its own state is wrong."""
    tiny = tiny_qwen(variant)
    kv, _ = exactness(backend)
    options = EngineOptions(backend=backend, kv=kv, quantize="none", draft=str(tiny.folder))
    text = greedy_text_without_ties(tiny.model, tiny.tokens[:99], 40)
    first, second = greedy(text[:100], 40), greedy([*tiny.tokens[:80], 1, 2], 40)
    with closing(load_model(tiny.folder, options)) as model:
        machine = Machine(model, passes=model.drafting.passes)
        answers = [machine.texts(request)[0] for request in (first, second, first)]
    usage = machine.jobs[0].usage
    assert answers[0] == answers[2] == text
    assert usage.cached_tokens == 99
    assert usage.accepted == usage.drafted > 25
