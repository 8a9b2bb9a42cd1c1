"""The files that speed is measured on have the published models' shapes."""

import subprocess

import numpy as np
import pytest

from benchmarks.shapes import MODELS, model_config
from benchmarks.synth_gguf import can_write, write_gguf
from magnitude.api import ops
from magnitude.catalog.resolve import open_checkpoint
from tests.architectures.deepseek_models import published_v4_name
from tests.support.edits import one_pass_logits
from tests.support.full_size import build_graph, full_size_graph, state_bytes
from tests.support.resources import peer

NARROW = {"hidden_size": 256, "intermediate_size": 256, "moe_intermediate_size": 32}
NARROW |= {"vocab_size": 320, "num_experts": 16, "n_routed_experts": 16, "num_experts_per_tok": 4}
NARROW |= {"ngram_vocab_size_base": 100, "engram_vocab_size": 100}
NAMES = [name for name, config in MODELS.items() if can_write(config)]


def narrowed(config):
    text = config.get("text_config", config)
    text |= {key: size for key, size in NARROW.items() if text.get(key)}
    return config


def as_published(shapes):
    return {published_v4_name(key): shape for key, shape in shapes.items()}


@pytest.mark.full
@pytest.mark.parametrize("name", NAMES)
def test_a_file_holds_the_state_of_the_model_that_transformers_builds(name, tmp_path):
    write_gguf(tmp_path / "random.gguf", name, narrowed(model_config(name)))
    graph = build_graph(open_checkpoint(tmp_path / "random.gguf"))
    expected = full_size_graph(name, as_published if "V4" in name else None, narrowed)
    assert (state_bytes(graph), graph.context) == (state_bytes(expected), expected.context)


@pytest.mark.full
@pytest.mark.parametrize(
    ("name", "layers", "searches"),
    [
        ("DeepSeek-V3.2", 1, {(1, 0)}),
        ("DeepSeek-V4-Flash", 4, {(1, 0)}),
        ("DeepSeek-V4.1-Flash", 3, {(1, 0), (8, 0), (1, 8)}),
        ("DeepSeek-V4.1-Flash", 5, {(1, 0), (8, 0), (1, 8)}),
    ],
)
def test_a_few_layers_have_every_indexer_and_run_in_both_engines(name, layers, searches, tmp_path):
    write_gguf(path := tmp_path / "random.gguf", name, narrowed(model_config(name)), layers=layers)
    found = [value.op for value in build_graph(open_checkpoint(path)).values]
    assert {(op.block, op.within) for op in found if isinstance(op, ops.TopEntries)} == searches
    assert 0.3 < np.std(one_pass_logits(path, range(9))) < 3
    command = [
        peer("bin/llama-bench"),
        "-m",
        path,
        "-p",
        "9",
        "-n",
        "1",
        "-r",
        "1",
        "-t",
        "1",
        "-v",
    ]
    result = subprocess.run(command, capture_output=True, text=True, errors="replace")
    assert result.returncode == 0, result.stderr[-2000:]
