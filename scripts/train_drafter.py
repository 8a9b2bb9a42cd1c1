#!/usr/bin/env python3
"""Train a small DSpark drafter for SmolLM2-135M on its own output: train_drafter.py FOLDER.

It needs the test environment, since the layers are those of the `dflash` package, and the heads
those of `speculators`. docs/accuracy.md has the result.
"""

import argparse
import json
import runpy
from importlib.metadata import distribution
from pathlib import Path

import dflash
import torch
import transformers
from safetensors.torch import save_file
from torch.nn import functional as F
from train_drafter_text import write_chats

TARGET = "HuggingFaceTB/SmolLM2-135M-Instruct"
TAPS, WIDTH, VOCABULARY = [0, 14, 22, 28], 576, 49152
BLOCK, WINDOW, RANK, DRAFT_VOCABULARY = 3, 128, 128, 4096
MASK = 16  # <empty_output>
CHATS_A_STEP, ANCHORS_A_CHAT = 8, 64
TEACHER_TOKENS, TEACHER_TEMPERATURE = 8, 0.6
CONFIG = {
    "architectures": ["DSparkDraftModel"],
    "model_type": "qwen3",
    "vocab_size": VOCABULARY,
    "draft_vocab_size": DRAFT_VOCABULARY,
    "hidden_size": WIDTH,
    "intermediate_size": 1024,
    "num_hidden_layers": 1,
    "num_target_layers": 30,
    "num_attention_heads": 9,
    "num_key_value_heads": 9,
    "head_dim": 64,
    "attention_bias": True,
    "rms_norm_eps": 1e-6,
    "rope_theta": 1e4,
    "max_position_embeddings": 8192,
    "layer_types": ["sliding_attention"],
    "use_sliding_window": True,
    "sliding_window": WINDOW,
    "is_causal": False,
    "block_size": BLOCK,
    "dflash_config": {
        "projector_type": "dspark",
        "mask_token_id": MASK,
        "target_layer_ids": TAPS,
        "markov_rank": RANK,
        "markov_head_type": "vanilla",
        "enable_confidence_head": True,
        "confidence_head_with_markov": True,
    },
}


@torch.no_grad()
def new_drafter(table, ids):
    source = distribution("speculators").locate_file("speculators/models/dspark")
    heads = runpy.run_path(f"{source}/model_definitions.py")
    model = dflash.DFlashDraftModel(transformers.Qwen3Config(**CONFIG))
    model.markov_head = heads["MarkovHead"](
        verifier_vocab_size=VOCABULARY,
        draft_vocab_size=DRAFT_VOCABULARY,
        markov_rank=RANK,
        hidden_size=WIDTH,
    )
    model.confidence_head = heads["ConfidenceHead"](WIDTH + RANK)
    model.lm_head = torch.nn.Linear(WIDTH, DRAFT_VOCABULARY, bias=False).requires_grad_(False)
    model.lm_head.weight.copy_(table[ids] - table[ids].mean(0))
    model.norm.weight.fill_(0.4)

    # Training is short, so start from what it would have to learn first: which tokens are alike,
    # and attention to the position just before, by queries that are turned one position back.
    components = torch.pca_lowrank(table, RANK)[0]
    model.markov_head.markov_w1.weight.copy_(0.3 * components / components.std())
    (layer,), turns = model.layers, model.rotary_emb.inv_freq[:8]
    layer.self_attn.k_proj.bias.view(-1, 2, 32)[:, 0, :8] = 2.5
    layer.self_attn.q_proj.bias.view(-1, 2, 32)[..., :8] = 2.5 * torch.stack(
        [turns.cos(), -turns.sin()]
    )
    for output in (layer.self_attn.o_proj, layer.mlp.down_proj, model.markov_head.markov_w2):
        output.weight.zero_()
    return model


def teach(hidden, head):
    """The target's likeliest tokens in the draft vocabulary, and their sharpened probabilities."""
    best = [(chats @ head.bfloat16().T).float().topk(TEACHER_TOKENS) for chats in hidden.split(8)]
    logits, choices = (torch.cat(parts) for parts in zip(*best, strict=True))
    return choices, (logits / TEACHER_TEMPERATURE).softmax(-1)


def predict(model, table, tokens, features, anchors):
    """Logits and confidence for a block at each anchor, all in one pass. A block sees itself and
    what precedes its anchor, and the heads are given the true token before each row."""
    rows = (anchors[:, None] + torch.arange(BLOCK)).ravel()
    context, own = torch.arange(tokens.shape[1]), anchors.repeat_interleave(BLOCK)[:, None]
    visible = torch.cat([(context < own) & (rows[:, None] - context < WINDOW), own == own.T], 1)
    hidden = model(
        position_ids=torch.cat([context, rows])[None],
        attention_mask=visible[None, None],
        noise_embedding=table[tokens[:, rows].where(rows == own[:, 0], MASK)],
        target_hidden=features,
    )
    before = model.markov_head.prev_embeddings(tokens[:, rows])
    logits = model.lm_head(hidden) + model.markov_head.markov_w2(before)
    return rows, logits, model.confidence_head(torch.cat([hidden, before], -1)).float()


