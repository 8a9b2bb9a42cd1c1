"""Ranking and reducing arrays as long as a vocabulary."""

import numpy as np
import pytest

from magnitude import api
from magnitude.testing.cases.case import Data
from magnitude.testing.schedules import Feed
from tests.gpus.comparing import beside_reference

pytest.importorskip("torch")
FULL = pytest.mark.full


def two_sequences(run):
    run.step(Feed(run.store.sequence(), 3, outputs=2), Feed(run.store.sequence(), 1))


@pytest.mark.parametrize(
    ("shape", "count"),
    [
        ((2, 1500), 4),
        pytest.param((9000,), 1, marks=FULL),
        pytest.param((2300,), 1100, marks=FULL),
        pytest.param((9000,), 1100, marks=FULL),
        pytest.param((248320,), 16, marks=FULL),
    ],
)
def test_top_k_puts_the_earliest_of_equals_first(device, shape, count):
    data = Data(3)
    rows = data.random.normal(0, 3, (3, *shape)).round()
    rows[0] = -np.inf
    rows[2, ..., -1] = 99
    got, _ = beside_reference(
        device, data, {"best": api.top_k(data.given(rows), count)}, two_sequences
    )
    expected = np.argsort(-rows, axis=-1, kind="stable")[[1, 2, 0], ..., :count]
    assert np.array_equal(got["best"], expected.reshape(3, -1))


@FULL
def test_the_probabilities_of_the_best_tokens(device):
    data = Data(3)
    logits = data.normal(2, 20001, size=3)
    outputs = {"shares": api.gather(api.softmax(logits), api.top_k(logits, 3))}
    got, expected = beside_reference(device, data, outputs, two_sequences)
    np.testing.assert_allclose(got["shares"], expected["shares"], rtol=1e-4)
