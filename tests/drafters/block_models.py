"""Tiny random block drafters, with what their authors' code makes of them: the backbone and
selector of the `dflash` package, and the Markov and confidence heads of `speculators`."""

import json
import runpy
from functools import cache
from importlib.metadata import distribution
from pathlib import Path

import dflash
import torch
import transformers
from attrs import field, frozen
from safetensors.torch import save_file

from magnitude.testing import check_drafter
from tests.architectures.qwen_models import HYBRID, QWEN3, ROPE, YARN
from tests.support.edits import scratch
from tests.support.parity import Tiny, convert, exactness, randomize, rewritten, tiny_model

# Importing that package would need all that it trains with.
_heads = runpy.run_path(
    str(distribution("speculators").locate_file("speculators/models/dspark/model_definitions.py"))
)
FIRST_LENGTHS = (1, 61, 130)
"""No context to speak of; a block across two pages; more than any window."""
MARGIN = 0.03
TARGETS = {
    "qwen3": ("qwen3", QWEN3 | {"num_hidden_layers": 4}),
    "qwen3.5": ("qwen3_5_text", HYBRID),
    "gemma3": (
        "gemma3_text",
        QWEN3 | {"num_hidden_layers": 4, "rope_parameters": None, "sliding_window": 40},
    ),
}
BACKBONE = QWEN3 | {"model_type": "qwen3", "rope_parameters": ROPE | {"rope_theta": 300.0}}
BLOCK = {"block_size": 5, "mask_token_id": 317, "target_layer_ids": [2, 0]}
SLIDING = {
    "layer_types": ["sliding_attention", "full_attention"],
    "use_sliding_window": True,
    "sliding_window": 12,
}
SECOND = {"conv_kernel_size": 2, "conv_group_size": 16, "selector_rank": 32, "selector_top_k": 4}
HEADS = {"markov_rank": 32, "enable_confidence_head": True, "confidence_head_with_markov": True}
SPARK = HEADS | {"projector_type": "dspark"}


@frozen
class Variant:
    packaging: str
    own: dict = field(factory=dict)
    """What z-lab's packaging keeps in `dflash_config`."""
    backbone: dict = field(factory=dict)
    target: str = "qwen3"
    skips_first: bool = True
    embedding_scale: float = 1
    causal: bool | None = None
    """For the oracle, where the packaging has another way to say so."""


VARIANTS = {
    "dflash": Variant("nested", backbone=SLIDING),
    "dflash-causal": Variant("nested", {"causal": True}, SLIDING, causal=True),
    "dflash-scaled": Variant(
        "nested",
        {"input_embedding_scale": 3.0, "output_multiplier": 2.5, "final_logit_softcapping": 9.0},
        {"attention_bias": True},
        embedding_scale=3,
    ),
    "dflash-interleaved": Variant("nested", backbone={"rope_is_neox_style": False}),
    "dflash-gemma": Variant("nested", target="gemma3", embedding_scale=16),
    "dflash-deepspec": Variant("deepspec", {"markov_rank": 0}, skips_first=False),
    "dflash2": Variant(
        "nested",
        SECOND | {"target_layer_ids": [0, 1]},
        SLIDING | {"is_causal": False},
        target="qwen3.5",
    ),
    "dflash2-speculators": Variant(
        "speculators",
        SECOND | {"conv_kernel_size": 3, "sample_from_anchor": True},
        SLIDING,
        skips_first=False,
        causal=False,
    ),
    "dspark": Variant("nested", SPARK, {"rope_parameters": YARN}, skips_first=False),
    "dspark-deepspec": Variant(
        "deepspec",
        HEADS | {"target_layer_ids": [-1, 2], "confidence_head_with_markov": False},
        {"rope_parameters": ROPE | {"partial_rotary_factor": 0.25}, "attn_output_gate": True},
        skips_first=False,
    ),
    "dspark-gated": Variant("deepspec", HEADS | {"markov_head_type": "gated"}, skips_first=False),
    "dspark-rnn": Variant("nested", SPARK | {"markov_head_type": "rnn"}, skips_first=False),
    "dspark-speculators": Variant("speculators", HEADS | {"draft_vocab_size": 96}, SLIDING),
    "dspark-speculators-rnn": Variant(
        "speculators",
        HEADS | {"markov_head_type": "rnn", "sliding_window_non_causal": True},
        SLIDING,
        causal=False,
    ),
}


