"""Gemma 4's assistant against transformers' own. transformers has no DSpark, whose oracle is
composed here from its Gemma 4 layers."""

import json
from copy import deepcopy
from functools import cache

import pytest
import torch
import transformers
from safetensors.torch import save_file

import magnitude
from tests.architectures import gemma_models as models
from tests.architectures.gemma_models import GLOBAL, LOCAL, WINDOW
from tests.drafters.expectations import (
    PASSES,
    attending_to,
    best_token,
    check,
    decisively,
    dspark_heads,
    expectations,
    layer_outputs,
    markov_walk,
)
from tests.drafters.outlines import outline, with_mask
from tests.support.edits import by_default, scratch
from tests.support.parity import convert, randomize, rewritten

WIDTH, VOCABULARY = models.SIZES["hidden_size"], models.SIZES["vocab_size"]
NO_LAYER_INPUTS = {"hidden_size_per_layer_input": 0, "vocab_size_per_layer_input": 0}
ORDERED = {"use_ordered_embeddings": True, "num_centroids": 10, "centroid_intermediate_top_k": 3}
# The target, the assistant's family, and its settings.
ASSISTANTS = {
    "31B": ("4-31B", "gemma4", {}),
    "12B": ("4-12B", "gemma4_unified", {"tie_word_embeddings": False}),
    "26B": ("4-26B", "gemma4", {}),
    "E2B": ("4-E2B", "gemma4", ORDERED),
}
BLOCK, MASK, TAPPED = 5, 4, [2, 0]
DSPARKS = {
    "12B": {},
    "unusual": {
        "final_logit_softcapping": 2.0,
        "attention_k_eq_v": False,
        "num_global_key_value_heads": None,
    },
}


def randomized(model):
    torch.manual_seed(1)
    with torch.no_grad():
        randomize(model.float().eval())
        models.temper_scores(model)
    return model


@cache
def assistant(variant):
    target, family, settings = ASSISTANTS[variant]
    text = deepcopy(models.EDGE if "E" in variant else models.LARGE) | NO_LAYER_INPUTS
    text |= {"hidden_size": 128, "num_attention_heads": 2, "num_kv_shared_layers": 3}
    text |= {"num_hidden_layers": 3, "layer_types": [LOCAL, LOCAL, GLOBAL]}
    text |= {"model_type": f"{family}_text", "final_logit_softcapping": None}
    config = transformers.AutoConfig.for_model(
        f"{family}_assistant", text_config=text, backbone_hidden_size=WIDTH, **settings
    )
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager")
    if randomized(model).masked_embedding:
        model.masked_embedding.token_ordering.copy_(torch.randperm(VOCABULARY))
    # Otherwise each pass multiplies the last one's error from a 16-bit cache by up to five.
    model.pre_projection.weight.data[:, WIDTH:] *= 0.25
    # And peaked attention would double the error that the target's own keys already have.
    for layer in model.model.layers:
        layer.self_attn.q_norm.weight.data *= 0.5
    model.save_pretrained(folder := scratch() / f"{variant}-assistant")
    return folder, model, models.tiny(target)


@cache
def assistant_drafts(variant, ordered=True):
    _, model, tiny = assistant(variant)
    model, decoder = deepcopy(model), tiny.model.get_decoder()
    model.config.use_ordered_embeddings &= ordered
    with torch.no_grad():
        read = decoder(
            input_ids=torch.tensor([tiny.tokens]), use_cache=False, return_shared_kv_states=True
        )

    def oracle(length):
        starts = {GLOBAL: 0, LOCAL: max(length + 1 - WINDOW, 0)}
        shared = {
            kind: [part[:, :, starts[kind] : length] for part in pair]
            for kind, pair in read.shared_kv_states.items()
        }
        hidden = read.last_hidden_state[:, length - 1 : length]
        tokens, rows, confidence = [tiny.tokens[length]], [], []
        for _ in range(PASSES):
            pair = torch.cat([decoder.embed_tokens(torch.tensor([tokens[-1:]])), hidden], -1)
            inputs = {"position_ids": torch.tensor([[length]]), "shared_kv_states": shared}
            result = decisively(lambda: model(inputs_embeds=pair, **inputs), 1)  # noqa: B023
            hidden, logits = result.last_hidden_state, result.logits[0, 0]
            if model.config.use_ordered_embeddings:  # it fills the unscored with one low number
                logits = logits.masked_fill(logits == logits.min(), -torch.inf)
            confidence.append(logits.softmax(-1).max())
            rows.append(logits.nan_to_num(neginf=0))
            tokens.append(best_token(rows[-1]))
        return {"scores": torch.stack(rows), "tokens": tokens[1:], "confidence": confidence}

    return expectations(oracle)


