"""`--kv auto`: keeps the smallest cache format unless the model is measurably harmed by it."""

import math
import time
from collections.abc import Callable, Sequence
from contextlib import closing
from pathlib import Path

import numpy as np

from magnitude import storage
from magnitude.backend import KVFormat
from magnitude.engine.sampler import log_softmax
from magnitude.engine.state import PageStore
from magnitude.plan import Plan
from magnitude.report import notice, progress
from magnitude.weights.formats import Floats

RECORD_VERSION = 1
DIVERGENCE_LIMIT = 0.02
"""Mean KL divergence from a 16-bit cache, in nats."""
SAMPLE = Path(__file__).with_name("sample.txt")
_STEP_TOKENS = 32


def choose_format(
    formats: Sequence[KVFormat],
    make_plan: Callable[[KVFormat], Plan],
    encode: Callable[[str], Sequence[int]],
    identity: object,
    seconds: float,
) -> KVFormat:
    """`identity` names the weights and the backend. A measurement is stored, and made only once."""
    small = formats[0]
    larger = sorted((f for f in formats if f.value_bits > small.value_bits), key=_bits)
    if small.value_bits >= 16 or not larger:
        return small
    path = storage.cache_folder("tuning") / f"cache-{storage.digest(identity, small)}.json"
    divergence = (storage.read_record(path, RECORD_VERSION) or {}).get("divergence")
    if not (isinstance(divergence, float) and math.isfinite(divergence)):
        if not seconds:
            return small
        with closing(make_plan(small)) as plan, closing(make_plan(larger[-1])) as exact:
            deadline = time.monotonic() + seconds
            divergence = _divergence(plan, exact, encode(SAMPLE.read_text("utf-8")), deadline)
        storage.write_record(path, RECORD_VERSION, {"divergence": divergence})
    if divergence > DIVERGENCE_LIMIT:
        notice(
            f"Using the {larger[0].name} cache: {small.name} changes this model's answers too much "
            f"(KL divergence {divergence:.3f}, limit {DIVERGENCE_LIMIT}). --kv overrides this."
        )
        return larger[0]
    return small


def _bits(format: KVFormat) -> int:
    return format.key_bits + format.value_bits


def _divergence(plan: Plan, exact: Plan, tokens: Sequence[int], deadline: float) -> float:
    """Over as much of the text as time allows."""
    runs = [(each, PageStore(each.pools, 2**62).sequence()) for each in (plan, exact)]
    size = min(_STEP_TOKENS, plan.max_outputs)
    divergences: list[float] = []
    with progress("Checking the cache format", len(tokens)) as advance:
        for start in range(0, len(tokens), size):
            began, step = time.monotonic(), tokens[start : start + size]
            got, want = (
                _logprobs(each.run([state.extend(step, len(step))])["logits"])
                for each, state in runs
            )
            divergences += (np.exp(want) * (want - got)).sum(1).tolist()
            advance(len(step))
            if 2 * time.monotonic() - began > deadline:
                break
    return sum(divergences) / len(divergences)


def _logprobs(logits: Floats) -> Floats:
    """Raises if the model computed no finite best logit. Tokens at minus infinity weigh nothing."""
    return np.maximum(np.stack([log_softmax(row) for row in logits]), np.float32(-1e4))
