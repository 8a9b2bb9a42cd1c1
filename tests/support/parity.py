"""Tiny random transformers models as oracles for architectures, in both containers.

    tiny = tiny_model(LlamaConfig(...), tmp_path)        # tiny.folder, .tokens, .logits, .model
    check_parity(tiny, backend)                          # returns the worst error
    gguf = convert(tiny.folder, "--fuse-qkv")            # llama.cpp's converter, with any flags
    check_parity(tiny, backend, gguf)
    check_quantized(quantize(gguf, "q4_k_m"), native)    # against reference on the same file
    check_quantized(tiny.folder, native, quantize="q8_0")
    graph = full_size_graph("Meta-Llama-3.1-8B")    # allocates no weights
    assert state_bytes(graph) == (128 * 1024, 0)         # a token, a sequence

`backend` and `native` are test arguments, which follow pytest's `--backend`.
`tiny_model` picks tokens at which no router or indexer is near a tie, so none is set aside.
`rewritten` copies a checkpoint with other tensors or settings.
"""

import json
import shutil
from pathlib import Path

import numpy as np
import torch
import transformers
from attrs import frozen
from safetensors.torch import load_file, save_file

from magnitude.testing import check_architecture
from tests.support.converter import convert, quantize
from tests.support.full_size import full_size_graph, meta_shapes, state_bytes
from tests.support.near_ties import tokens_without_ties
from tests.support.quantized import check_quantized

__all__ = [
    "Tiny",
    "check_parity",
    "check_quantized",
    "convert",
    "exactness",
    "full_size_graph",
    "meta_shapes",
    "quantize",
    "randomize",
    "rewritten",
    "state_bytes",
    "tiny_model",
]

LENGTH = 149
"""More than two pages, and a prime, so that no other axis of a model has this size."""


@frozen
class Tiny:
    folder: Path
    tokens: list[int]
    logits: np.ndarray
    model: torch.nn.Module


def tiny_model(config, folder, *, adjust=None, model_class=None, length=LENGTH, seed=0, **saving):
    """`adjust(model)` runs after `randomize`, for integer tables and weights with a narrow range.
    `saving` goes to `save_pretrained`, as in `max_shard_size="200KB"`."""
    torch.manual_seed(seed)
    build = model_class._from_config if model_class else _causal_model
    model = build(config, attn_implementation="eager").float().eval()
    with torch.no_grad():
        randomize(model)
        if adjust:
            adjust(model)
        model.save_pretrained(folder, **saving)

        def forward(tokens):
            return model(input_ids=torch.tensor([tokens]), use_cache=False).logits[0].numpy()

        tokens = tokens_without_ties(forward, config.get_text_config().vocab_size, length, seed)
        return Tiny(Path(folder), tokens, forward(tokens), model)


def _causal_model(config, **options):
    return transformers.AutoModelForCausalLM.from_config(config, **options)


def randomize(model):
    """Matrices keep their input's size, so every branch adds as much as the residual holds. Scores
    have a deviation of about 2, so attention is peaked. Gains, biases and scalars move well away
    from the 0 or 1 at which leaving them out would go unnoticed."""
    lookups = {id(m.weight): m for m in model.modules() if isinstance(m, torch.nn.Embedding)}
    for name, tensor in model.state_dict(keep_vars=True).items():
        if not tensor.is_floating_point():
            continue
        noise = torch.randn(tensor.shape)
        if id(tensor) in lookups:
            # A tied table must not let a token's own logit outweigh all the others.
            size = 0.5 / float(getattr(lookups[id(tensor)], "embed_scale", 1))
            tensor.data.copy_(noise * size)
        elif tensor.ndim >= 2:
            queries = name.endswith(("q_proj.weight", "q_b_proj.weight"))
            tensor.data.copy_(noise * (2 if queries else 1) * tensor.shape[-1] ** -0.5)
        elif name.endswith("A_log"):
            tensor.data.copy_(noise - 3)  # memories from a few tokens to a hundred
        else:
            tensor.data.add_(0.3 * noise.clamp(-2, 2))


def exactness(backend):
    """The most exact `--kv` that a backend must have, and the relative error allowed with it."""
    return ("f32", 1e-4) if backend == "reference" else ("f16", 1e-2)


def check_parity(tiny, backend, checkpoint=None):
    """`checkpoint` is another form of the same model, such as its GGUF."""
    kv, tolerance = exactness(backend)
    path = checkpoint or tiny.folder
    return check_architecture(
        path, tiny.tokens, tiny.logits, backend=backend, kv=kv, tolerance=tolerance
    )


def rewritten(folder, target, tensors=None, config=None):
    """A copy of a safetensors folder. `tensors` and `config` each map a dict to its replacement."""
    target = Path(target)
    shutil.copytree(folder, target, ignore=shutil.ignore_patterns("*.safetensors*", "*.gguf"))
    stored = {k: v for f in Path(folder).glob("*.safetensors") for k, v in load_file(f).items()}
    stored = {name: t.contiguous().clone() for name, t in (tensors or dict)(stored).items()}
    save_file(stored, target / "model.safetensors", {"format": "pt"})
    settings = json.loads((target / "config.json").read_text())
    (target / "config.json").write_text(json.dumps((config or dict)(settings)))
    return target
