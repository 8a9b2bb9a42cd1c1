"""Every Qwen variant against transformers, from both containers."""

import pytest

from magnitude.api import BlockFormat, ops
from magnitude.checkpoint import open_checkpoint
from tests.architectures.qwen_models import VARIANTS, converted_qwen, tiny_qwen
from tests.support.full_size import build_graph
from tests.support.parity import check_parity, check_quantized, quantize

FAMILIES = ["qwen2", "qwen3", "qwen3-moe", "qwen3-next", "qwen3.5", "qwen3.5-moe"]
# The converter drops a Qwen's window, and refuses dense layers among Qwen3's experts.
CONVERTIBLE = [v for v in VARIANTS if v not in ("qwen2-window", "qwen3-moe-partly-dense")]


def by_default(chosen, among):
    return [v if v in chosen else pytest.param(v, marks=pytest.mark.full) for v in among]


@pytest.fixture
def root(tmp_path_factory):
    return tmp_path_factory.getbasetemp()


@pytest.mark.parametrize("variant", VARIANTS)
def test_safetensors_on_reference(variant, root):
    check_parity(tiny_qwen(variant, root), "reference")


@pytest.mark.parametrize("variant", by_default(["qwen3-moe", "qwen3.5"], VARIANTS))
def test_safetensors_on_cpu(variant, root):
    check_parity(tiny_qwen(variant, root), "cpu")


@pytest.mark.parametrize("variant", by_default(FAMILIES, CONVERTIBLE))
def test_gguf_on_reference(variant, root):
    check_parity(tiny_qwen(variant, root), "reference", converted_qwen(variant, root))


@pytest.mark.parametrize("variant", by_default(["qwen3.5-moe"], CONVERTIBLE))
def test_gguf_on_cpu(variant, root):
    check_parity(tiny_qwen(variant, root), "cpu", converted_qwen(variant, root))


@pytest.mark.parametrize("variant", by_default(["qwen3.5-moe"], FAMILIES))
def test_quantized_by_llama_cpp(variant, root):
    check_quantized(quantize(converted_qwen(variant, root), "q4_k_m"))


@pytest.mark.full
@pytest.mark.parametrize("variant", FAMILIES)
def test_quantized_while_loading(variant, root):
    check_quantized(tiny_qwen(variant, root).folder, quantize="q8_0")


@pytest.mark.parametrize("variant", ["qwen3-next", "qwen3.5-moe"])
def test_quantizing_spares_only_routers_and_tiny_gates(variant, root):
    graph = build_graph(open_checkpoint(tiny_qwen(variant, root).folder), "q8_0")
    matrices = [value.op.weight for value in graph.values if isinstance(value.op, ops.Linear)]
    spared = sorted(m.rows for m in matrices if not isinstance(m.format, BlockFormat))
    shared_gates, decays_and_strengths, routers = [1] * 3, [6] * 4, [8] * 3
    assert spared == shared_gates + decays_and_strengths + routers
