"""The ways that published Gemma checkpoints differ from what transformers saves today."""

import json
import re

import pytest
import torch
import transformers
from attrs import evolve
from safetensors.torch import load_file

import magnitude
from magnitude import MagnitudeError
from magnitude.catalog.resolve import open_checkpoint
from tests.architectures import gemma_models as gemma
from tests.architectures.gemma_models import GLOBAL, LOCAL
from tests.quantizers import exporters
from tests.support.edits import assert_same_logits, one_pass_logits
from tests.support.full_size import build_graph
from tests.support.parity import convert, rewritten, tiny_model

DECODER = "model.language_model."


def text_settings(*dropped, **changed):
    def change(config):
        text = {key: value for key, value in config["text_config"].items() if key not in dropped}
        return config | {"text_config": text | changed}

    return change


def renamed(old, new):
    def change(tensors):
        assert any(name.startswith(old) for name in tensors)
        return {re.sub(f"^{old}", new, name): tensor for name, tensor in tensors.items()}

    return change


def split_experts(tensors, name_each):
    """`name_each(projection, stack)` gives the tensors that replace a stack."""
    result = {name: tensor for name, tensor in tensors.items() if ".experts." not in name}
    for name in (name for name in tensors if name.endswith("experts.gate_up_proj")):
        prefix = name.removesuffix("gate_up_proj")
        stacks = (*tensors[name].chunk(2, dim=1), tensors[f"{prefix}down_proj"])
        for projection, stack in zip(("gate", "up", "down"), stacks, strict=True):
            result |= {prefix + key: part for key, part in name_each(projection, stack).items()}
    return result


def one_tensor_an_expert(tensors):
    return split_experts(
        tensors, lambda kind, stack: {f"{i}.{kind}_proj.weight": t for i, t in enumerate(stack)}
    )


def as_mlx(tensors):
    tensors = split_experts(tensors, lambda kind, stack: {f"switch_glu.{kind}_proj.weight": stack})
    return renamed(r"model.", "")(renamed(DECODER, "language_model.model.")(tensors))


def with_unread_keys_and_values(tensors):
    """The sharing layers 3 and 4 get those of layers 0 and 2."""
    unread = {
        f"{DECODER}layers.{to}.self_attn.{name}.weight": -tensors[
            f"{DECODER}layers.{source}.self_attn.{name}.weight"
        ]
        for source, to in ((0, 3), (2, 4))
        for name in ("k_proj", "v_proj", "k_norm")
    }
    assert not unread.keys() & tensors.keys()
    return tensors | unread


def as_text_model(tensors):
    return renamed(DECODER, "model.")({k: v for k, v in tensors.items() if k.startswith(DECODER)})


PUBLISHED_HEADS = text_settings(
    "per_layer_config", global_head_dim=64, num_global_key_value_heads=1
)
PUBLISHED_ROPE = text_settings(
    "rope_parameters",
    "layer_types",
    "_sliding_window_pattern",
    "rms_norm_eps",
    "hidden_activation",
    rope_theta=gemma.GEMMA3["rope_theta"],
    rope_local_base_freq=gemma.GEMMA3["rope_local_base_freq"],
    rope_scaling={"rope_type": "linear", "factor": 8.0},
)
FORMS = {
    "global_head_dim": ("4-12B", None, PUBLISHED_HEADS),
    "global heads count only with attention_k_eq_v": ("4-E4B", None, PUBLISHED_HEADS),
    "rope_scaling and omitted defaults": ("3-4B", None, PUBLISHED_ROPE),
    "Gemma 3 in the newer wrapper": ("3-4B", renamed("language_model.model.", DECODER), None),
    "MLX": ("4-26B", as_mlx, None),
    "one tensor an expert": ("4-26B", one_tensor_an_expert, None),
    "unread keys and values": ("4-E2B", with_unread_keys_and_values, None),
    "text only": ("4-E2B", as_text_model, lambda config: config["text_config"]),
    "unified text only": ("4-12B", as_text_model, lambda config: config["text_config"]),
}


@pytest.mark.parametrize("form", FORMS)
def test_other_forms_give_the_same_logits(form, tmp_path):
    name, tensors, config = FORMS[form]
    tiny = gemma.tiny(name)
    assert_same_logits(tiny, rewritten(tiny.folder, tmp_path / "other", tensors, config))


@pytest.mark.full
@pytest.mark.parametrize(
    ("name", "tensors", "flags", "telltale"),
    [
        ("3-1B", None, ["--fuse-qkv"], "blk.0.attn_qkv.weight"),
        ("4-12B", None, ["--fuse-qkv"], "blk.0.attn_qkv.weight"),
        ("4-E2B", with_unread_keys_and_values, ["--fuse-qkv"], "blk.4.attn_qkv.weight"),
        ("4-E2B", with_unread_keys_and_values, [], "blk.4.attn_k.weight"),
    ],
)
def test_other_conversions_give_the_same_logits(name, tensors, flags, telltale, tmp_path):
    tiny = gemma.tiny(name)
    path = convert(rewritten(tiny.folder, tmp_path / "other", tensors), *flags)
    assert telltale in open_checkpoint(path).tensors
    assert_same_logits(tiny, path)


