"""Measures what tuning gained, on the whole model."""

import time
from collections.abc import Sequence
from statistics import median

from attrs import frozen

from magnitude.interfaces.executor import Executor
from magnitude.kvcache.state import PageStore
from magnitude.loader.tuning.kernels import TuningRun

_PROMPT_TOKENS = 256
_DECODE_STEPS = 16
_ROUNDS = 5
_SECONDS = 10


@frozen
class TuningGain:
    name: str
    default_tok_s: float
    tuned_tok_s: float


@frozen
class TuneReport:
    run: TuningRun
    rates: Sequence[TuningGain]
    seconds: float


def compare(default: Executor, tuned: Executor, token_limit: int) -> list[TuningGain]:
    """The median speeds of both executors, over alternating runs."""
    rounds: list[list[tuple[float, float]]] = []
    deadline = time.monotonic() + _SECONDS
    while not rounds or (len(rounds) < _ROUNDS and time.monotonic() < deadline):
        rounds.append([_rates(executor, token_limit) for executor in (default, tuned)])
    return [
        TuningGain(name, *(median(each[side][index] for each in rounds) for side in (0, 1)))
        for index, name in enumerate(("prefill", "decode"))
    ]


def _rates(executor: Executor, token_limit: int) -> tuple[float, float]:
    state = PageStore(executor.pools, 2**62).sequence()
    prompt = [index % token_limit for index in range(min(_PROMPT_TOKENS, executor.max_rows))]
    start = time.perf_counter()
    executor.run([state.extend(prompt)])
    middle = time.perf_counter()
    for token in prompt[:_DECODE_STEPS]:
        executor.run([state.extend([token])])
    end = time.perf_counter()
    state.release()
    return len(prompt) / (middle - start), _DECODE_STEPS / (end - middle)
