"""The sizes of published models' layers, and steps that take them 64k tokens deep."""

from contextlib import closing

import numpy as np

from magnitude import api
from magnitude.interfaces.registry import installed
from magnitude.kvcache.state import PageStore

DEPTH, PIECE, VOCABULARY = 65536, 256, 8192
LAYERS = {
    "Qwen3.5-35B-A3B": (2048, 16, api.KVCache(2, 256, 256)),
    "Qwen3-8B": (4096, 32, api.KVCache(8, 128, 128)),
    "gemma-4-12B": (3840, 16, api.KVCache(1, 512, 512)),
    "DeepSeek-V2-Lite": (2048, 16, api.KVCache(1, 576, 512, latent=True)),
}


def outputs(device, graph, kv, feed):
    format = next(format for format in device.kv_formats if format.name == kv)
    with closing(device.load(graph)) as weights, closing(weights.compile(format, {})) as executor:
        return np.concatenate(list(feed(executor, np.random.default_rng(1))))


def errors(got, expected):
    return np.linalg.norm(got - expected, axis=1) / np.linalg.norm(expected, axis=1)


def reference():
    return installed().backends["reference"].open(None)


def deep_steps(executor, random):
    """Attending while filling would take the reference an hour, so the cache is put together from
    short sequences. Then comes a step of each size."""
    pages = range(DEPTH // 64 + 8)
    for page in pages:
        executor.pools[0].commit(page)

    def step(start, count, wanted, first_page=0):
        tokens = random.integers(VOCABULARY, size=count).tolist()
        span = api.Span(
            tokens, start, wanted, [api.PageTable(pages[first_page:][: stop(start + count)])]
        )
        return executor.run([span])["out"].copy()

    def stop(tokens):
        return -(-tokens // 64)

    for start in range(0, DEPTH, PIECE):
        step(0, PIECE, 0, start // 64)
    start = DEPTH
    for count in (1, 8, 13, 50, 200, 1):
        yield step(start, count, min(count, 32))
        start += count


def long_steps(executor, random):
    state = PageStore(executor.pools, 2**40).sequence()
    for count in (2048, 1, 8, 50, 777, 1):
        tokens = random.integers(VOCABULARY, size=count).tolist()
        while tokens:
            step, tokens = tokens[: executor.max_rows], tokens[executor.max_rows :]
            rows = executor.run([state.extend(step, 0 if tokens else min(count, 32))])["out"]
        yield rows.copy()