@pytest.mark.full
@pytest.mark.parametrize("wrap", [transformers.Gemma3TextConfig, gemma.gemma3_wrapped])
def test_a_separate_head_is_used(wrap, tmp_path):
    config = wrap(**gemma.GEMMA3 | {"num_hidden_layers": 1, "tie_word_embeddings": False})
    config.tie_word_embeddings = False
    tiny = gemma.make(config, tmp_path / "untied")
    path = convert(tiny.folder)
    assert "output.weight" in open_checkpoint(path).tensors
    assert_same_logits(tiny, tiny.folder)
    assert_same_logits(tiny, path)


def test_bfloat16_weights_do_not_round_the_embedding_scale(tmp_path):
    """transformers rounds it only when it also computes in bfloat16, and llama.cpp never does."""

    def round_weights(model):
        gemma.temper_scores(model)
        for tensor in model.state_dict().values():
            tensor.copy_(tensor.bfloat16())

    settings = gemma.LARGE | {"hidden_size": 96, "hidden_size_per_layer_input": 0}
    config = transformers.Gemma4TextConfig(**settings)
    tiny = tiny_model(config, tmp_path / "floats", adjust=round_weights)
    halves = rewritten(
        tiny.folder,
        tmp_path / "halves",
        lambda tensors: {name: tensor.bfloat16() for name, tensor in tensors.items()},
        lambda config: config | {"dtype": "bfloat16"},
    )
    assert_same_logits(tiny, halves)


def test_a_gemma_3_gguf_has_only_the_rows_of_its_tokenizer(tmp_path):
    tiny, size = gemma.tiny("3-1B"), 300
    folder = rewritten(tiny.folder, tmp_path / "trimmed")
    tokenizer = {"model": {"vocab": {str(i): i for i in range(size)}}, "added_tokens": []}
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    tokens = [token % size for token in tiny.tokens]
    logits = tiny.model(torch.tensor([tokens])).logits[0, :, :size].detach().numpy()
    assert_same_logits(evolve(tiny, tokens=tokens, logits=logits), convert(folder))


@pytest.mark.parametrize("name", ["4-26B", "4-E2B"])
def test_mlx_quantized_tables_routers_and_experts_load(name, tmp_path):
    def quantized(decoded):
        def change(tensors):
            result = as_mlx(tensors)
            for key, tensor in list(result.items()):
                if key.startswith("language_model.") and tensor.ndim > 1:
                    groups, stem = tensor.unflatten(-1, (-1, 32)), key.removesuffix("weight")
                    low, high = groups.aminmax(dim=-1, keepdim=True)
                    step = (high - low) / 255
                    codes = ((groups - low) / step).round().to(torch.uint8)
                    if decoded:
                        result[key] = (codes * step + low).flatten(-2)
                    else:
                        result[key] = codes.flatten(-2).view(torch.uint32)
                        result |= {f"{stem}scales": step[..., 0], f"{stem}biases": low[..., 0]}
            return result

        return change

    tiny, settings = gemma.tiny(name), {"quantization": {"bits": 8, "group_size": 32}}
    floats = rewritten(tiny.folder, tmp_path / "floats", quantized(decoded=True))
    codes = rewritten(tiny.folder, tmp_path / "mlx", quantized(False), lambda c: c | settings)
    assert_same_logits(evolve(tiny, logits=one_pass_logits(floats, tiny.tokens)), codes)


@pytest.mark.full
def test_nvfp4_experts_keep_their_scales_where_the_converter_folds_them_in(tmp_path):
    pytest.importorskip("compressed_tensors")
    tiny = gemma.tiny("4-26B")
    tensors = one_tensor_an_expert(load_file(tiny.folder / "model.safetensors"))
    export = exporters.compressed(tensors, "NVFP4", r"\.experts\.")
    floats = rewritten(tiny.folder, tmp_path / "floats", lambda _: export.decoded)
    stored = {}  # under NVIDIA's names, the only ones that the converter knows for a Gemma
    for name, tensor in export.stored.items():
        if name.endswith("weight_global_scale"):
            stored[name.replace("global_scale", "scale_2")] = 1 / tensor[0]
        elif not name.endswith("input_global_scale"):
            stored[name.removesuffix("_packed")] = tensor
    settings = {"quantization_config": {"quant_method": "modelopt", "quant_algo": "NVFP4"}}
    codes = rewritten(tiny.folder, tmp_path / "codes", lambda _: stored, lambda c: c | settings)
    decoded, converted = evolve(tiny, logits=one_pass_logits(floats, tiny.tokens)), convert(codes)
    assert open_checkpoint(converted).tensors["blk.0.ffn_down_exps.weight"].type == "NVFP4"
    assert_same_logits(decoded, codes)
    assert_same_logits(decoded, converted)


