"""What a Qwen checkpoint cannot ask for gets one error that names it."""

import pytest
from attrs import evolve

from magnitude.api import CheckpointError, UnsupportedError
from magnitude.catalog.resolve import open_checkpoint
from tests.architectures.qwen_models import ROPE, converted_qwen, tiny_qwen
from tests.support.edits import with_settings
from tests.support.full_size import build_graph
from tests.support.parity import rewritten

HUGE = 2**31 - 1


@pytest.fixture
def folder():
    return tiny_qwen("qwen3.5-moe").folder


@pytest.fixture
def gguf():
    return converted_qwen("qwen3.5-moe")


@pytest.mark.parametrize(
    ("changes", "error", "cause"),
    [
        ({"hidden_act": "gelu"}, UnsupportedError, "gelu"),
        ({"output_gate_type": "sigmoid"}, UnsupportedError, "output_gate_type"),
        ({"attn_output_gate": False}, UnsupportedError, "attn_output_gate"),
        ({"layer_types": ["mamba"] * 3}, UnsupportedError, "mamba"),
        ({"rope_parameters": {"rope_type": "dynamic"}}, UnsupportedError, "dynamic"),
        ({"num_hidden_layers": 2}, UnsupportedError, "does not use: .*layers.2"),
        ({"num_hidden_layers": HUGE}, CheckpointError, "num_hidden_layers"),
        ({"layer_types": ["full_attention"]}, CheckpointError, "layer_types"),
        ({"head_dim": HUGE}, CheckpointError, "a head of"),
        ({"linear_key_head_dim": HUGE}, CheckpointError, "a head of"),
        ({"rope_parameters": ROPE | {"partial_rotary_factor": 1e30}}, CheckpointError, "RoPE"),
        ({"num_key_value_heads": 3}, CheckpointError, "cannot share"),
        ({"linear_num_key_heads": 4}, CheckpointError, "cannot share"),
        ({"linear_num_value_heads": HUGE - 1}, CheckpointError, "in_proj_qkv"),
        ({"linear_conv_kernel_dim": 2}, CheckpointError, "conv1d"),
        ({"linear_conv_kernel_dim": 1}, CheckpointError, "linear_conv_kernel_dim"),
        ({"num_experts": HUGE}, CheckpointError, "mlp.gate"),
        ({"num_experts_per_tok": 9}, CheckpointError, "9 of 8 experts"),
        ({"moe_intermediate_size": None}, CheckpointError, "moe_intermediate_size"),
    ],
)
def test_config(changes, error, cause, folder):
    with pytest.raises(error, match=cause):
        build_graph(with_settings(folder, changes))


@pytest.mark.parametrize(
    ("changes", "error", "cause"),
    [
        ({"attention.causal": False}, UnsupportedError, "causal"),
        ({"rope.scaling.yarn_ext_factor": 0.5}, UnsupportedError, "yarn_ext_factor"),
        ({"rope.scaling.type": "longrope"}, UnsupportedError, "longrope"),
        ({"block_count": 2}, UnsupportedError, "does not use: blk.2"),
        ({"block_count": HUGE}, CheckpointError, "block_count"),
        ({"nextn_predict_layers": 3}, CheckpointError, "nextn_predict_layers"),
        ({"attention.head_count": None}, CheckpointError, "attention.head_count"),
        ({"attention.recurrent_layers": [True]}, CheckpointError, "recurrent_layers"),
        ({"ssm.inner_size": 769}, CheckpointError, "ssm.inner_size"),
        ({"rope.dimension_count": 66}, CheckpointError, "RoPE"),
    ],
)
def test_gguf_metadata(changes, error, cause, gguf):
    with pytest.raises(error, match=cause):
        build_graph(with_settings(gguf, changes))


def test_gguf_for_rotated_activations(gguf):
    checkpoint = open_checkpoint(gguf)
    with pytest.raises(UnsupportedError, match="hadamard"):
        build_graph(evolve(checkpoint, config={**checkpoint.config, "prism.hadamard.version": 1}))


def test_safetensors_for_rotated_activations(folder, tmp_path):
    copy = rewritten(folder, tmp_path / "copy")
    (copy / "hadamard_packing.json").write_text("{}")
    with pytest.raises(UnsupportedError, match="hadamard"):
        build_graph(open_checkpoint(copy))


@pytest.mark.parametrize(
    "missing",
    ["lm_head.weight", "experts.5.up_proj.weight", "q_norm.weight", "shared_expert_gate.weight"],
)
def test_a_missing_tensor(missing, folder):
    checkpoint = open_checkpoint(folder)
    tensors = {name: t for name, t in checkpoint.tensors.items() if not name.endswith(missing)}
    with pytest.raises(CheckpointError, match=f"lacks the tensor .*{missing}"):
        build_graph(evolve(checkpoint, tensors=tensors))
