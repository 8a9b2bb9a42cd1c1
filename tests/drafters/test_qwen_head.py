"""The prediction head of the hybrid Qwens, against transformers' MtpModel."""

from functools import cache

import pytest
import torch

import magnitude
from magnitude.testing import ConformanceError
from tests.architectures.qwen_models import as_mlx_converts, converted_qwen, tiny_qwen
from tests.drafters.expectations import check
from tests.drafters.outlines import outline
from tests.drafters.prediction_heads import random_head
from tests.support.edits import by_default, scratch, with_settings
from tests.support.parity import convert, rewritten

VARIANTS = ["qwen3.5", "qwen3.5-moe", "qwen3.5-text-yarn", "qwen3.5-published-heads", "qwen3-next"]
NAMES = ("mtp.pre_fc_norm_embedding", "mtp.pre_fc_norm_hidden", "mtp.fc", "mtp.norm")


@cache
def with_head(variant):
    tiny = tiny_qwen(variant)
    head, expected = random_head(tiny, "mtp.layers.0", NAMES, mtp_layer_types=["full_attention"])
    return rewritten(tiny.folder, scratch() / f"{variant}-mtp", lambda own: own | head), expected


@cache
def converted(variant, *flags):
    return convert(with_head(variant)[0], *flags)


@pytest.mark.parametrize("variant", by_default(["qwen3.5"], VARIANTS))
def test_safetensors(variant, backend):
    folder, expected = with_head(variant)
    check(folder, "auto", tiny_qwen(variant), expected, backend)


@pytest.mark.full_if_native
@pytest.mark.parametrize("variant", by_default(["qwen3.5-moe"], VARIANTS))
def test_gguf(variant, backend):
    check(converted(variant), "auto", tiny_qwen(variant), with_head(variant)[1], backend)


@pytest.mark.full
def test_a_gguf_of_the_head_alone_drafts_for_its_own_model_only():
    tiny, head = tiny_qwen("qwen3.5"), converted("qwen3.5", "--mtp")
    for target in (tiny.folder, converted_qwen("qwen3.5")):
        check(target, head, tiny, with_head("qwen3.5")[1], "reference")
    with pytest.raises(magnitude.CheckpointError, match="not made for a qwen3 model"):
        outline(tiny_qwen("qwen3").folder, draft=head)


@pytest.mark.full
def test_the_check_notices_a_pair_in_the_wrong_order(tmp_path):
    def swapped(tensors):
        return tensors | {"mtp.fc.weight": tensors["mtp.fc.weight"].roll(256, 1)}

    folder, expected = with_head("qwen3.5")
    folder = rewritten(folder, tmp_path / "copy", swapped)
    with pytest.raises(ConformanceError):
        check(folder, "auto", tiny_qwen("qwen3.5"), expected, "reference")


def test_an_announced_head_may_be_missing(caplog):
    checkpoint = with_settings(tiny_qwen("qwen3.5").folder, {"mtp_num_hidden_layers": 1})
    assert outline(checkpoint).drafted.draft is None
    assert not caplog.records


@pytest.mark.parametrize(
    ("tensors", "settings", "reason"),
    [
        (dict, {"mtp_use_dedicated_embeddings": True}, "mtp_use_dedicated_embeddings"),
        (lambda t: t | {"mtp.layers.1.input_layernorm.weight": torch.ones(256)}, {}, "than one"),
        (lambda t: {n: x for n, x in t.items() if n != "mtp.norm.weight"}, {}, "mtp.norm.weight"),
        (as_mlx_converts, {}, "MLX"),
    ],
)
def test_the_model_loads_without_a_head_that_is_refused(
    tensors, settings, reason, tmp_path, caplog
):
    folder = rewritten(with_head("qwen3.5")[0], tmp_path / "copy", tensors)
    assert outline(with_settings(folder, settings)).drafted.draft is None
    assert reason in caplog.text


def test_it_is_quantized_as_the_model_is_and_shares_its_tables():
    model = outline(with_head("qwen3.5")[0], quantize="q4_k")
    added = set(model.graph.tensors) - set(model.target.tensors)
    matrices = [tensor for tensor in added if tensor.rows > 1]
    assert all(tensor.name.startswith("mtp.") for tensor in matrices)
    assert len(matrices) == 9  # fc, three of the MLP, and five of gated attention: each once
    assert {tensor.format.name for tensor in matrices} == {"Q4_K", "Q6_K"}
