"""Each other way in which published checkpoints store the same Qwen."""

import re

import pytest
import torch

from magnitude.api import fusion
from magnitude.checkpoint import open_checkpoint
from tests.architectures.qwen_models import (
    ROPE,
    YARN,
    assert_same_logits,
    converted_qwen,
    tiny_qwen,
    with_settings,
)
from tests.support.full_size import build_graph
from tests.support.parity import convert, quantize, rewritten


@pytest.fixture
def root(tmp_path_factory):
    return tmp_path_factory.getbasetemp()


def without_merging(conversion):
    conversion.get_model_class("Qwen3_5ForCausalLM")._SHARED_INPUT_MERGES = ()


def without_untangling(conversion):
    model = conversion.get_model_class("Qwen3NextForCausalLM")
    untangle = model.modify_tensors

    def modify(self, tensor, name, layer):
        if "in_proj_qkvz" in name:
            return [(f"blk.{layer}.ssm_in.weight", tensor)]
        return untangle(self, tensor, name, layer)

    model.modify_tensors = modify


@pytest.mark.parametrize(
    ("variant", "flags", "prepare", "tensor"),
    [
        ("qwen2", ["--fuse-qkv"], None, "blk.0.attn_qkv.bias"),
        ("qwen3-moe", ["--fuse-qkv"], None, "blk.0.attn_qkv.weight"),
        ("qwen3-next", [], None, "blk.0.ssm_ba.weight"),
        ("qwen3-next", [], without_untangling, "blk.0.ssm_in.weight"),
        ("qwen3-next", ["--fuse-gate-up-exps"], None, "blk.0.ffn_gate_up_exps.weight"),
        ("qwen3.5", [], None, "blk.0.attn_qkv_gate.weight"),
        ("qwen3.5", [], None, "blk.0.ssm_beta_alpha.weight"),
        ("qwen3.5", [], without_merging, "blk.0.ssm_alpha.weight"),
        ("qwen3.5", ["--fuse-qkv"], None, "blk.1.attn_qkv.weight"),
        ("qwen3.5-moe", ["--fuse-qkv"], None, "blk.1.attn_qkv.weight"),
        ("qwen3.5-moe", ["--fuse-gate-up-exps"], None, "blk.0.ffn_gate_up_exps.weight"),
    ],
)
def test_gguf_layouts(variant, flags, prepare, tensor, root):
    checkpoint = open_checkpoint(converted_qwen(variant, root, *flags, prepare=prepare))
    assert tensor in checkpoint.tensors
    assert_same_logits(tiny_qwen(variant, root), checkpoint)


@pytest.mark.parametrize(
    "variant", ["qwen3-yarn-tuned", "qwen3-yarn-distilled", "qwen3.5-text-yarn"]
)
def test_yarn_in_gguf(variant, root):
    assert_same_logits(tiny_qwen(variant, root), open_checkpoint(converted_qwen(variant, root)))


def test_split_matrices_stay_quantized_and_run_in_one_step(root):
    path = quantize(converted_qwen("qwen3.5", root, "--fuse-qkv"), "q8_0")
    steps = fusion.fuse(build_graph(open_checkpoint(path)))
    widest = [s for s in steps if isinstance(s, fusion.Projection) and len(s.products) == 4]
    assert len(widest) == 3  # query, key, value and gate; or qkv, a, b and z
    assert all(step.norm for step in widest)
    assert {weight.format.name for step in widest for weight in step.weights} == {"Q8_0"}


def fused_experts(tensors):
    result = {name: t for name, t in tensors.items() if ".experts." not in name}
    for layer in {name.split(".experts.")[0] for name in tensors.keys() - result.keys()}:
        gate, up, down = (
            torch.stack([tensors[f"{layer}.experts.{i}.{part}_proj.weight"] for i in range(8)])
            for part in ("gate", "up", "down")
        )
        result[f"{layer}.experts.gate_up_proj"] = torch.cat([gate, up], 1)
        result[f"{layer}.experts.down_proj"] = down
    return result


def as_mlx_converts(tensors):
    result = {}
    hybrid = any("linear_attn" in name for name in tensors)
    wrapped = any("language_model" in name for name in tensors)
    for name, tensor in fused_experts(tensors).items():
        if wrapped:
            name = re.sub(r"^model\.visual", "vision_tower", name)
            name = re.sub(r"^model\.language_model", "language_model.model", name)
            name = re.sub(r"^lm_head", "language_model.lm_head", name)
        if "conv1d" in name:
            tensor = tensor.transpose(1, 2)
        elif hybrid and name.endswith("norm.weight") and "linear_attn" not in name:
            tensor = tensor + 1
        if name.endswith("experts.gate_up_proj"):
            for part, half in zip(("gate", "up"), tensor.chunk(2, 1), strict=True):
                result[name.replace("experts.gate_up_proj", f"switch_mlp.{part}_proj.weight")] = (
                    half
                )
        else:
            result[name.replace("experts.down_proj", "switch_mlp.down_proj.weight")] = tensor
    return result


