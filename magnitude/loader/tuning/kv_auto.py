"""`--kv auto`: keeps the smallest cache format unless the model is measurably harmed by it."""

import math
import time
from collections.abc import Callable, Sequence
from contextlib import closing
from pathlib import Path

from magnitude.interfaces.backend import KVFormat
from magnitude.interfaces.executor import Executor
from magnitude.loader.tuning.divergence import score_steps
from magnitude.utils import storage
from magnitude.utils.log import notice, progress

RECORD_VERSION = 1
DIVERGENCE_LIMIT = 0.02
"""Mean KL divergence from a 16-bit cache, in nats."""
SAMPLE = Path(__file__).with_name("sample.txt")


def choose_format(
    small: KVFormat,
    larger: Sequence[KVFormat],
    compile: Callable[[KVFormat], Executor],
    encode: Callable[[str], Sequence[int]],
    identity: object,
    seconds: float,
) -> tuple[KVFormat, float]:
    """Chooses `small` or the first of `larger`, judged against the last. `identity` names the
    weights and the backend, for which the measurement is made once and stored. Also gives the
    seconds that it took, without compiling."""
    spent = 0.0
    path = storage.cache_path("tuning", f"cache-{storage.digest(identity, small)}.json")
    divergence = (storage.read_record(path, RECORD_VERSION) or {}).get("divergence")
    if not (isinstance(divergence, float) and math.isfinite(divergence)):
        if not seconds:
            return small, spent
        with closing(compile(small)) as executor, closing(compile(larger[-1])) as exact:
            deadline = (started := time.monotonic()) + seconds
            divergence = _divergence(executor, exact, encode(SAMPLE.read_text("utf-8")), deadline)
            spent = time.monotonic() - started
        storage.cache_record(path, RECORD_VERSION, {"divergence": divergence})
    if divergence > DIVERGENCE_LIMIT:
        notice(
            f"Using the {larger[0].name} cache: {small.name} changes this model's answers too much "
            f"(KL divergence {divergence:.3f}, limit {DIVERGENCE_LIMIT}). --kv overrides this."
        )
        return larger[0], spent
    return small, spent


def _divergence(
    executor: Executor, exact: Executor, tokens: Sequence[int], deadline: float
) -> float:
    """The mean divergence over as much of the text as time allows."""
    divergences: list[float] = []
    with (
        progress("Checking the cache format", len(tokens)) as advance,
        closing(score_steps(executor, exact, tokens)) as steps,
    ):
        began = time.monotonic()
        for step in steps:
            divergences += [scored.divergence for scored in step]
            advance(len(step))
            if 2 * (now := time.monotonic()) - began > deadline:
                break
            began = now
    return sum(divergences) / len(divergences)
