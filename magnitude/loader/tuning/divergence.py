"""How far two executors' next-token distributions lie apart on a text."""

from collections.abc import Generator, Sequence
from contextlib import ExitStack

import numpy as np
from attrs import frozen

from magnitude.engine.sampler import log_softmax
from magnitude.interfaces.executor import Executor
from magnitude.kvcache.state import PageStore
from magnitude.weights.formats import Floats

_STEP_TOKENS = 32


@frozen
class Scored:
    """What follows one token of the text."""

    divergence: float
    agrees: bool
    logprob: float | None
    """The log-probability of the text's next token, if it has one."""
    baseline_logprob: float | None


def score_steps(
    executor: Executor, baseline: Executor, tokens: Sequence[int]
) -> Generator[list[Scored]]:
    """Scores a few tokens at a time, so that no long text's logits are held at once."""
    size = min(_STEP_TOKENS, executor.max_outputs, baseline.max_outputs)
    with ExitStack() as held:
        runs = [(each, PageStore(each.pools, 2**62).sequence()) for each in (executor, baseline)]
        for _, state in runs:
            held.callback(state.release)
        for start in range(0, len(tokens), size):
            step = tokens[start : start + size]
            got, want = (each.run([state.extend(step, len(step))]) for each, state in runs)
            following = [*tokens[start + 1 : start + 1 + size], None]
            yield list(map(_scored, got["logits"], want["logits"], following))


def _scored(logits: Floats, baseline: Floats, following: int | None) -> Scored:
    """Raises if a model computed no finite best logit. Tokens at minus infinity weigh nothing."""
    got, want = (np.maximum(log_softmax(row), np.float32(-1e4)) for row in (logits, baseline))
    return Scored(
        divergence=float((np.exp(want) * (want - got)).sum(dtype=np.float64)),
        agrees=bool(got.argmax() == want.argmax()),
        logprob=None if following is None else float(got[following]),
        baseline_logprob=None if following is None else float(want[following]),
    )
