"""The cache and attention against a few lines of numpy, and against the reference backend."""

import numpy as np
import pytest

from magnitude.api import (
    Graph,
    KVCache,
    Paged,
    PageTable,
    Rotary,
    Span,
    Window,
    attention,
    cache_write,
    embed,
    rope,
)
from tests.support.graphs import compiled, new_store, random_constant, relative_error, run_chunks

TOKENS = 700
# Of the worst token. Random keys and values carry errors of 0.6% in 8 bits and 10% in 4; queries
# and attention weights add about 1.5% to a quantized cache.
FROM_EXACT = {"f16": 2e-3, "k8v8": 0.04, "k8v4": 0.18}
FROM_SAME_CACHE = {"f16": 2e-4, "k8v8": 0.03, "k8v4": 0.03}


class Layer:
    def __init__(self, heads=2, share=3, key_dim=64, value_dim=64, window=None, adjacent=False):
        self.shape, self.window = (heads, share, key_dim, value_dim), window
        self.rotary = Rotary(key_dim, tuple(0.7 ** np.arange(key_dim // 4)), adjacent, 1.1)
        self.q = random_constant(TOKENS, heads * share * key_dim, seed=1)
        self.k = random_constant(TOKENS, heads * key_dim, seed=2)
        self.v = random_constant(TOKENS, heads * value_dim, seed=3)
        cache = KVCache(heads, key_dim, value_dim, Window(window) if window else Paged())
        written = cache_write(rope(embed(self.k), self.rotary), embed(self.v), cache)
        self.graph = Graph({"y": attention(rope(embed(self.q), self.rotary), written)}, 4096)

    def exact(self, tokens):
        heads, share, key_dim, value_dim = self.shape
        tokens = list(tokens)
        q = self.turned(self.q.floats()[tokens].reshape(len(tokens), heads, share, key_dim))
        k = self.turned(self.k.floats()[tokens].reshape(len(tokens), heads, 1, key_dim))
        scores = q.transpose(1, 2, 0, 3) @ k.transpose(1, 2, 3, 0) / key_dim**0.5
        age = np.subtract.outer(np.arange(len(tokens)), np.arange(len(tokens)))
        weights = np.exp(scores) * ((age >= 0) & (age < (self.window or len(tokens))))
        v = self.v.floats()[tokens].reshape(len(tokens), heads, 1, value_dim).transpose(1, 2, 0, 3)
        mixed = weights @ v / weights.sum(-1, keepdims=True)
        return mixed.transpose(2, 0, 1, 3).reshape(len(tokens), -1)

    def turned(self, x):
        pairs = len(self.rotary.frequencies)
        real = np.arange(pairs) * (2 if self.rotary.adjacent else 1)
        imaginary = real + (1 if self.rotary.adjacent else pairs)
        turns = np.exp(1j * np.outer(np.arange(len(x)), self.rotary.frequencies))[:, None, None]
        z = (x[..., real] + 1j * x[..., imaginary]) * turns * self.rotary.magnitude
        x[..., real], x[..., imaginary] = z.real, z.imag
        return x


def poison_new_pages(executor):
    """Fresh pages may hold anything, so make them hold NaN."""
    for pool in executor.pools:

        def commit(page, pool=pool, commit=pool.commit):
            commit(page)
            pool.write(page, b"\xff" * pool.page_bytes)

        pool.commit = commit


def run_layer(layer, kv, **options):
    with compiled("cpu", layer.graph, kv, **options) as executor:
        poison_new_pages(executor)
        return run_chunks(executor, range(TOKENS), sizes=(1, 64, 1, 2, 37, 1, 9))["y"]


@pytest.mark.parametrize(
    "kv", ["k8v4", *(pytest.param(kv, marks=pytest.mark.full) for kv in ("f16", "k8v8"))]
)
def test_each_format_on_each_instruction_set(kv, isa):
    layer = Layer()
    assert relative_error(run_layer(layer, kv), layer.exact(range(TOKENS))) < FROM_EXACT[kv]


@pytest.mark.parametrize("kv", FROM_EXACT)
@pytest.mark.parametrize(
    "shape",
    [
        {"heads": 3, "share": 1, "key_dim": 128, "value_dim": 128, "adjacent": True},
        {"heads": 1, "share": 7, "key_dim": 100, "value_dim": 40, "window": 70},
        pytest.param(
            {"heads": 1, "share": 16, "key_dim": 512, "value_dim": 256}, marks=pytest.mark.full
        ),
        pytest.param({"key_dim": 80, "value_dim": 96, "window": 600}, marks=pytest.mark.full),
        pytest.param({"key_dim": 24, "value_dim": 24, "window": 1}, marks=pytest.mark.full),
    ],
    ids=str,
)
def test_shapes_match_the_reference_backend(shape, kv):
    pytest.importorskip("torch")
    layer = Layer(**shape)
    with compiled("reference", layer.graph, kv) as executor:
        want = run_chunks(executor, range(TOKENS), sizes=(100,))["y"]
    got = run_layer(layer, kv, threads=3)
    assert relative_error(want, layer.exact(range(TOKENS))) < FROM_EXACT[kv]
    # A near-tie between two ways to clip a value can fall either way, so a few tokens may differ.
    errors = np.linalg.norm(got - want, axis=1) / np.linalg.norm(want, axis=1)
    assert np.quantile(errors, 0.99) < FROM_SAME_CACHE[kv]
    assert errors.max() < FROM_EXACT[kv]


@pytest.mark.parametrize("window", [None, 70])
@pytest.mark.parametrize("backend", ["cpu", "reference"])
def test_fork_snapshot_rollback_and_batching(backend, window):
    if backend == "reference":
        pytest.importorskip("torch")
    layer, random = Layer(window=window), np.random.default_rng(4)

    def step(*requests):
        """Each request is (state, its tokens so far, how many to add, how many are speculative)."""
        spans, want = [], []
        for state, history, count, speculative in requests:
            history += random.integers(0, TOKENS, count).tolist()
            spans.append(state.extend(history[-count:], min(count, 8), speculative))
            want.append(layer.exact(history)[-min(count, 8) :])
        assert relative_error(executor.run(spans)["y"], np.concatenate(want)) < FROM_EXACT["f16"]

    with compiled(backend, layer.graph) as executor:
        store = new_store(executor)
        first, one = store.sequence(), []
        step((first, one, 500, 0))
        step((first, one, 70, 0))
        snapshot, saved = first.snapshot(), list(one)
        second, two = first.fork(), list(one)
        step((first, one, 1, 0), (second, two, 1, 0))
        for kept in range(1, 9):
            step((first, one, 8, 7), (second, two, 3, 0))
            first.keep(kept)
            del one[len(one) - 8 + kept :]
        step(
            (store.restore(snapshot), saved, 5, 0),
            (first, one, 1, 0),
            (store.sequence(), [], 90, 0),
        )


def test_a_page_survives_being_read_out_and_written_back():
    layer = Layer()
    with compiled("cpu", layer.graph, "k8v4") as executor:
        want = run_chunks(executor, range(41), sizes=(40,))["y"][-1]
        (pool,) = executor.pools
        pool.commit(0)
        executor.run([Span(range(40), 0, 0, [PageTable([0])])])
        saved = pool.read(0)
        pool.release(0)
        pool.commit(9000)
        pool.write(9000, saved)
        np.testing.assert_array_equal(
            executor.run([Span([40], 40, 1, [PageTable([9000])])])["y"][0], want
        )
        with pytest.raises(ValueError, match="does not cover"):
            executor.run([Span([0], 64, 1, [PageTable([9000])])])