@frozen
class TinyDrafter:
    target: Tiny
    folder: Path
    expected: dict

    def check(self, backend="reference", draft=None, tolerance=None):
        kv, usual = exactness(backend)
        paths = self.target.folder, draft or self.folder
        options = {"backend": backend, "kv": kv, "tolerance": tolerance or usual}
        return check_drafter(*paths, self.target.tokens, self.expected, **options)


@cache
def tiny_target(name):
    kind, settings = TARGETS[name]
    config = transformers.AutoConfig.for_model(kind, **json.loads(json.dumps(settings)))
    return tiny_model(config, scratch() / f"block-target-{name}")


def oracle(config):
    """`config` is in z-lab's packaging."""
    own = config["dflash_config"]
    parsed = transformers.Qwen3Config(**json.loads(json.dumps(config)))
    model = (dflash.DFlash2DraftModel if "selector_rank" in own else dflash.DFlashDraftModel)(
        parsed
    )
    width, rank = parsed.hidden_size, own.get("markov_rank", 0)
    model.markov_head = model.confidence_head = None
    if rank:
        model.markov_head = _heads["MarkovHead"](
            verifier_vocab_size=parsed.vocab_size,
            draft_vocab_size=own.get("draft_vocab_size", parsed.vocab_size),
            markov_rank=rank,
            hidden_size=width,
            head_type=own.get("markov_head_type", "vanilla"),
        )
    if own.get("enable_confidence_head"):
        inputs = width + rank * own["confidence_head_with_markov"]
        model.confidence_head = _heads["ConfidenceHead"](inputs)
    return model.eval()


def published_tensors(model):
    return {k.replace("codebook.weight", "codebook"): v for k, v in model.state_dict().items()}


@cache
@torch.no_grad()
def tiny_drafter(name):
    variant = VARIANTS[name]
    target = tiny_target(variant.target)
    own = BLOCK | variant.own
    backbone = BACKBONE | variant.backbone
    layers = {"num_target_layers": target.model.config.num_hidden_layers}
    causal = {} if variant.causal is None else {"is_causal": variant.causal}
    torch.manual_seed(1)
    model = oracle(backbone | layers | causal | {"dflash_config": own})
    vocabulary, width = target.model.lm_head.weight.shape
    ids = torch.arange(vocabulary)
    if size := own.get("draft_vocab_size"):
        ids = torch.randperm(vocabulary)[:size].sort().values
        model.register_buffer("d2t", ids - torch.arange(size))
        model.register_buffer("t2d", torch.isin(torch.arange(vocabulary), ids))
    # Unlike the target's, so that it shows which is used. The converter drops a head of full size.
    if size or name == "dspark-gated":
        model.lm_head = torch.nn.Linear(width, len(ids), bias=False)
    if variant.packaging == "deepspec":
        model.embed_tokens = torch.nn.Embedding(vocabulary, width)
    randomize(model)
    for key, tensor in model.state_dict().items():
        if key.endswith("base_kernel"):
            tensor.normal_(0, 0.7)
        elif "markov_w1" in key:
            tensor.normal_()

    tensors = published_tensors(model)
    if not backbone.get("rope_is_neox_style", True):
        tensors = {key: _interleaved(key, t, backbone["head_dim"]) for key, t in tensors.items()}
    folder = scratch() / f"block-{name}"
    folder.mkdir()
    save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(_packaged(variant, backbone, own, layers)))
    return TinyDrafter(target, folder, _expected(model, target, variant, ids))


