"""A smaller model as the drafter, against transformers decoding that model greedily."""

import pytest
import torch

import magnitude
from magnitude.testing import ConformanceError, check_drafter
from tests.architectures.qwen_models import tiny_qwen
from tests.drafters.outlines import outline
from tests.support.parity import exactness, rewritten

LENGTHS = (1, 30, 62, 64, 130)


def greedy_drafts(model, tokens, count=4):
    expected = {}
    for length in LENGTHS:
        history, rows = list(tokens[: length + 1]), []
        for _ in range(count):
            with torch.no_grad():
                rows.append(model(torch.tensor([history]), use_cache=False).logits[0, -1])
            history.append(int(rows[-1].argmax()))
        scores = torch.stack(rows)
        best, second = scores.topk(2).values.T
        if (best - second).min() > 0.02:
            confidence = scores.softmax(-1).amax(-1)
            expected[length] = {
                "scores": scores,
                "tokens": history[-count:],
                "confidence": confidence,
            }
    assert len(expected) >= 3
    return expected


@pytest.mark.parametrize(
    ("target", "small"), [("qwen3", "qwen2-window"), ("qwen3.5", "qwen3.5-text-yarn")]
)
def test_it_proposes_what_that_model_would_write(target, small, backend):
    target, small = tiny_qwen(target), tiny_qwen(small)
    kv, tolerance = exactness(backend)
    expected = greedy_drafts(small.model, small.tokens)
    options = {"backend": backend, "kv": kv, "tolerance": tolerance}
    check_drafter(target.folder, small.folder, small.tokens, expected, **options)


def test_the_check_notices_another_drafter():
    target, small = tiny_qwen("qwen3"), tiny_qwen("qwen2-window")
    expected = greedy_drafts(small.model, small.tokens)
    with pytest.raises(ConformanceError):
        check_drafter(target.folder, target.folder, small.tokens, expected)


def test_another_vocabulary_is_refused(tmp_path):
    def halved(tensors):
        return tensors | {name: tensors[name][:128] for name in ["model.embed_tokens.weight"]}

    small = tiny_qwen("qwen2").folder
    small = rewritten(small, tmp_path / "small", halved, lambda c: c | {"vocab_size": 128})
    with pytest.raises(magnitude.CheckpointError, match=r"cannot draft for .* have 128 and"):
        magnitude.load(tiny_qwen("qwen3").folder, backend="reference", draft=small)


def test_a_drafter_larger_than_its_model_gets_a_notice(caplog):
    folders = [tiny_qwen(name).folder for name in ("qwen3", "qwen3.5")]
    small, large = sorted(folders, key=lambda each: outline(each).graph.active_weight_bytes)
    outline(large, small)
    assert "is larger than" not in caplog.text
    outline(small, large)
    assert "is larger than" in caplog.text


def test_a_mistyped_drafter_names_the_choices():
    with pytest.raises(magnitude.MagnitudeError, match="draft must be auto, none, suffix or a"):
        magnitude.load(tiny_qwen("qwen3").folder, backend="reference", draft="sufix")
