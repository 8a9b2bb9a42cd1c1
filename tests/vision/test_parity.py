"""Prompts with images give transformers' tokens and logits."""

from contextlib import closing
from itertools import cycle

import numpy as np
import pytest
from attrs import evolve

from magnitude.catalog.resolve import open_checkpoint
from magnitude.chat.chat_format import ChatFormat
from magnitude.chat.messages.reader import read_conversation
from magnitude.engine.sequence import TokenSequence
from magnitude.kvcache.state import PageStore
from magnitude.loader.load import load_model
from magnitude.loader.options import EngineOptions
from magnitude.testing.comparison import row_errors
from tests.support.edits import by_default
from tests.support.parity import exactness
from tests.vision.models import (
    GEMMAS,
    as_sent,
    converted,
    flash,
    gemma3,
    gemma4_12b,
    picture,
    qwen,
    smol,
    user,
)

MESSAGES = [
    user(picture(171, 73), "Before, between", picture(30, 61, seed=1), "and after."),
    {"role": "assistant", "content": "Two."},
    user("Which is wider?"),
]


def logits_in_chunks(model, prompt):
    sequence, rows, positions = TokenSequence(prompt.tokens, 0, inputs=prompt.inputs), [], []
    state, sizes = PageStore(model.executor.pools, 2**40).sequence(), cycle((31, 1, 7, 29))
    while (start := state.length) < len(prompt.tokens):
        whole = sequence.whole_span(start)
        end = start + whole if whole else sequence.causal_end(start, start + next(sizes))
        tokens = prompt.tokens[start:end].tolist()
        span = sequence.with_inputs(state.extend(tokens, min(len(tokens), 31)), model.inputs)
        rows.append(model.executor.run([span])["logits"].copy())
        positions += range(state.length - span.outputs, state.length)
    return np.concatenate(rows), positions


def check(family, path, messages=MESSAGES, **options):
    kv, tolerance = exactness(options.get("backend", "cpu"))
    options = EngineOptions(kv=kv, quantize="none", draft="none", context=2048, **options)
    tokens, expected = family().expected(messages)
    with closing(load_model(path, options, tune=False)) as model:
        folder = open_checkpoint(family().folder)  # The tiny GGUF has no tokenizer.
        chat = evolve(model, tokenizer=folder.load_tokenizer(), chat_template=folder.chat_template)
        prompt = ChatFormat(chat).prepare(read_conversation(as_sent(messages)))
        assert prompt.tokens.tolist() == tokens
        logits, positions = logits_in_chunks(model, prompt)
        # The converter trims a Gemma's vocabulary to its tokenizer's.
        assert row_errors(logits, expected[positions, : logits.shape[1]]).max() < tolerance


@pytest.mark.parametrize(
    "family", by_default([qwen, GEMMAS[0]], [qwen, smol, *GEMMAS], pytest.mark.full_if_native)
)
def test_two_images_of_different_shapes(family, backend):
    check(family, family().folder, backend=backend)


@pytest.mark.full_if_native
@pytest.mark.parametrize("family", by_default([qwen, smol], [qwen, smol, *GEMMAS]))
def test_the_same_from_an_mmproj_file(family, backend):
    check(family, converted(family), backend=backend)


@pytest.mark.full
def test_an_indexer_follows_the_positions_within_images():
    check(flash, flash().folder, backend="reference")
    check(flash, converted(flash), backend="reference")


@pytest.mark.parametrize(("family", "layers"), [(qwen, 2), (gemma3, 5)])
def test_the_same_in_pipeline_stages(family, layers):
    check(family, family().folder, devices=f"cpu=1,cpu={layers}")


@pytest.mark.parametrize("family", [qwen, smol, gemma3, gemma4_12b])
def test_any_size_is_laid_out_as_transformers_does(family):
    options = EngineOptions(backend="reference", quantize="none", draft="none", context=4096)
    sizes = np.exp(np.random.default_rng(0).uniform(1.5, 6.7, (12, 2))).astype(int).tolist()
    with closing(load_model(family().folder, options, tune=False)) as model:
        chat = ChatFormat(model)
        for size in [(1, 1), (20, 12), (12, 20), (364, 364), (700, 400), *sizes]:
            messages = [user("Look.", picture(*size))]
            tokens = chat.prepare(read_conversation(as_sent(messages))).tokens
            assert tokens.tolist() == family().process(messages)["input_ids"][0].tolist(), size
        for size in (1, 30000), (30000, 1):
            assert chat.count(read_conversation(as_sent([user(picture(*size))]))) < 2100


@pytest.mark.full
def test_a_model_that_sees_is_checked_and_tuned(native, monkeypatch, caplog):
    monkeypatch.setenv("MAGNITUDE_SELF_CHECK", "1")
    monkeypatch.setenv("MAGNITUDE_TUNE_SECONDS", "8")
    options = EngineOptions(backend=native, kv="f16", quantize="none", draft="none", context=1024)
    load_model(qwen().folder, options).close()
    assert not any(word in caplog.text for word in ("Rejected", "wrong"))
    check(qwen, qwen().folder, backend=native)


@pytest.mark.full
def test_an_image_of_more_tokens_than_a_usual_step(backend):
    messages = [user(picture(480, 270), "What is it?")]
    assert len(gemma4_12b().expected(messages)[0]) > 1100
    check(gemma4_12b, gemma4_12b().folder, messages, backend=backend)
