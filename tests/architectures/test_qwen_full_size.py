"""Published Qwen configs build their graphs without weights, and hold the expected state."""

import pytest

from tests.support.parity import full_size_graph, state_bytes
from tests.support.resources import shared_file

# KiB a token, and MiB a sequence to the nearest.
STATE = {
    "Qwen3-0.6B": (112, 0),
    "Qwen3-8B": (144, 0),
    "Qwen3-30B-A3B": (96, 0),
    "Qwen3-30B-A3B-FP8": (96, 0),
    "Qwen3-Next-80B-A3B": (24, 75),
    "Qwen3.5-0.8B": (12, 19),
    "Qwen3.5-4B": (32, 50),
    "Qwen3.5-9B": (32, 50),
    "Qwen3.5-27B": (64, 150),
    "Qwen3.5-35B-A3B": (20, 63),
    "Qwen3.5-122B-A10B": (24, 149),
    "Qwen3.6-27B": (64, 150),
    "Qwen3.6-35B-A3B-NVFP4": (20, 63),
    "Qwen3.8-27B": (64, 150),
}


def test_every_config_is_covered():
    assert {path.stem for path in shared_file("data/configs").glob("Qwen*.json")} == set(STATE)


@pytest.mark.parametrize("name", STATE)
def test_state_sizes(name):
    token, sequence = state_bytes(full_size_graph(f"{name}.json"))
    assert (token / 2**10, round(sequence / 2**20)) == STATE[name]
