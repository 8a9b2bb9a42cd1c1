"""Other ways in which the same DeepSeek is stored."""

import json
from contextlib import closing

import numpy as np
import pytest
import tokenizers
import torch
from attrs import evolve
from safetensors.torch import load_file

from magnitude.api import StoredTensor, ops
from magnitude.catalog.resolve import open_checkpoint
from magnitude.checkpoint.weights import WeightLoader
from magnitude.loader.load import load_model
from magnitude.loader.options import EngineOptions
from magnitude_plugins.arch_deepseek import from_gguf
from tests.architectures.deepseek_models import block_fp8, converted, published, tiny_deepseek
from tests.support.edits import assert_same_logits, with_settings
from tests.support.full_size import build_graph
from tests.support.parity import rewritten


@pytest.fixture
def root(tmp_path_factory):
    return tmp_path_factory.getbasetemp()


def with_tensors(checkpoint, added, dropped=()):
    tensors = {n: t for n, t in checkpoint.tensors.items() if not n.endswith(tuple(dropped))}
    for name, values in added.items():
        rows = np.ascontiguousarray(values, "<f4").reshape(-1, values.shape[-1]).view(np.uint8)
        tensors[name] = StoredTensor(name, tuple(values.shape), "F32", lambda a, b, r=rows: r[a:b])
    return evolve(checkpoint, tensors=tensors)


def unsplit_matrices(tiny):
    return {
        f"blk.{index}.attn_kv_b.weight": layer.self_attn.kv_b_proj.weight.detach().numpy()
        for index, layer in enumerate(tiny.model.model.layers)
    }


def test_early_gguf_with_one_matrix_for_keys_and_values(root):
    tiny = tiny_deepseek("v2-lite", root)
    sizes = {"key_length": 96, "value_length": 96, "head_count_kv": 4}
    sizes |= {"key_length_mla": None, "value_length_mla": None}
    changes = {f"attention.{key}": size for key, size in sizes.items()}
    changes |= dict.fromkeys(
        ["expert_gating_func", "expert_group_count", "expert_group_used_count"]
    )
    early = with_settings(converted("v2-lite", root), changes)
    split = ("attn_k_b.weight", "attn_v_b.weight")
    assert_same_logits(tiny, with_tensors(early, unsplit_matrices(tiny), split))


def test_gguf_with_both_forms_of_that_matrix(root):
    tiny, checkpoint = tiny_deepseek("v2-lite", root), open_checkpoint(converted("v2-lite", root))
    assert_same_logits(tiny, with_tensors(checkpoint, unsplit_matrices(tiny)))


def test_gguf_with_fused_experts(root):
    tiny, checkpoint = tiny_deepseek("v3", root), open_checkpoint(converted("v3", root))
    fused = tiny.model.model.layers[1].mlp.experts.gate_up_proj.detach().numpy()
    apart = ("ffn_gate_exps.weight", "ffn_up_exps.weight")
    assert_same_logits(
        tiny, with_tensors(checkpoint, {"blk.1.ffn_gate_up_exps.weight": fused}, apart)
    )


def test_block_count_includes_the_prediction_layer(root):
    """What the other tests of V3.2 rely on, to show that this layer is left out."""
    checkpoint = open_checkpoint(converted("v3.2", root))
    assert checkpoint.config["deepseek32.block_count"] == 3
    assert "blk.2.nextn.eh_proj.weight" in checkpoint.tensors
    attentions = [v for v in build_graph(checkpoint).values if isinstance(v.op, ops.Attention)]
    assert len(attentions) == 2


def test_v4_gguf_that_declares_a_prediction_layer_it_lacks(root):
    checkpoint = with_settings(converted("v4", root), {"nextn_predict_layers": 1})
    assert_same_logits(tiny_deepseek("v4", root), checkpoint)


@pytest.mark.parametrize(
    ("sizes", "groups"),
    [((7168, 256, 8), (8, 4)), ((5120, 160, 6), (8, 3)), ((7168, 384, 8), (1, 1))],
)
def test_early_gguf_of_a_full_size_model_still_routes_by_groups(sizes, groups, root):
    changes = dict(
        zip(("embedding_length", "expert_count", "expert_used_count"), sizes, strict=True)
    )
    changes |= dict.fromkeys(["expert_group_count", "expert_group_used_count"])
    checkpoint = with_settings(converted("v3", root), changes)
    experts = from_gguf.read_settings(checkpoint, WeightLoader(checkpoint, {})).experts
    assert (experts.groups, experts.active_groups) == groups


