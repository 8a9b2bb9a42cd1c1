"""Training data for train_drafter.py: chats in which the model writes both sides, with the hidden
states that it had while writing them. No prompt comes from anywhere else."""

import torch

from magnitude.api import Graph, concat
from magnitude.catalog.resolve import open_checkpoint
from magnitude.interfaces.registry import installed
from magnitude.kvcache.state import PageStore
from magnitude.loader import selection
from magnitude.loader.model_spec import ModelSpec
from magnitude.loader.options import EngineOptions

OPENING = (
    "<|im_start|>system\nYou are a helpful AI assistant named SmolLM, trained by Hugging Face"
    "<|im_end|>\n<|im_start|>user\n"
)
LENGTH = 224
TOGETHER = 32
TOP_K = 40
USER_TEMPERATURE, ASSISTANT_TEMPERATURE = 1.0, 0.6


def write_chats(model, taps, count):
    """`tokens` [count, LENGTH], and `states` [count, LENGTH, taps + 1, width]: each tap, and then
    the input of the head. `opening` tokens are the same in every chat."""
    options = EngineOptions(backend="cpu", kv="k8v8", threads=torch.get_num_threads(), draft="none")
    spec = ModelSpec(open_checkpoint(model), options, installed())
    target = spec.target
    tapped = concat([*(target.taps.layers[tap] for tap in taps), target.taps.hidden])
    graph = Graph({"logits": target.built["logits"], "states": tapped}, target.context)
    _, device = selection.open_device(installed(), options)
    spec.encode_weights(device.threads)
    executor = device.load(graph).compile(selection.kv_format(device, options.kv), {})
    store = PageStore(executor.pools, 2**62)

    tokenizer = spec.checkpoint.load_tokenizer()
    opening, turn_end = tokenizer.encode(OPENING), tokenizer.token_id("<|im_end|>")
    tokens = torch.zeros(count, LENGTH + 1, dtype=torch.long)
    tokens[:, : len(opening)] = torch.tensor(opening)
    states = torch.empty(count, LENGTH, tapped.width, dtype=torch.bfloat16)
    shared = store.sequence()
    first = executor.run([shared.extend(opening[:-1], outputs=len(opening) - 1)])
    states[:, : len(opening) - 1] = torch.from_numpy(first["states"])

    for done in range(0, count, TOGETHER):
        chats, kept = tokens[done : done + TOGETHER], states[done : done + TOGETHER]
        sequences = [shared.fork() for _ in chats]
        for at in range(shared.length, LENGTH):
            newest = chats[:, at].tolist()
            step = executor.run([s.extend([t]) for s, t in zip(sequences, newest, strict=True)])
            kept[:, at] = torch.from_numpy(step["states"])
            asking = (chats == turn_end).sum(1, keepdim=True) % 2 == 1
            temperature = torch.where(asking, USER_TEMPERATURE, ASSISTANT_TEMPERATURE)
            logits, ids = torch.from_numpy(step["logits"]).topk(TOP_K)
            chats[:, at + 1] = ids.gather(1, (logits / temperature).softmax(1).multinomial(1))[:, 0]
        for sequence in sequences:
            sequence.release()
        print(f"wrote {done + len(chats)} of {count} chats", flush=True)
    states = states.view(count, LENGTH, len(taps) + 1, -1)
    return {"tokens": tokens[:, :LENGTH], "states": states, "opening": len(opening)}
