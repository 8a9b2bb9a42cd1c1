"""Published block drafters' configs, built for their targets without weights, and the script that
gives them random ones."""

import subprocess
import sys

import pytest
import torch
from attrs import evolve

import magnitude
from benchmarks.random_drafter import tensor_shapes
from benchmarks.shapes import DRAFTERS, drafter_config
from magnitude.api import DraftSource, Paged, StoredTensor, Window, ops
from magnitude.catalog.resolve import open_checkpoint
from magnitude.checkpoint.weights import WeightLoader
from magnitude.interfaces.registry import installed
from magnitude.loader.drafters import join
from magnitude_plugins.drafters import dflash
from tests.drafters.block_models import oracle, published_tensors, tiny_drafter
from tests.support.full_size import full_size_graph
from tests.support.resources import ROOT

CAUSAL, SLIDING, FULL = (Window(2048), "causal"), (Window(2048), "span"), (Paged(), "span")
PUBLISHED = {
    "Qwen3-8B-DFlash": ("Qwen3-8B", 15, [FULL] * 5),
    "Qwen3.6-27B-DFlash": ("Qwen3.6-27B", 15, [CAUSAL] * 4 + [FULL]),
    "Qwen3.8-27B-DFlash2": ("Qwen3.8-27B", 7, [SLIDING] * 5),
    "Qwen3.6-35B-A3B-DFlash2": ("Qwen3.6-35B-A3B-NVFP4", 7, [SLIDING] * 6),
    # There is no config of these targets, so a Qwen3 of their size stands in.
    "Qwen3-4B-DSpark": (None, 7, [FULL] * 5),
    "Muse-Glimmer-30B-DFlash2": (None, 15, [SLIDING] * 5),
}


def target_graph(name, config):
    if name:
        return full_size_graph(name)
    sizes = {key: config[key] for key in ("hidden_size", "vocab_size")}
    sizes["num_hidden_layers"] = config["num_target_layers"]
    return full_size_graph("Qwen3-8B", config=lambda settings: settings | sizes)


def test_every_published_config_is_listed():
    assert set(DRAFTERS) == set(PUBLISHED)


@pytest.mark.parametrize("name", PUBLISHED)
def test_it_builds(name):
    target, drafts, layers = PUBLISHED[name]
    config = drafter_config(name)
    with torch.device("meta"):
        shapes = {key: tuple(t.shape) for key, t in published_tensors(oracle(config)).items()}
    assert tensor_shapes(config) == shapes

    tensors = {key: StoredTensor(key, shape, "BF16", None) for key, shape in shapes.items()}
    checkpoint = evolve(open_checkpoint(tiny_drafter("dflash").folder), config=config)
    checkpoint, graph = evolve(checkpoint, tensors=tensors), target_graph(target, config)
    weights = WeightLoader(checkpoint, installed().formats)
    assert dflash.method_of(checkpoint) == name.split("-")[-1].lower()
    draft = dflash.build(
        DraftSource(
            checkpoint=checkpoint, weights=weights, target=checkpoint, graph=graph, as_model=None
        )
    )
    weights.check_all_taken(())
    assert len(draft.masks) + (not draft.skips_first) == drafts
    found = [v.op for v in join(graph, draft).draft.values if isinstance(v.op, ops.Attention)]
    assert [(op.cache.retention, op.reach) for op in found] == layers


def test_a_random_drafter_runs_quantized_and_changes_no_output(tmp_path):
    drafter = tiny_drafter("dflash2")
    command = [sys.executable, "-m", "benchmarks.random_drafter"]
    command += [drafter.folder / "config.json", tmp_path / "random"]
    subprocess.run(command, check=True, capture_output=True, cwd=ROOT)
    outputs = []
    for draft in ("none", tmp_path / "random"):
        with magnitude.load(drafter.target.folder, backend="reference", draft=draft) as engine:
            prompt = drafter.target.tokens[:20]
            outputs.append(engine.generate(prompt, max_tokens=12, temperature=0).tokens)
    assert outputs[0] == outputs[1]
    again = subprocess.run(command, capture_output=True, text=True, cwd=ROOT)
    assert "already holds weights" in again.stderr