@pytest.mark.parametrize("variant", ["v3.2", "v4"])
def test_the_names_of_transformers_modules(variant, root, tmp_path):
    tiny = tiny_deepseek(variant, root)
    folder = rewritten(tiny.folder, tmp_path / "model", lambda _: tiny.model.state_dict())
    assert any(name.endswith("experts.gate_up_proj") for name in open_checkpoint(folder).tensors)
    assert_same_logits(tiny, open_checkpoint(folder))


def test_the_names_of_mlx(root, tmp_path):
    tiny = tiny_deepseek("v3", root)

    def renamed(_):
        result = {}
        for name, tensor in tiny.model.state_dict().items():
            if name.endswith("kv_b_proj.weight"):
                keys, values = tensor.view(4, -1, tensor.shape[1]).split([64, 96], 1)
                result[name.replace("kv_b_proj", "embed_q")] = keys.mT
                result[name.replace("kv_b_proj", "unembed_out")] = values
            elif ".experts." in name:
                stem, fused = name.split("experts.")[0], "gate_up" in name
                parts = zip(("gate", "up"), tensor.chunk(2, 1), strict=True)
                for part, matrices in parts if fused else [("down", tensor)]:
                    result[f"{stem}switch_mlp.{part}_proj.weight"] = matrices
            else:
                result[name] = tensor
        return result

    assert_same_logits(tiny, open_checkpoint(rewritten(tiny.folder, tmp_path / "model", renamed)))


def test_v4_with_its_vision_tower(root, tmp_path):
    extra = ["vision.norm.weight", "aligner.w1.weight", "image_newline", "layers.0.ffn.gate.bias"]
    extra += [f"layers.{index}.ffn.gate.bias_vl" for index in range(3)]
    added = {name: torch.arange(16.0) for name in extra}
    folder = rewritten(published("v4", root), tmp_path / "model", lambda tensors: tensors | added)
    assert_same_logits(tiny_deepseek("v4", root), open_checkpoint(folder))


@pytest.mark.parametrize(
    ("variant", "pattern", "suffix"),
    [
        ("v3.2", r"(?<!weights)(_proj|_mqa|wq_b|wk)\.weight", ".weight_scale_inv"),
        ("v4", r"(attn\.w\w+|indexer\.wq_b|shared_experts\.w\d)\.weight", ".scale"),
    ],
)
def test_block_fp8_as_published(variant, pattern, suffix, root, tmp_path):
    """Split, stacked or transposed, each matrix is what torch decodes, to the 8 bits it runs in."""
    source = published(variant, root)
    coded = block_fp8(load_file(source / "model.safetensors"), pattern, suffix)

    def decoded(tensors):
        for name, codes in coded.items():
            if codes.dtype == torch.float8_e4m3fn:
                scales = coded[name.removesuffix(".weight") + suffix].float()
                scales = torch.kron(scales, torch.ones(128, 128))[: len(codes), : codes.shape[1]]
                tensors[name] = codes.float() * scales
        return tensors

    method = {"quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]}}
    fp8 = rewritten(source, tmp_path / "fp8", lambda _: coded, lambda config: config | method)
    plain = rewritten(source, tmp_path / "plain", decoded)
    got, expected = (build_graph(open_checkpoint(path)).tensors for path in (fp8, plain))
    assert sum(tensor.format.name == "Q8_0" for tensor in got) > 20
    for ours, theirs in zip(got, expected, strict=True):
        exact = theirs.floats()
        assert abs(ours.floats() - exact).max() <= abs(exact).max() / 127, ours.name


@pytest.mark.parametrize(
    ("variant", "sampling"),
    [("v2-lite", {"temperature": 0.6, "top_p": 0.95}), ("v4", {"temperature": 1, "top_p": 1})],
)
def test_start_stop_and_sampling_where_a_checkpoint_is_silent(variant, sampling, root, tmp_path):
    folder = rewritten(published(variant, root), tmp_path / "model")
    (folder / "generation_config.json").unlink()
    markers = ["<｜begin▁of▁sentence｜>", "<｜end▁of▁sentence｜>"]
    pieces = [*sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet()), *markers]
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({p: i for i, p in enumerate(pieces)}, []))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    backend.add_special_tokens(markers)
    backend.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"add_bos_token": False}))
    options = EngineOptions(backend="reference", kv="f32", quantize="none")
    with closing(load_model(folder, options)) as model:
        expected = [256, pieces.index("a")]
        assert model.tokenizer.encode("a") == model.tokenizer.encode(markers[0] + "a") == expected
        assert model.stop_tokens == {257}
        assert model.sampling == sampling
