"""The CPU computes some of a GPU's experts, from weights as their file has them."""

import numpy as np
import pytest

from magnitude import api
from magnitude.interfaces.registry import installed
from magnitude.testing.cases.case import Data
from magnitude.testing.comparison import row_errors
from tests.gpus.graphs import matrix
from tests.support.edits import by_default

EXPERTS, SLOTS, ROWS = 5, 3, 23


def experts_of(output):
    (experts,) = {*api.Graph({"out": output}, 8).with_offloading().offloaded.values()}
    return experts


@pytest.mark.parametrize("threads", by_default([3], [1, 3]))
@pytest.mark.parametrize("name", by_default(["Q6_K"], installed().formats))
def test_the_slots_that_it_is_given_and_no_others(name, threads):
    data, random = Data(8), np.random.default_rng(0)
    columns = api.round_up(300, installed().formats[name].block)
    weight, x = matrix(data, name, EXPERTS, 37, columns), data.normal(columns)
    experts = experts_of(api.stacked_linear(x, weight, data.normal(SLOTS)))
    arrays = api.ExpertArrays(
        stored=np.zeros((EXPERTS, experts.stored_bytes), np.uint8),
        source=random.normal(size=(ROWS, columns)).astype(np.float32),
        indices=random.integers(-1, EXPERTS, (ROWS, SLOTS)).astype(np.float32),
        output=np.empty((ROWS, SLOTS * 37), np.float32),
    )
    arrays.indices[0] = 2, -1, 4
    arrays.stored[:, : weight.nbytes // EXPERTS] = weight.read(0, weight.rows).reshape(EXPERTS, -1)
    expected = np.einsum("tsrc,tc->tsr", weight.floats()[arrays.indices.astype(int)], arrays.source)
    worker = api.open_cpu(threads).expert_worker({experts: arrays})
    for rows in (1, ROWS, 4):
        own = (arrays.indices >= 0) & (np.arange(ROWS) < rows)[:, None]
        arrays.output[:] = 7
        worker.start(experts, rows, len({*arrays.indices[own]}))
        worker.finish()
        got = arrays.output.reshape(expected.shape)
        assert (got[~own] == 7).all()
        assert row_errors(got[own], expected[own]).max() < 0.03


@pytest.mark.parametrize(
    ("between", "apart"),
    [
        (lambda hidden: api.apply("silu", api.minimum(hidden, 7)) * hidden, True),
        (lambda hidden: hidden - hidden.mean(0, keepdims=True), False),
        (lambda hidden: hidden * api.position(), False),
    ],
)
def test_only_slots_that_do_not_mix_can_be_taken(between, apart):
    x, chosen = (data := Data(8)).normal(32), data.normal(SLOTS)
    up, down = (matrix(data, "F32", EXPERTS, 32, 32) for _ in range(2))
    hidden = between(api.stacked_linear(x, up, chosen))
    assert bool(experts_of(api.stacked_linear(hidden, down, chosen)).output) == apart