def _interleaved(name, tensor, head_dim):
    if not any(part in name for part in ("q_proj", "k_proj", "q_norm", "k_norm")):
        return tensor
    halves = tensor.reshape(-1, 2, head_dim // 2, *tensor.shape[1:])
    return halves.transpose(1, 2).reshape(tensor.shape).contiguous()


def _packaged(variant, backbone, own, layers):
    method = "DFlash2" if "selector_rank" in own else "DSpark" if "markov_rank" in own else "DFlash"
    if variant.packaging == "nested":
        return backbone | layers | {"architectures": [f"{method}DraftModel"], "dflash_config": own}
    if variant.packaging == "deepspec":
        return backbone | layers | own | {"architectures": ["Qwen3DSparkModel"]}
    return {key: value for key, value in own.items() if key != "target_layer_ids"} | {
        "architectures": [f"{method}DraftModel"],
        "speculators_model_type": method.lower(),
        "transformer_layer_config": backbone,
        "aux_hidden_state_layer_ids": [tap + 1 for tap in own["target_layer_ids"]],
    }


def _expected(model, target, variant, ids):
    states = target.model(torch.tensor([target.tokens]), output_hidden_states=True).hidden_states
    features = dflash.extract_context_feature(states, model.target_layer_ids)
    table = getattr(model, "embed_tokens", target.model.get_input_embeddings()).weight
    head = getattr(model, "lm_head", target.model.lm_head)
    expected = {}
    for first in FIRST_LENGTHS:
        for length in range(first, len(target.tokens)):
            block = torch.tensor([target.tokens[length]] + [model.mask_token_id] * model.block_size)
            hidden = model(
                position_ids=torch.arange(length + model.block_size)[None],
                noise_embedding=table[block[:-1]][None] * variant.embedding_scale,
                target_hidden=features[:, :length],
            )
            choose = _select if hasattr(model, "candidate_selector") else _walk
            rows, margin = choose(model, hidden, head, block[:1], int(variant.skips_first), ids)
            if margin > MARGIN:
                expected[length] = rows
                break
    assert len(expected) == len(FIRST_LENGTHS)
    return expected


def _gap(scores, rank):
    """The least by which a row's choice of that rank leads the next."""
    return -scores.topk(rank + 1).values.diff()[:, -1].max()


def _walk(model, hidden, head, anchor, skipped, ids):
    logits, markov = model.compute_logits(hidden, head)[0], model.markov_head
    before, rows = [anchor] * (1 + skipped), []
    for row in range(skipped, len(logits)):
        scores = logits[row]
        if markov:
            known = {
                "prev_token_ids": torch.stack(before, 1),
                "hidden_states": hidden[:, : row + 1],
            }
            scores = scores + markov.block_bias(**known)[0, row]
        rows.append(scores)
        before.append(ids[scores.argmax()][None])
    scores, before = torch.stack(rows), torch.cat(before)
    confidence = scores.softmax(-1).amax(-1)
    if model.confidence_head:
        features = hidden[0]
        if model.config.dflash_config["confidence_head_with_markov"]:
            features = torch.cat([features, markov.prev_embeddings(before[:-1])], -1)
        confidence = model.confidence_head(features).sigmoid()[skipped:]
    rows = {"scores": scores, "tokens": before[1 + skipped :], "confidence": confidence}
    return rows, _gap(scores, 1)


def _select(model, hidden, head, anchor, skipped, ids):
    """`propose` gives the tokens and candidates, but their scores only when it samples."""
    hidden, selector = hidden[:, skipped:], model.candidate_selector
    (tokens,), (candidates,), _ = model.propose(hidden, anchor, head, temperature=0)
    logits = model.compute_logits(hidden, head)[0]
    before = selector.predecessor_codebook(torch.cat([anchor, tokens[:-1]]))
    query = before * selector.hidden_projection(hidden[0])
    bonus = (selector.successor_codebook(candidates) @ query[..., None])[..., 0]
    scores = logits.scatter_add(1, candidates, bonus)
    among = scores.gather(1, candidates)
    rows = {"scores": scores, "tokens": tokens, "confidence": among.softmax(-1).amax(-1)}
    return rows, min(_gap(logits, selector.top_k), _gap(among, 1))


@cache
def converted_drafter(name):
    drafter = tiny_drafter(name)

    def without_tokenizer(conversion):
        """Only the target's vocabulary is left out: the drafter's adds the mask token."""
        target = conversion.get_model_class(type(drafter.target.model).__name__)
        own = conversion.get_model_class("DFlashDraftModel")
        target.set_vocab = conversion.TextModel._set_vocab_none
        own.set_vocab = property(own.set_vocab.__get__, lambda *_: None)

    flags = "--target-model-dir", str(drafter.target.folder)
    source = rewritten(drafter.folder, scratch() / f"block-{name}-source")
    (source / "tokenizer.json").write_text("{}")
    return convert(source, *flags, prepare=without_tokenizer)


def changed_drafter(name, folder, changes, tensors=None):
    """A copy with other settings, each where the config has it, or else at the top."""

    def change(config):
        nested = config.get("dflash_config", {})
        for key, value in changes.items():
            (nested if key in nested else config)[key] = value
        return config

    return rewritten(tiny_drafter(name).folder, folder / "changed", tensors, change)
