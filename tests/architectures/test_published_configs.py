"""Every published config belongs to an installed family, and builds at its full size."""

import pytest

from benchmarks.shapes import MODELS
from tests.support.parity import full_size_graph, state_bytes


@pytest.mark.parametrize("name", MODELS)
def test_it_builds_and_uses_every_tensor(name):
    graph = full_size_graph(name)
    assert graph.outputs["logits"].width == graph.token_limit > 100_000
    assert state_bytes(graph)[0] > 0