def train(chats, table, steps):
    tokens, states, opening = chats["tokens"], chats["states"], chats["opening"]
    counts = tokens[:, opening:].ravel().bincount(minlength=VOCABULARY)
    ids = counts.argsort(descending=True, stable=True)[:DRAFT_VOCABULARY].sort().values
    choices, shares = teach(states[:, :, -1], table[ids])
    draftable = torch.isin(tokens, ids).roll(-1, 1)
    # Channels of the residual stream differ widely in size. `fc` takes this over afterwards.
    scales = 1 / states[:64, opening:, :-1].flatten(2).float().square().mean((0, 1)).sqrt()

    model = new_drafter(table, ids)
    inner = [p for p in (model.fc.weight, *model.layers.parameters()) if p.ndim == 2]
    rest = [p for p in model.parameters() if p.requires_grad and all(p is not q for q in inner)]
    optimizers = [
        torch.optim.Muon(inner, lr=0.02, momentum=0.9, weight_decay=0.05, ns_steps=3),
        torch.optim.Adam(rest, lr=0.008, betas=(0.8, 0.98), fused=True),
    ]
    schedules = [
        torch.optim.lr_scheduler.LambdaLR(o, lambda i: min((i + 1) / 10, 1, 1.5 * (1 - i / steps)))
        for o in optimizers
    ]
    order = torch.cat([torch.randperm(len(tokens)) for _ in range(steps)])
    weights = torch.exp(-torch.arange(BLOCK) / 2).repeat(ANCHORS_A_CHAT)
    for step, batch in zip(range(steps), order.split(CHATS_A_STEP), strict=False):
        anchors = opening + torch.randperm(tokens.shape[1] - opening - BLOCK)[:ANCHORS_A_CHAT]
        features = states[batch, :, :-1].flatten(2) * scales
        with torch.autocast("cpu", torch.bfloat16):
            rows, logits, confidence = predict(model, table, tokens[batch], features, anchors)
        wanted, share, known = (each[batch][:, rows] for each in (choices, shares, draftable))
        surprise = -(logits.log_softmax(-1).gather(-1, wanted).float() * share).sum(-1)
        right = ((logits.argmax(-1) == wanted[..., 0]) & known).float()
        doubt = F.binary_cross_entropy_with_logits(confidence, right, reduction="none")
        loss = ((surprise * known + 0.2 * doubt) * weights).mean() / weights.mean()
        loss.backward()
        for optimizer, schedule in zip(optimizers, schedules, strict=True):
            optimizer.step()
            optimizer.zero_grad()
            schedule.step()
        if step % 10 == 0:
            by_row = " ".join(f"{rate:.2f}" for rate in right.reshape(-1, BLOCK).mean(0))
            print(f"step {step}: loss {loss.item():.2f}, right by row {by_row}", flush=True)
    model.fc.weight.data *= scales
    tensors = {name: tensor.bfloat16() for name, tensor in model.state_dict().items()}
    return tensors | {"d2t": ids - torch.arange(DRAFT_VOCABULARY)}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--chats", type=int, default=1280)
    parser.add_argument("--steps", type=int, default=500)
    parser.add_argument("--keep-chats", type=Path, metavar="FILE", help="reused if it exists")
    arguments = parser.parse_args()
    if min(arguments.chats, arguments.steps) < CHATS_A_STEP:
        parser.error(f"--chats and --steps must be at least {CHATS_A_STEP}")
    if any(arguments.folder.glob("*.safetensors")):
        parser.error(f"{arguments.folder} already holds weights")
    arguments.folder.mkdir(parents=True, exist_ok=True)

    torch.manual_seed(0)
    if arguments.keep_chats and arguments.keep_chats.exists():
        chats = torch.load(arguments.keep_chats, mmap=True)
    else:
        chats = write_chats(TARGET, TAPS, arguments.chats)
        if arguments.keep_chats:
            torch.save(chats, arguments.keep_chats)
    target = transformers.AutoModelForCausalLM.from_pretrained(TARGET)
    torch.manual_seed(0)
    tensors = train(chats, target.get_input_embeddings().weight.detach().float(), arguments.steps)
    (arguments.folder / "config.json").write_text(json.dumps(CONFIG, indent=2))
    save_file(tensors, arguments.folder / "model.safetensors", {"format": "pt"})


if __name__ == "__main__":
    main()
