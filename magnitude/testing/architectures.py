"""Checks an architecture against logits from an independent implementation."""

import os
from collections.abc import Sequence
from contextlib import closing

import numpy as np
from numpy.typing import ArrayLike

from magnitude.loader.load import load_model
from magnitude.loader.options import EngineOptions
from magnitude.testing.schedules import check_schedules

SHORTEST = 8


def check_architecture(
    checkpoint: str | os.PathLike[str],
    tokens: Sequence[int],
    expected: ArrayLike,
    *,
    backend: str = "reference",
    kv: str = "f32",
    quantize: str = "none",
    tolerance: float = 1e-4,
    set_aside: ArrayLike | None = None,
) -> float:
    """Load a checkpoint, without tuning, and compare its logits with `expected`, one row a token.

    The tokens are fed in one pass, with few outputs, in odd chunks, one by one, batched with other
    sequences, and after a fork, a restore and rollbacks. Returns the relative error of the worst
    token, or raises `ConformanceError` if that exceeds `tolerance`. `set_aside` has a flag for
    each token; flagged ones are fed but not compared.

        check_architecture(folder, tokens, logits, backend="cpu", kv="f16", tolerance=1e-2)
    """
    logits = np.asarray(expected, np.float32)
    skipped = np.zeros(len(tokens), bool) if set_aside is None else np.asarray(set_aside, bool)
    if logits.ndim != 2 or len(logits) != len(tokens) or skipped.shape != (len(tokens),):
        raise ValueError("expected needs one row for each token, and set_aside one flag")
    if np.count_nonzero(~skipped) < SHORTEST:
        raise ValueError(f"the check needs at least {SHORTEST} tokens to compare")
    if not (np.isfinite(logits).all() and 0 < tolerance < 1):
        raise ValueError("expected must be finite, and tolerance between 0 and 1")
    options = EngineOptions(
        backend=backend, kv=kv, quantize=quantize, draft="none", context=len(tokens)
    )
    with closing(load_model(checkpoint, options, tune=False)) as model:
        if not 0 <= min(tokens) <= max(tokens) < model.vocabulary:
            raise ValueError(f"token ids must be from 0 to {model.vocabulary - 1}")
        return check_schedules(
            model.executor, tokens, {"logits": logits}, {"logits": tolerance}, set_aside=skipped
        )
