"""Weights as an architecture receives them, and GGUF files of any type, made with `gguf` alone."""

from functools import cache

import gguf
import numpy as np
from gguf import GGML_QUANT_SIZES
from gguf import GGMLQuantizationType as Type

from magnitude.catalog.resolve import open_checkpoint
from magnitude.checkpoint.weights import WeightLoader
from magnitude.interfaces.registry import installed
from magnitude.loader import selection

WIDTH, VOCABULARY = 256, 96
PROJECTIONS = ("attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down")


def loaded(path):
    """Every weight, by name."""
    registry = installed()
    checkpoint = selection.adapted(registry, open_checkpoint(path))
    weights = WeightLoader(checkpoint, registry.formats)
    tensors = {name: weights.tensor(name, *t.shape) for name, t in checkpoint.tensors.items()}
    weights.encode(threads=1)
    return tensors


def _gguf_decodes(kind):
    try:
        gguf.dequantize(np.zeros((1, GGML_QUANT_SIZES[kind][1]), np.uint8), kind)
    except NotImplementedError:
        return False
    return True


DECODED_TYPES = [kind.name for kind in Type if _gguf_decodes(kind)]
BLOCK_TYPES = [name for name in DECODED_TYPES if GGML_QUANT_SIZES[Type[name]][0] > 1]


def dequantized(raw, name):
    with np.errstate(all="ignore"):  # random scales include NaN and infinity
        return gguf.dequantize(raw, Type[name])


@cache
def _plausible_blocks(name):
    """Random bytes whose values happen to be centred, and of a size that keeps a signal's."""
    size = GGML_QUANT_SIZES[Type[name]][1]
    blocks = np.random.default_rng(0).integers(0, 256, (8000, size), np.uint8)
    if name == "NVFP4":
        blocks[:, :4] &= 0x0F  # four independent scales are seldom all small
    values = dequantized(blocks, name).astype(np.float64)
    with np.errstate(all="ignore"):
        spread, mean = values.std(axis=1), values.mean(axis=1)
    return blocks[(abs(np.log2(spread * WIDTH**0.5 + 1e-9)) < 1) & (abs(mean) < spread)]


def plausible_rows(name, rows, columns, seed=0):
    blocks = _plausible_blocks(name)
    shape = (rows, columns // GGML_QUANT_SIZES[Type[name]][0])
    return blocks[np.random.default_rng(seed).integers(0, len(blocks), shape)].reshape(rows, -1)


def write_tensors(path, tensors, settings=None):
    """`tensors` maps each name to (rows as stored, type)."""
    writer = gguf.GGUFWriter(path, "llama")
    for key, value in (settings or {}).items():
        (writer.add_uint32 if type(value) is int else writer.add_float32)(f"llama.{key}", value)
    for name, (rows, kind) in tensors.items():
        writer.add_tensor(name, rows, raw_dtype=Type[kind])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def write_mixed_llama(path, types, *, as_floats=False, width=WIDTH, layers=None, extra=None):
    """Its matrices take `types` in turn. `as_floats` stores what `gguf` decodes them to."""
    layers = layers or max(1, -(-(len(types) - 2) // len(PROJECTIONS)))
    prefixes = [f"blk.{layer}." for layer in range(layers)]
    matrices = {"token_embd": VOCABULARY, "output": VOCABULARY}
    matrices |= {prefix + name: width for prefix in prefixes for name in PROJECTIONS}
    norms = ["output_norm", *(p + name for p in prefixes for name in ("attn_norm", "ffn_norm"))]
    tensors = {f"{name}.weight": (np.ones(width, np.float32), "F32") for name in norms}
    for index, (name, rows) in enumerate(matrices.items()):
        kind = types[index % len(types)]
        raw = plausible_rows(kind, rows, width, seed=index)
        tensors[f"{name}.weight"] = (dequantized(raw, kind), "F32") if as_floats else (raw, kind)
    settings = {
        "context_length": 256,
        "block_count": layers,
        "embedding_length": width,
        "feed_forward_length": width,
        "attention.head_count": width // 64,
        "attention.layer_norm_rms_epsilon": 1e-5,
    }
    return write_tensors(path, tensors | (extra or {}), settings)