@pytest.mark.parametrize(
    ("name", "settings", "message"),
    [
        ("3-4B", {"hidden_activation": "relu"}, "activation 'relu'"),
        ("3-4B", {"attn_logit_softcapping": 50.0}, "attn_logit_softcapping"),
        ("3-4B", {"use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ("3-4B", {"rope_scaling": {"rope_type": "dynamic"}}, "'dynamic'"),
        ("3-4B", {"rope_parameters": {"rope_theta": 1e4}}, "rope_parameters must be under"),
        ("3-4B", {"query_pre_attn_scalar": 0}, "query_pre_attn_scalar"),
        ("4-12B", {"use_bidirectional_attention": "all"}, "use_bidirectional_attention"),
        ("4-12B", {"attention_bias": True}, "attention_bias"),
        ("4-12B", {"layer_types": [LOCAL, "chunked", GLOBAL]}, "'chunked'"),
        ("4-12B", {"layer_types": [LOCAL]}, "layer_types must be a list of 3"),
        ("4-12B", {"per_layer_config": {"02": {"skip": ["mlp"]}}}, "'skip' in per_layer_config"),
        ("4-12B", {"per_layer_config": {"2": 64}}, "must be an object"),
        ("4-12B", {"num_hidden_layers": 2**31 - 1}, "num_hidden_layers"),
        ("4-12B", {"head_dim": 2**30}, "exceeds the limit"),
        ("4-12B", {"head_dim": 31}, "cannot rotate 31"),
        ("4-12B", {"num_key_value_heads": 3}, "cannot share 3"),
        ("4-12B", {"sliding_window": 0}, "sliding_window"),
        ("4-12B", {"final_logit_softcapping": -30}, "final_logit_softcapping"),
        ("4-12B", {"attention_k_eq_v": False}, "lacks the tensor .*2.self_attn.v_proj"),
        ("4-26B", {"top_k_experts": 9}, "9 of 8 experts"),
        ("4-26B", {"num_experts": 2**31 - 1}, "router.proj.weight has shape"),
        ("4-26B", {"enable_moe_block": False}, "does not use: .*experts"),
        ("4-E2B", {"num_kv_shared_layers": 3}, "layer 2 shares its keys"),
        ("4-E2B", {"num_kv_shared_layers": 99}, "layer 0 shares its keys"),
        ("4-E2B", {"hidden_size_per_layer_input": 2**31 - 1}, "embed_tokens_per_layer"),
    ],
)
def test_bad_settings_are_refused_by_name(name, settings, message):
    checkpoint = open_checkpoint(gemma.tiny(name).folder)
    with pytest.raises(MagnitudeError, match=message):
        build_graph(evolve(checkpoint, config=text_settings(**settings)(checkpoint.config)))


@pytest.mark.parametrize(
    ("name", "key", "value", "message"),
    [
        ("3-4B", "attention.causal", False, "bidirectional"),
        ("3-4B", "rope.scaling.type", "yarn", "'yarn'"),
        ("4-12B", "block_count", 2**31 - 1, "block_count"),
        ("4-12B", "attention.head_count_kv", [2, 2], "a list of 3"),
        ("4-12B", "attention.head_count_kv", [], "head_count_kv"),
        ("4-12B", "attention.sliding_window_pattern", None, "lack .*sliding_window_pattern"),
        ("4-12B", "attention.sliding_window_pattern", "all", "sliding_window_pattern"),
    ],
)
def test_bad_metadata_is_refused_by_name(name, key, value, message):
    checkpoint = open_checkpoint(gemma.gguf(name))
    config = {**checkpoint.config, f"{checkpoint.family}.{key}": value}
    with pytest.raises(MagnitudeError, match=message):
        build_graph(evolve(checkpoint, config=config))


@pytest.mark.parametrize(
    "tensor", ["rope_freqs.weight", "blk.0.attn_v.weight", "blk.1.layer_output_scale.weight"]
)
def test_a_missing_tensor_is_not_guessed(tensor):
    checkpoint = open_checkpoint(gemma.gguf("4-12B"))
    rest = {name: stored for name, stored in checkpoint.tensors.items() if name != tensor}
    with pytest.raises(MagnitudeError, match=f"lacks the tensor {tensor}"):
        build_graph(evolve(checkpoint, tensors=rest))


@pytest.mark.parametrize(
    ("name", "shape", "message"),
    [
        ("layers.0.self_attn.o_proj.bias", [256], "does not use: .*o_proj.bias"),
        ("embed_tokens_per_layer.weight", [100, 5 * 32], "lacks a row for each token"),
    ],
)
def test_stray_and_short_tensors_are_refused(name, shape, message, tmp_path):
    odd = {DECODER + name: torch.zeros(shape)}
    folder = rewritten(gemma.tiny("4-E4B").folder, tmp_path / "odd", lambda tensors: tensors | odd)
    with pytest.raises(MagnitudeError, match=message):
        magnitude.load(folder, backend="reference")