@pytest.mark.parametrize(
    ("variant", "layout", "tensor"),
    [
        ("qwen3-moe", fused_experts, "model.layers.0.mlp.experts.gate_up_proj"),
        ("qwen3.5-moe", fused_experts, "model.language_model.layers.0.mlp.experts.gate_up_proj"),
        ("qwen3.5-moe", dict, "model.language_model.layers.0.mlp.experts.7.up_proj.weight"),
        ("qwen3.5-moe", dict, "model.visual.pos_embed.weight"),
        ("qwen3-moe", as_mlx_converts, "model.layers.0.mlp.switch_mlp.up_proj.weight"),
        ("qwen3-next", as_mlx_converts, "model.layers.0.mlp.switch_mlp.up_proj.weight"),
        ("qwen3.5", as_mlx_converts, "vision_tower.pos_embed.weight"),
        ("qwen3.5-moe", as_mlx_converts, "language_model.lm_head.weight"),
    ],
)
def test_safetensors_layouts(variant, layout, tensor, root, tmp_path):
    tiny = tiny_qwen(variant, root)
    checkpoint = open_checkpoint(rewritten(tiny.folder, tmp_path / "copy", layout))
    assert tensor in checkpoint.tensors
    assert_same_logits(tiny, checkpoint)


def with_prediction_layer(tensors):
    attention_layer = {
        f"mtp.layers.0.{name.partition('.layers.1.')[2]}": tensor
        for name, tensor in tensors.items()
        if ".layers.1." in name
    }
    norms = ("norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden")
    joining = {f"mtp.{norm}.weight": torch.zeros(256) for norm in norms}
    return tensors | attention_layer | joining | {"mtp.fc.weight": torch.ones(256, 512)}


@pytest.mark.parametrize("variant", ["qwen3-next", "qwen3.5", "qwen3.5-moe"])
def test_the_prediction_layer_is_skipped(variant, root, tmp_path):
    tiny = tiny_qwen(variant, root)
    folder = rewritten(tiny.folder, tmp_path / "copy", with_prediction_layer)
    assert_same_logits(tiny, open_checkpoint(folder))
    gguf = open_checkpoint(convert(folder))
    assert gguf.config[f"{gguf.family}.block_count"] == 4
    assert_same_logits(tiny, gguf)


OLD_YARN = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
OLD_ROPE = {"rope_parameters": None, "rope_theta": ROPE["rope_theta"]}


@pytest.mark.parametrize(
    ("variant", "changes"),
    [
        ("qwen2", OLD_ROPE | {"layer_types": None, "sliding_window": 40, "max_window_layers": 0}),
        ("qwen2-window", {"layer_types": None}),
        ("qwen2-yarn", OLD_ROPE | {"rope_scaling": OLD_YARN}),
        ("qwen2-yarn", {"rope_parameters": ROPE, "rope_scaling": OLD_YARN}),
        ("qwen3-moe", {"num_local_experts": None, "num_experts": 8}),
        ("qwen3-next", OLD_ROPE | {"partial_rotary_factor": 0.25}),
        ("qwen3-next", {"layer_types": None, "full_attention_interval": 2}),
        ("qwen3.5", {"output_gate_type": "swish", "partial_rotary_factor": None}),
        ("qwen3.5", {"tie_word_embeddings": None}),
        ("qwen3.5-moe", {"intermediate_size": None}),
    ],
)
def test_other_spellings_of_a_config(variant, changes, root):
    tiny = tiny_qwen(variant, root)
    assert_same_logits(tiny, with_settings(tiny.folder, changes))


@pytest.mark.parametrize(
    "changes",
    [
        {"attention.recurrent_layers": None, "full_attention_interval": 2},
        {"attention.head_count": [0, 8, 0], "attention.head_count_kv": [0, 2, 0]},
        {"feed_forward_length": [512] * 3},
    ],
)
def test_other_spellings_of_gguf_metadata(changes, root):
    checkpoint = with_settings(converted_qwen("qwen3.5", root), changes)
    assert_same_logits(tiny_qwen("qwen3.5", root), checkpoint)


@pytest.mark.parametrize(
    ("changes", "context"),
    [
        ({"rope_parameters": YARN}, 512),
        ({"rope_parameters": YARN | {"factor": 16.0}}, 1024),
        ({"dual_chunk_attention_config": {"original_max_position_embeddings": 128}}, 128),
    ],
)
def test_the_context_is_what_positions_reach(changes, context, root):
    assert build_graph(with_settings(tiny_qwen("qwen2", root).folder, changes)).context == context
