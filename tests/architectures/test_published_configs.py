"""Every published config belongs to an installed family, and builds at its full size."""

import pytest

from tests.support.parity import full_size_graph, state_bytes
from tests.support.resources import SHARED, shared_file

CONFIGS = sorted(path.name for path in (SHARED / "data/configs").glob("*.json"))


def test_there_are_configs():
    shared_file("data/configs")
    assert CONFIGS


@pytest.mark.parametrize("name", CONFIGS)
def test_it_builds_and_uses_every_tensor(name):
    graph = full_size_graph(name)
    assert graph.outputs["logits"].width == graph.token_limit > 100_000
    assert state_bytes(graph)[0] > 0
