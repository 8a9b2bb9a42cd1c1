"""Every variant against transformers, from both containers, and at its full size."""

import json
import subprocess
import sys

import pytest
import transformers

from magnitude.api import PAGE_ENTRIES, BlockFormat, Paged, Window
from magnitude.checkpoint import open_checkpoint
from tests.architectures import gemma_models as gemma
from tests.support.full_size import build_graph
from tests.support.graphs import compiled, new_store, run_chunks
from tests.support.parity import (
    check_parity,
    check_quantized,
    convert,
    full_size_graph,
    quantize,
    state_bytes,
)
from tests.support.resources import shared_file

KIB, MIB = 2**10, 2**20


def variants(*by_default):
    return [
        pytest.param(name, marks=() if name in by_default else pytest.mark.full)
        for name in gemma.CONFIGS
    ]


@pytest.mark.parametrize("name", gemma.CONFIGS)
@pytest.mark.parametrize("backend", ["reference", "cpu"])
def test_safetensors_match_transformers(name, backend):
    check_parity(gemma.tiny(name), backend)


@pytest.mark.parametrize("name", gemma.CONFIGS)
@pytest.mark.parametrize("backend", ["reference", pytest.param("cpu", marks=pytest.mark.full)])
def test_converted_models_match_transformers(name, backend):
    check_parity(gemma.tiny(name), backend, gemma.gguf(name))


@pytest.mark.parametrize("name", variants("4-26B"))
@pytest.mark.parametrize("quant", ["q4_0", pytest.param("q4_k_m", marks=pytest.mark.full)])
def test_quantized_files_match_the_reference(name, quant):
    check_quantized(quantize(gemma.gguf(name), quant))


@pytest.mark.full
@pytest.mark.parametrize("name", gemma.CONFIGS)
def test_quantizing_on_load_matches_the_reference(name):
    check_quantized(gemma.tiny(name).folder, quantize="q8_0")


@pytest.mark.parametrize("name", ["4-26B", "4-E2B"])
def test_quantizing_covers_every_matrix_but_the_routers(name):
    graph = build_graph(open_checkpoint(gemma.tiny(name).folder), "q8_0")
    matrices = [tensor for tensor in graph.tensors if len(tensor.shape) > 1]
    floats = [tensor for tensor in matrices if not isinstance(tensor.format, BlockFormat)]
    assert floats == [tensor for tensor in matrices if ".router." in tensor.name]


def test_a_27b_gguf_is_known_by_its_depth_and_gets_its_own_score_scale(tmp_path):
    sizes = {"hidden_size": 64, "intermediate_size": 32, "head_dim": 32, "num_attention_heads": 4}
    settings = gemma.GEMMA3 | sizes | {"num_hidden_layers": 62, "query_pre_attn_scalar": 64 // 4}
    tiny = gemma.make(transformers.Gemma3TextConfig(**settings), tmp_path / "27B")
    gemma.check_logits(tiny, tiny.folder)
    gemma.check_logits(tiny, convert(tiny.folder))


@pytest.mark.parametrize(
    ("name", "kib_a_token", "mib_a_sequence"),
    [
        ("gemma-4-E4B-it", 16, 20),
        ("gemma-4-12B-it", 16, 320),
        ("gemma-4-26B-A4B-it", 20, 200),
        ("gemma-4-31B-it", 80, 800),
        ("gemma-3-4b-it", 5 * 4, 29 * 4),  # 5 global and 29 local layers of 4 KiB a token
    ],
)
def test_published_configs_build_with_the_expected_state(name, kib_a_token, mib_a_sequence):
    assert state_bytes(full_size_graph(f"{name}.json")) == (kib_a_token * KIB, mib_a_sequence * MIB)


@pytest.mark.parametrize("backend", ["reference", "cpu"])
def test_local_layers_hold_only_their_window(backend):
    graph = build_graph(open_checkpoint(gemma.tiny("4-E4B").folder))
    caches = {retention: len(states) for retention, states in graph.state_groups.items()}
    assert caches == {Window(gemma.WINDOW): 2, Paged(): 1}
    with compiled(backend, graph) as plan:
        store = new_store(plan)
        state, (local, whole) = store.sequence(), (pool.page_bytes for pool in plan.pools)
        for pages in range(1, 9):
            run_chunks(plan, range(PAGE_ENTRIES), state=state)
            state.settle()
            assert store.used_bytes == local + pages * whole


@pytest.mark.parametrize("name", ["12B", "26B-A4B"])
def test_synthetic_files_load(name, tmp_path):
    config = json.loads(shared_file(f"data/configs/gemma-4-{name}-it.json").read_text())
    config["text_config"] |= {"hidden_size": 256, "intermediate_size": 256, "vocab_size": 64}
    (tmp_path / "config.json").write_text(json.dumps(config))
    files = [shared_file("tools/synth_gguf.py"), tmp_path / "config.json", tmp_path / "synth.gguf"]
    subprocess.run([sys.executable, *files, "--quant", "q4_0", "--layers", "7"], check=True)
    graph = build_graph(open_checkpoint(tmp_path / "synth.gguf"))
    heads = config["text_config"]["num_global_key_value_heads"]
    assert state_bytes(graph) == (heads * 2 * KIB, 6 * 8 * MIB)
