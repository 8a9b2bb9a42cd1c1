"""Every DeepSeek variant, and GLM-4.7-Flash, against transformers, from both containers."""

import pytest

from magnitude.api import BlockFormat, ops
from magnitude.catalog.resolve import open_checkpoint
from tests.architectures.deepseek_models import VARIANTS, converted, published, tiny_deepseek
from tests.support.edits import assert_same_logits, by_default
from tests.support.full_size import build_graph
from tests.support.parity import check_parity, check_quantized, quantize

FULL = pytest.mark.full
WIDE = ["glm-wide", "v3.2-wide", "v4-wide"]
NARROW = [variant for variant in VARIANTS if variant not in WIDE]
LATENT = ["v2-lite", "v2", "v3", "glm", "v3.2"]


@pytest.fixture
def root(tmp_path_factory):
    return tmp_path_factory.getbasetemp()


@pytest.mark.full_if_native
@pytest.mark.parametrize("variant", by_default(["v3.2", "v4"], NARROW))
def test_safetensors(variant, root, backend):
    check_parity(tiny_deepseek(variant, root), backend)


@FULL
@pytest.mark.parametrize("variant", WIDE)
def test_heads_of_the_published_sizes(variant, root, native):
    check_parity(tiny_deepseek(variant, root), native)


@pytest.mark.parametrize("variant", by_default([*LATENT, "v4"], NARROW))
def test_the_publishers_names_and_settings(variant, root):
    assert_same_logits(tiny_deepseek(variant, root), open_checkpoint(published(variant, root)))


# GGUF has no keys for what the unusual variants change.
@pytest.mark.parametrize("variant", by_default([*LATENT, "v4"], [*LATENT, "v4", "v4-long"]))
def test_gguf_in_one_pass(variant, root):
    assert_same_logits(tiny_deepseek(variant, root), open_checkpoint(converted(variant, root)))


@FULL
@pytest.mark.parametrize("variant", LATENT)
def test_gguf(variant, root, backend):
    check_parity(tiny_deepseek(variant, root), backend, converted(variant, root))


@FULL
def test_v4_gguf_on_reference(root):
    check_parity(tiny_deepseek("v4", root), "reference", converted("v4", root))


@FULL
@pytest.mark.parametrize("container", [published, converted])
def test_v4_with_its_mxfp4_experts(container, root, native):
    """The converter takes V4's experts in no other type, so its GGUF is always quantized."""
    check_quantized(container("v4", root), native)


@pytest.mark.parametrize("variant", ["v2-lite", "v3", "glm", "v3.2", "v4"])
@pytest.mark.full
def test_quantized_by_llama_cpp(variant, root, native):
    # llama.cpp lets only models of 26 or 27 layers leave this key out.
    flags = ["--override-kv", "deepseek2.attention.q_lora_rank=int:0"] * (variant == "v2-lite")
    check_quantized(
        quantize(converted(variant, root), "q4_k_m", "--allow-requantize", *flags), native
    )


@FULL
@pytest.mark.parametrize("variant", ["v2-lite", "v3.2", "v4"])
def test_quantized_while_loading(variant, root, native):
    check_quantized(tiny_deepseek(variant, root).folder, native, quantize="q8_0")


@pytest.mark.parametrize(
    ("variant", "steering"),
    [("v3.2", {"mlp.gate", "weights_proj"}), ("v4", {"ffn.gate", "weights_proj", "hc_"})],
)
def test_quantizing_spares_only_the_matrices_that_steer(variant, steering, root):
    graph = build_graph(open_checkpoint(tiny_deepseek(variant, root).folder), "q8_0")
    for matrix in (value.op.weight for value in graph.values if isinstance(value.op, ops.Linear)):
        steers = any(part in matrix.name for part in steering) and "gate_proj" not in matrix.name
        assert isinstance(matrix.format, BlockFormat) != steers, matrix.name