@cache
def dspark(variant):
    tiny = models.tiny("4-12B")
    settings = deepcopy(models.LARGE) | NO_LAYER_INPUTS | {"final_logit_softcapping": None}
    settings |= {"num_hidden_layers": 2, "layer_types": [GLOBAL] * 2, "tie_word_embeddings": False}
    settings |= DSPARKS[variant]
    config = transformers.Gemma4TextConfig(**deepcopy(settings))
    model = transformers.Gemma4ForCausalLM._from_config(config, attn_implementation="eager")
    decoder, heads = randomized(model).model, dspark_heads(VOCABULARY, WIDTH)
    projection, gain = torch.randn(WIDTH, 2 * WIDTH) / 20, 1 + 0.3 * torch.randn(WIDTH)
    outputs = layer_outputs(tiny, tiny.model.get_decoder().layers)
    features = torch.cat([outputs[index] for index in TAPPED], -1) @ projection.T
    memory = torch.nn.functional.rms_norm(features, [WIDTH], gain, config.rms_norm_eps)

    def oracle(length):
        tokens = torch.tensor([tiny.tokens[: length + 1] + [MASK] * (BLOCK - 1)])
        mask = {GLOBAL: torch.zeros(1, 1, length + BLOCK, length + BLOCK)}

        def forward():
            return model(tokens, attention_mask=mask, use_cache=False, output_hidden_states=True)

        result = attending_to(memory[:, :length], decoder.layers, forward)
        hidden, logits = result.hidden_states[-1][0, length:], result.logits[0, length:]
        return markov_walk(heads, hidden, logits, tiny.tokens[length])

    tensors = {name.removeprefix("model."): t for name, t in model.state_dict().items()}
    tensors |= heads | {"fc.weight": projection, "hidden_norm.weight": gain}
    settings |= {"model_type": "gemma4_text", "architectures": ["Gemma4DSparkModel"]}
    settings |= {"block_size": BLOCK, "mask_token_id": MASK, "target_layer_ids": TAPPED}
    settings |= {"num_target_layers": 3, "markov_rank": 32, "rms_norm_eps": config.rms_norm_eps}
    (folder := scratch() / f"{variant}-dspark").mkdir()
    save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(settings))
    return folder, expectations(oracle)


@pytest.mark.parametrize("variant", by_default(["E2B"], ASSISTANTS))
def test_the_assistant(variant, backend):
    folder, _, tiny = assistant(variant)
    check(tiny.folder, folder, tiny, assistant_drafts(variant), backend)


@pytest.mark.full
@pytest.mark.parametrize("variant", ["31B", "E2B"])
def test_an_assistant_in_a_gguf_scores_every_token(variant, backend):
    folder, _, tiny = assistant(variant)
    target = models.gguf(ASSISTANTS[variant][0])
    check(target, convert(folder), tiny, assistant_drafts(variant, ordered=False), backend)


@pytest.mark.full_if_native
@pytest.mark.parametrize("variant", by_default(["12B"], DSPARKS))
def test_dspark(variant, backend):
    tiny, (folder, expected) = models.tiny("4-12B"), dspark(variant)
    check(tiny.folder, folder, tiny, expected, backend)


