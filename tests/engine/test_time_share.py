"""A stream and a long prompt share the device's time, by a clock that counts work."""

import pytest

from magnitude.engine.jobs import GenerationJob
from tests.engine.test_core import greedy
from tests.engine.test_overlap import sampling_model
from tests.engine.test_speculation import Machine, copying, model
from tests.support.fake_model import fake_model

PROMPT = 6000


@pytest.mark.parametrize("make", [fake_model, sampling_model])
@pytest.mark.parametrize("row_cost", [0.01, 0.1])
def test_the_stream_keeps_a_quarter_of_its_speed_and_the_prompt_most_of_its(make, row_cost):
    machine = Machine(
        model(make, max_rows=512, context=8192), row_cost=row_cost, pace=lambda *_: 0.01
    )
    stepper, said, read = machine.stepper, [], []
    stepper.enter([GenerationJob(machine.model, greedy([1]), said.append, 4000)])
    while not said:
        stepper.step()
    began = machine.work
    stepper.enter([GenerationJob(machine.model, greedy([2] * PROMPT), read.append, 1)])
    while not read:
        stepper.step()
    took, alone = machine.work - began, PROMPT * row_cost + PROMPT / 512
    assert len(said) / took >= 0.25 and alone / took >= 0.6


def test_a_slow_device_reads_small_chunks_beside_a_stream():
    machine = Machine(model(max_rows=512), row_cost=0.1, pace=lambda *_: 0.1)
    machine.serve(greedy([1], 100), greedy([2] * 1000, 1))
    assert max(len(span.tokens) for span in machine.spans[2:]) == 64


@pytest.mark.parametrize("make", [fake_model, sampling_model])
def test_a_stream_keeps_its_drafts_beside_a_prompt(make):
    def machine(*drafters):
        costs = {"row_cost": 0.02, "pace": lambda *_: 0.01}
        return Machine(model(make, max_rows=512, context=8192), *drafters, **costs)

    (text,) = machine().texts(greedy([1], 1500))
    drafting, said, read = machine(copying([text])), [], []
    stepper = drafting.stepper
    stepper.enter([GenerationJob(drafting.model, greedy([1]), said.append, 1500)])
    while len(said) < 300:
        stepper.step()
    began, before = drafting.work, len(said)
    stepper.enter([GenerationJob(drafting.model, greedy([2] * PROMPT), read.append, 1)])
    while not read:
        stepper.step()
    took = drafting.work - began
    assert (len(said) - before) / took >= 0.25 * before / began > 1
    assert (PROMPT * 0.02 + PROMPT / 512) / took >= 0.6
    assert [delta.tokens[0] for delta in said] == text[1 : 1 + len(said)]
