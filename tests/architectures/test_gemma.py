"""Every Gemma variant against transformers, from both containers, and quantized."""

import gguf
import pytest
import transformers

from magnitude.api import PAGE_ENTRIES, BlockFormat, Paged, Window
from magnitude.catalog.resolve import open_checkpoint
from tests.architectures import gemma_models as gemma
from tests.support.cache_formats import check_cache_format
from tests.support.edits import assert_same_logits, by_default, synthetic_gguf
from tests.support.full_size import build_graph
from tests.support.graphs import compiled, new_store, run_chunks
from tests.support.parity import check_parity, check_quantized, convert, quantize

DISTINCT = ["3-4B", "4-12B", "4-26B", "4-E2B"]
"""The others' graphs are like one of these."""


@pytest.mark.parametrize("name", gemma.CONFIGS)
def test_safetensors_in_one_pass(name):
    assert_same_logits(gemma.tiny(name), gemma.tiny(name).folder)


@pytest.mark.parametrize("name", by_default(DISTINCT, gemma.CONFIGS))
def test_gguf_in_one_pass(name):
    assert_same_logits(gemma.tiny(name), gemma.gguf(name))


@pytest.mark.full_if_native
@pytest.mark.parametrize("name", by_default(["4-E2B"], gemma.CONFIGS))
def test_safetensors_under_every_schedule(name, backend):
    check_parity(gemma.tiny(name), backend)


@pytest.mark.full
@pytest.mark.parametrize("name", DISTINCT)
def test_gguf_under_every_schedule(name, backend):
    check_parity(gemma.tiny(name), backend, gemma.gguf(name))


@pytest.mark.full
@pytest.mark.parametrize(
    ("name", "quant"), [*((name, "q4_k_m") for name in DISTINCT), ("4-26B", "q4_0")]
)
def test_quantized_by_llama_cpp(name, quant, native):
    check_quantized(quantize(gemma.gguf(name), quant), native)


@pytest.mark.full
@pytest.mark.parametrize("name", gemma.CONFIGS)
def test_quantized_while_loading(name, native):
    check_quantized(gemma.tiny(name).folder, native, quantize="q8_0")


@pytest.mark.parametrize("name", ["4-26B", "4-E2B"])
def test_quantizing_covers_every_matrix_but_the_routers(name):
    graph = build_graph(open_checkpoint(gemma.tiny(name).folder), "q8_0")
    matrices = [tensor for tensor in graph.tensors if len(tensor.shape) > 1]
    floats = [tensor for tensor in matrices if not isinstance(tensor.format, BlockFormat)]
    assert floats == [tensor for tensor in matrices if ".router." in tensor.name]


@pytest.mark.full
def test_a_27b_gguf_is_known_by_its_depth_and_gets_its_own_score_scale(tmp_path):
    sizes = {"hidden_size": 64, "intermediate_size": 32, "head_dim": 32, "num_attention_heads": 4}
    settings = gemma.GEMMA3 | sizes | {"num_hidden_layers": 62, "query_pre_attn_scalar": 64 // 4}
    tiny = gemma.make(transformers.Gemma3TextConfig(**settings), tmp_path / "27B")
    assert_same_logits(tiny, tiny.folder)
    assert_same_logits(tiny, convert(tiny.folder))


def test_local_layers_hold_only_their_window(backend):
    graph = build_graph(open_checkpoint(gemma.tiny("4-E2B").folder))
    caches = {retention: len(states) for retention, states in graph.state_groups.items()}
    assert caches == {Window(gemma.WINDOW): 2, Paged(): 1}
    with compiled(backend, graph, threads=None) as executor:
        store = new_store(executor)
        state, (local, whole) = store.sequence(), (pool.page_bytes for pool in executor.pools)
        for pages in range(1, 9):
            run_chunks(executor, range(PAGE_ENTRIES), state=state)
            state.settle()
            assert store.used_bytes == local + pages * whole


@pytest.mark.full
@pytest.mark.parametrize("name", ["gemma-4-12B-it", "gemma-4-26B-A4B-it"])
def test_synthetic_files_with_published_heads(name, native, tmp_path):
    sizes = {"hidden_size": 256, "intermediate_size": 256, "vocab_size": 320, "num_experts": 16}
    path = synthetic_gguf(name, tmp_path, sizes, quant="q4_0", layers=6)
    # Its gains of 1 give scores a deviation of 16 or more, and the tolerance is derived for 2.
    for tensor in gguf.GGUFReader(path, "r+").tensors:
        if tensor.name.endswith("q_norm.weight"):
            tensor.data[:] = 2 * len(tensor.data) ** -0.5
    check_quantized(path, native, length=70)


@pytest.mark.full
@pytest.mark.parametrize("kv", ["k8v4", "k8v8"])
def test_quantized_caches_with_published_heads(kv, native):
    check_cache_format(gemma.tiny("4-12B-published-heads"), native, kv)
