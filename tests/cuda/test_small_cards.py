"""Wide heads are divided differently where a block has only a consumer card's shared memory."""

import pytest
from attrs import evolve

from magnitude import api
from magnitude.testing.cases.case import Data
from magnitude.testing.comparison import row_errors
from magnitude.testing.schedules import Feed
from tests.gpus.comparing import beside_reference

pytest.importorskip("torch")


def prompt_then_token(run):
    state = run.store.sequence()
    run.step(Feed(state, 130, outputs=2))
    run.step(Feed(state, 1))


@pytest.mark.full
@pytest.mark.parametrize(
    "cache",
    [api.KVCache(1, 512, 512), api.KVCache(1, 576, 512, latent=True)],
    ids=["wide", "latent"],
)
def test_attention_in_99_kib(gpu, device, cache):
    gpu.chip = evolve(gpu.chip, shared_bytes=99 << 10)
    data = Data(131)
    values = None if cache.latent else data.normal(cache.value_dim)
    written = api.cache_write(data.normal(cache.key_dim), values, cache)
    outputs = {"out": api.attention(data.normal(2 * cache.key_dim), written)}
    got, expected = beside_reference(device, data, outputs, prompt_then_token)
    assert row_errors(got["out"], expected["out"]).max() < 2e-3
