"""Hybrids as they are published in FP8, NVFP4 and MLX form, where fused matrices must be split
after their scales are joined."""

import re
from functools import cache

import pytest
import torch
from safetensors.torch import load_file

from magnitude.catalog.resolve import open_checkpoint
from tests.architectures.qwen_models import as_mlx_converts, tiny_qwen
from tests.quantizers import exporters
from tests.support.edits import one_pass_logits, scratch
from tests.support.full_size import build_graph
from tests.support.graphs import relative_error
from tests.support.parity import check_quantized, convert, rewritten

pytestmark = pytest.mark.full
MIXERS = r"(self_attn\.._proj|in_proj_(qkv|z|qkvz)|out_proj)\.weight"
EXPERTS = r"(expert.*_proj|lm_head)\.weight"


def mixed_precision(tensors):
    """As NVIDIA's Qwen3.6-35B-A3B: FP8 token mixers, NVFP4 experts and head."""
    pytest.importorskip("compressed_tensors")
    eight = exporters.compressed(tensors, "FP8", MIXERS)
    four = exporters.compressed(eight.stored, "NVFP4", EXPERTS)
    decoded = {n: (eight if re.search(MIXERS, n) else four).decoded[n] for n in tensors}
    return exporters.Export(four.stored, decoded, four.settings)


def block_fp8(tensors):
    pytest.importorskip("compressed_tensors")
    return exporters.compressed(tensors, "FP8_BLOCK", f"{MIXERS}|{EXPERTS}")


def nvfp4(tensors):
    pytest.importorskip("compressed_tensors")
    return exporters.compressed(tensors, "NVFP4", f"{MIXERS}|{EXPERTS}")


def mlx(tensors):
    """mlx-lm drops the vision tower, and quantizes every matrix but the convolutions."""
    tensors = {n: t for n, t in as_mlx_converts(tensors).items() if "vision" not in n}
    kept = {name: tensor for name, tensor in tensors.items() if "conv1d" in name}
    rest = {name: tensor for name, tensor in tensors.items() if name not in kept}
    export = exporters.mlx(rest, group_size=32, dtype=torch.float32)
    return exporters.Export(export.stored | kept, export.decoded | kept, export.settings)


RELEASES = [
    ("qwen3.5-moe", mixed_precision),
    ("qwen3.5-moe", nvfp4),
    ("qwen3.5-moe", mlx),
    ("qwen3-next", block_fp8),
    ("qwen3-next", mlx),
]


@cache
def released(variant, exporter):
    """The quantized folder, and one with the floats that the exporting library decodes from it."""
    source, folder = tiny_qwen(variant).folder, scratch() / f"{variant}-{exporter.__name__}"
    export = exporter(load_file(source / "model.safetensors"))
    return (
        rewritten(source, folder / "codes", lambda _: export.stored, lambda c: c | export.settings),
        rewritten(source, folder / "floats", lambda _: export.decoded),
    )


@pytest.mark.parametrize(("variant", "exporter"), RELEASES)
def test_each_weight_has_its_decoded_values(variant, exporter):
    """Logits would not do: FP8 runs as 8-bit integers, and that rounding changes some routes."""
    codes, floats = (build_graph(open_checkpoint(path)) for path in released(variant, exporter))
    assert sum(t.nbytes for t in codes.tensors) < 0.4 * sum(t.nbytes for t in floats.tensors)
    for ours, theirs in zip(codes.tensors, floats.tensors, strict=True):
        values = theirs.floats()
        half_a_step = 0.57 / 127 if ours.format.name == "Q8_0" else 0  # with its scale's rounding
        assert abs(ours.floats() - values).max() <= (half_a_step + 1e-6) * abs(values).max()


@pytest.mark.parametrize(("variant", "exporter"), RELEASES[::2])
def test_native_kernels_match_the_reference(variant, exporter, native):
    check_quantized(released(variant, exporter)[0], native)


def test_nvfp4_through_the_converter():
    codes, floats = released("qwen3.5-moe", nvfp4)
    gguf, tokens = open_checkpoint(convert(codes, "--no-mtp")), tiny_qwen("qwen3.5-moe").tokens
    assert gguf.tensors["blk.0.ssm_out.weight"].type == "NVFP4"
    assert relative_error(one_pass_logits(gguf, tokens), one_pass_logits(floats, tokens)) <= 1e-4
