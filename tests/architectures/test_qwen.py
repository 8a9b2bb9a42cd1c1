"""Every Qwen variant against transformers, from both containers, and quantized."""

import pytest

from magnitude.api import BlockFormat, ops
from magnitude.catalog.resolve import open_checkpoint
from tests.architectures.qwen_models import VARIANTS, converted_qwen, tiny_qwen
from tests.support.cache_formats import check_cache_format
from tests.support.edits import assert_same_logits, by_default, synthetic_gguf
from tests.support.full_size import build_graph
from tests.support.parity import check_parity, check_quantized, quantize

FAMILIES = ["qwen2", "qwen3", "qwen3-moe", "qwen3-next", "qwen3.5", "qwen3.5-moe"]
# The converter drops a Qwen's window, and refuses dense layers among Qwen3's experts.
CONVERTIBLE = [v for v in VARIANTS if v not in ("qwen2-window", "qwen3-moe-partly-dense")]


@pytest.mark.parametrize("variant", VARIANTS)
def test_safetensors_in_one_pass(variant):
    assert_same_logits(tiny_qwen(variant), tiny_qwen(variant).folder)


@pytest.mark.parametrize("variant", by_default([*FAMILIES, "qwen3.5-text-yarn"], CONVERTIBLE))
def test_gguf_in_one_pass(variant):
    assert_same_logits(tiny_qwen(variant), converted_qwen(variant))


@pytest.mark.parametrize("variant", by_default(["qwen3.5-moe"], VARIANTS))
def test_safetensors_under_every_schedule(variant, backend):
    check_parity(tiny_qwen(variant), backend)


@pytest.mark.full
@pytest.mark.parametrize("variant", FAMILIES)
def test_gguf_under_every_schedule(variant, backend):
    check_parity(tiny_qwen(variant), backend, converted_qwen(variant))


@pytest.mark.full
@pytest.mark.parametrize("variant", FAMILIES)
def test_quantized_by_llama_cpp(variant, native):
    check_quantized(quantize(converted_qwen(variant), "q4_k_m"), native)


@pytest.mark.full
@pytest.mark.parametrize(
    ("variant", "recipe"), [*((variant, "q8_0") for variant in FAMILIES), ("qwen3.5-moe", "q4_k")]
)
def test_quantized_while_loading(variant, recipe, native):
    check_quantized(tiny_qwen(variant).folder, native, quantize=recipe)


@pytest.mark.parametrize("variant", ["qwen3-next", "qwen3.5-moe"])
def test_quantizing_spares_only_routers_and_tiny_gates(variant):
    graph = build_graph(open_checkpoint(tiny_qwen(variant).folder), "q8_0")
    matrices = [value.op.weight for value in graph.values if isinstance(value.op, ops.Linear)]
    spared = sorted(m.rows for m in matrices if not isinstance(m.format, BlockFormat))
    shared_gates, decays_and_strengths, routers = [1] * 3, [6] * 4, [8] * 3
    assert spared == shared_gates + decays_and_strengths + routers


@pytest.mark.full
@pytest.mark.parametrize("name", ["Qwen3-0.6B", "Qwen3.5-0.8B", "Qwen3.5-35B-A3B"])
def test_synthetic_files_with_published_heads(name, native, tmp_path):
    sizes = {"hidden_size": 256, "intermediate_size": 256, "vocab_size": 320, "num_experts": 16}
    check_quantized(synthetic_gguf(name, tmp_path, sizes, layers=4), native, length=70)


@pytest.mark.full
@pytest.mark.parametrize("kv", ["k8v4", "k8v8"])
def test_quantized_caches_with_published_heads(kv, native):
    check_cache_format(tiny_qwen("qwen3.5-published-heads"), native, kv)