@pytest.mark.full
def test_dspark_in_a_gguf(backend):
    tiny, (folder, expected) = models.tiny("4-12B"), dspark("12B")

    def prepare(conversion):
        with_mask(MASK)(conversion)
        # It reads the config through transformers, which now renames keys that it needs.
        as_saved = json.loads((folder / "config.json").read_text())
        conversion.ModelBase.load_hparams = staticmethod(lambda *_, **__: deepcopy(as_saved))

    check(tiny.folder, convert(folder, prepare=prepare), tiny, expected, backend)


def test_ordered_embeddings_are_quantized_by_cluster():
    folder, model, tiny = assistant("E2B")
    loaded = outline(tiny.folder, folder, quantize="q8_0")
    loaded.encode_weights(threads=1)
    [stack] = [tensor for tensor in loaded.graph.draft.tensors if len(tensor.shape) == 3]
    table = model.lm_head.weight.detach()[model.masked_embedding.token_ordering.view(10, -1)]
    assert stack.format.name == "Q8_0"
    assert (torch.tensor(stack.floats()) - table).abs().max() < table.abs().max() / 127


def text(changes):
    return lambda config: config | {"text_config": config["text_config"] | changes}


@pytest.mark.parametrize(
    ("config", "reason"),
    [
        (lambda c: c | {"backbone_hidden_size": 512}, "a hidden size of 512, not 256"),
        (text({"sliding_window": 64}), "sliding windows differ"),
        (text({"attn_logit_softcapping": 50.0}), "attn_logit_softcapping"),
        (lambda c: c | {"num_centroids": 7}, "cannot form 7 clusters"),
    ],
)
def test_assistants_that_are_refused(config, reason, tmp_path):
    folder, _, tiny = assistant("E2B")
    with pytest.raises(magnitude.MagnitudeError, match=reason):
        outline(tiny.folder, rewritten(folder, tmp_path / "copy", config=config))


def test_an_ordering_of_other_tokens_is_refused(tmp_path):
    folder, _, tiny = assistant("E2B")
    name = "masked_embedding.token_ordering"
    folder = rewritten(folder, tmp_path / "copy", lambda t: t | {name: t[name] + 1})
    with pytest.raises(magnitude.CheckpointError, match="token_ordering names tokens other"):
        magnitude.load(tiny.folder, backend="reference", draft=folder)


@pytest.mark.full
def test_gemma_3_of_the_same_size_is_another_target():
    with pytest.raises(magnitude.CheckpointError, match="not made for a gemma3_text model"):
        outline(models.tiny("3-1B").folder, assistant("E2B")[0])


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"target_layer_ids": [0, 5]}, "reads layer 5 of 3"),
        ({"num_target_layers": 48}, "a layer count of 48, not 3"),
        ({"layer_types": [LOCAL, GLOBAL]}, "sliding_attention"),
        ({"dflash_config": {"use_swa": True}}, "use_swa"),
        ({"output_multiplier": 2.0}, "output_multiplier"),
        ({"dflash_config": {"swa_window_size": 64}}, "swa_window_size"),
        ({"attention_sink_bias": True}, "attention_sink_bias"),
        ({"attention_mode": "mla"}, "attention_mode 'mla'"),
        ({"enable_qwen35_gated_q_proj": True}, "enable_qwen35_gated_q_proj"),
        ({"rope_is_neox_style": False}, "rope_is_neox_style"),
        ({"projector_type": "domino"}, "projector_type"),
        ({"markov_head_type": "lstm"}, "markov_head_type"),
        ({"markov_head_type": "gated"}, "lacks the tensor markov_head.gate_proj"),
        ({"block_size": 10**9}, "block may have up to"),
    ],
)
def test_dsparks_that_are_refused(changes, reason, tmp_path):
    folder = rewritten(dspark("12B")[0], tmp_path / "copy", config=lambda c: c | changes)
    with pytest.raises(magnitude.MagnitudeError, match=reason):
        outline(models.tiny("4-12B").folder, folder)


def test_a_dspark_with_a_mask_embedding_is_refused(tmp_path):
    folder = rewritten(dspark("12B")[0], tmp_path / "copy")
    (folder / "mask_embedding.pt").touch()
    with pytest.raises(magnitude.UnsupportedError, match=r"mask_embedding\.pt"):
        outline(models.tiny("4-12B").folder, folder)
