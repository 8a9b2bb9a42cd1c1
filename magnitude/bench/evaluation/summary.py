"""An evaluation's figures, under the names that `--json` gives them."""

import math
from collections.abc import Sequence
from statistics import fmean, stdev

import numpy as np
from attrs import frozen

from magnitude.bench.evaluation.retrieval import Asked
from magnitude.loader.tuning.divergence import Scored


@frozen(kw_only=True)
class Divergence:
    """Over the text's tokens from `start` up to `end`."""

    start: int
    end: int
    kl: float
    kl_p99: float
    top_token_agreement: float
    perplexity: float
    baseline_perplexity: float


@frozen(kw_only=True)
class Retrieval:
    """Scores are in percent. None stands for all tasks, lengths or depths together."""

    task: str | None
    length: int | None
    depth: float | None
    samples: int
    score: float
    baseline_score: float
    standard_error: float | None
    """Of the difference between the two, which answered the same questions."""


def divergence(scored: Sequence[Scored], start: int, end: int) -> Divergence:
    rows = scored[start:end]
    divergences = [row.divergence for row in rows]
    return Divergence(
        start=start,
        end=end,
        kl=fmean(divergences),
        kl_p99=float(np.quantile(divergences, 0.99)),
        top_token_agreement=fmean(row.agrees for row in rows),
        perplexity=_perplexity([row.logprob for row in rows]),
        baseline_perplexity=_perplexity([row.baseline_logprob for row in rows]),
    )


def _perplexity(logprobs: Sequence[float | None]) -> float:
    return math.exp(min(-fmean(each for each in logprobs if each is not None), 700))


def retrieval(
    asked: Sequence[Asked], task: str | None, length: int | None, depth: float | None = None
) -> Retrieval:
    differences = [each.score - each.baseline_score for each in asked]
    error = 100 * stdev(differences) / math.sqrt(len(asked)) if len(asked) > 1 else None
    return Retrieval(
        task=task,
        length=length,
        depth=depth,
        samples=len(asked),
        score=100 * fmean(each.score for each in asked),
        baseline_score=100 * fmean(each.baseline_score for each in asked),
        standard_error=error,
    )
