"""Hopper's own kernels, on the emulator. On a Hopper, all the other tests use them."""

from itertools import product

import numpy as np
import pytest

from magnitude import api
from magnitude.testing import check_backend, schedules
from magnitude.testing.cases.case import Data
from magnitude_plugins.backends.cuda import tuning
from magnitude_plugins.backends.cuda.chip import Chip
from magnitude_plugins.backends.cuda.program import CudaPrograms
from tests.cuda.test_conformance import at_every_size
from tests.gpus.comparing import assert_rows_agree, beside_reference
from tests.gpus.graphs import K8V4, delta_layer, expert_layer, matrix
from tests.support.edits import by_default

pytest.importorskip("torch")

FORMATS = "Q4_K", "Q6_K", "Q8_0", "Q5_1", "Q3_K", "Q1_0", "IQ4_XS", "MXFP4"


@pytest.fixture
def launched(gpu, monkeypatch):
    """Makes the emulator a small Hopper. It gives the text of the kernels launched so far."""
    if gpu.name != "emulated GPU":
        pytest.skip("only for the emulator")
    gpu.chip, launch, texts = Chip(90, 3, 227 << 10), gpu.launch, set()
    monkeypatch.setattr(gpu, "launch", lambda call: texts.add(call[1].text) or launch(call))
    return lambda: "".join(texts)


def one_token(run):
    run.step(schedules.Feed(run.store.sequence(), 1))


def streaming(values):
    return 1 if set(values) == {0, 1, 2} else values[0]


@pytest.mark.parametrize("format", by_default(["Q4_K"], FORMATS))
def test_a_streaming_gemv_loses_little_beside_an_outlier(device, launched, format):
    """Its blocks refill their tiles, and the last one lacks a strip and part of another."""
    data = Data(1)
    values = data.random.normal(size=(1, 4096))
    values[0, 70] = 3000
    outputs = {"out": api.linear(data.given(values), matrix(data, format, 16 * 16 + 5, 4096))}
    assert_rows_agree(*beside_reference(device, data, outputs, one_token, streaming), 1e-3)
    assert "streaming_gemv<" in launched()


@pytest.mark.full
@pytest.mark.parametrize("choose", [None, streaming], ids=["defaults", "all streaming"])
def test_streaming_gemvs_keep_their_prologues_and_epilogues(device, launched, choose):
    data = Data(32)
    x = data.normal(512)
    x += delta_layer(data, x, 1, 2, 128)
    outputs = {"out": x + expert_layer(data, x, 8, 2, 256)}
    assert_rows_agree(*beside_reference(device, data, outputs, choose=choose), 5e-3)
    streamed = [line for line in launched().splitlines() if "streaming_gemv<" in line]
    assert any(".mixes = true" in line for line in streamed)


@pytest.mark.full
@pytest.mark.parametrize(
    "case",
    [
        *(f"attention/{name}/k8v4" for name in ("odd_heads", "wide_heads", "latent")),
        *(f"attention/{name}/f16" for name in ("odd_heads", "bidirectional")),
        "projection/mlp",
    ],
)
def test_asynchronous_matmuls_and_bulk_copies(case, cuda, launched, monkeypatch):
    monkeypatch.setattr(schedules, "SCHEDULES", {"at every size": at_every_size})
    check_backend(cuda, case)
    wanted = ["wgmma_attention<", ".bulk = true"] if "attention" in case else [".wgmma = true"]
    assert all(text in launched() for text in wanted)


@pytest.mark.parametrize("kv", [K8V4, api.KVFormat("f16", 16, 16)], ids=lambda kv: kv.name)
@pytest.mark.parametrize("chip", [Chip(90, 132, 227 << 10), Chip(120, 170, 99 << 10)])
def test_every_choice_of_attention_fits(chip, kv):
    caches = [api.KVCache(1, size, size) for size in (64, 72, 256, 512)]
    caches += [api.KVCache(1, 576, 512, latent=True)]
    for cache, heads, chosen in product(caches, (12, 64), (0, 9, 2048)):
        data = Data(8)
        values = None if cache.latent else data.normal(cache.value_dim)
        written = api.cache_write(data.normal(cache.key_dim), values, cache)
        entries = data.given(np.zeros((8, chosen))) if chosen else None
        mixed = api.attention(data.normal(heads * cache.key_dim), written, entries=entries)
        programs = CudaPrograms(api.Graph({"out": api.previous(mixed)}, 8), chip, kv)
        for program in programs.body(1), programs.body(2048):
            (kernel,) = (each for each in program.kernels if "stages" in each.space)
            for choice in product(*kernel.space.values()):
                source = program.write(kernel, dict(zip(kernel.space, choice, strict=True))).source
                assert source.shared_bytes <= chip.shared_bytes, (cache, heads, chosen, choice)


@pytest.mark.full
def test_a_trial_shows_the_state_that_a_draft_leaves(device, launched, monkeypatch):
    data = Data(64)
    graph = api.Graph({"out": api.previous(delta_layer(data, data.normal(256), 1, 2, 128))}, 64)
    weights = device.load(graph)
    kernels = weights.tunables(K8V4, 1 << 30)
    kernel = next(k for k in kernels if k.workload == "verify" and "delta_rule" in k.name)
    with kernel.bench() as compile_trial:
        trial = compile_trial(kernel.default)
        first, second = np.split(trial.result(), 2)
        monkeypatch.setattr(tuning, "_accept_drafts", lambda *_: None)
        again, after_one_token = np.split(trial.result(), 2)
    weights.close()
    assert np.array_equal(first, again)
    for other in first, after_one_token:
        assert np.abs(second - other).max() > kernel.tolerance * np.abs(second).max()
