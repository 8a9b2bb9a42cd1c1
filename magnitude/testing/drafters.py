"""Checks a drafter against scores from an independent implementation.

A wrong drafter still gives right text, only slowly, so nothing else would notice.
"""

import os
from collections.abc import Mapping, Sequence
from contextlib import closing

import numpy as np
from numpy.typing import ArrayLike

from magnitude.engine.model import LoadedModel
from magnitude.engine.speculation.passes import run_passes
from magnitude.kvcache.state import PageStore, SequenceState
from magnitude.loader.load import load_model
from magnitude.loader.options import EngineOptions
from magnitude.testing.comparison import require, row_errors

_STRAY = 3
"""Tokens that are fed and taken back, as a rejected draft is."""


def check_drafter(
    target: str | os.PathLike[str],
    draft: str | os.PathLike[str],
    tokens: Sequence[int],
    expected: Mapping[int, Mapping[str, ArrayLike]],
    *,
    backend: str = "reference",
    kv: str = "f32",
    tolerance: float = 1e-4,
) -> float:
    """`draft` is as for `--draft`. `expected[n]` is what the drafter gives once the target has
    read `tokens[:n]` and chosen `tokens[n]`: its `scores`, `tokens` and perhaps `confidence`, with
    a row for each proposed token. Choose tokens at which no choice is nearly tied.

    Each length is reached in one piece, and token by token past rejected drafts; all are then
    drafted for alone, and together. Returns the worst relative error.
    """
    if not expected or not 0 < min(expected) <= max(expected) < len(tokens):
        raise ValueError("expected needs lengths from 1 to one less than the number of tokens")
    options = EngineOptions(backend=backend, kv=kv, quantize="none", draft=os.fspath(draft))
    with closing(load_model(target, options, tune=False, draft_scores=True)) as model:
        require(model.drafting.passes is not None, f"--draft {draft} gives no drafter with a graph")
        store = PageStore(model.executor.pools, 2**62)
        lengths = sorted(expected)
        states = [_read(model, store.sequence(), tokens[:length]) for length in lengths]
        rolling = store.sequence()
        for length in lengths:
            states.append(_read_past_rejections(model, rolling, tokens[:length]).fork())
        sequences = [(state, int(tokens[state.length])) for state in states]
        count = max(len(np.asarray(rows["scores"])) for rows in expected.values())
        alone = [run_passes(model, [each], count)[0] for each in sequences]
        results = [*alone, *run_passes(model, sequences, count)]
        return max(
            _compare(got, expected[state.length], state.length, tolerance)
            for got, state in zip(results, states * 2, strict=True)
        )


def _read(model: LoadedModel, state: SequenceState, tokens: Sequence[int]) -> SequenceState:
    while piece := tokens[state.length :][: model.executor.max_rows]:
        model.executor.run([state.extend(piece, outputs=0)])
    return state


def _read_past_rejections(
    model: LoadedModel, state: SequenceState, tokens: Sequence[int]
) -> SequenceState:
    while right := tokens[state.length :][: 1 + state.length % 5]:
        if state.length:
            run_passes(model, [(state, right[0])], 2)
        step = [*right, *tokens[:_STRAY]]
        model.executor.run([state.extend(step, outputs=1, speculative=len(step) - 1)])
        state.keep(len(right))
    return state


def _compare(
    got: Mapping[str, ArrayLike], expected: Mapping[str, ArrayLike], length: int, tolerance: float
) -> float:
    worst = 0.0
    for name, values in sorted(expected.items()):
        require(name in got, f"the drafter has no {name}")
        want, rows = np.asarray(values, np.float32), np.asarray(got[name], np.float32)
        label = f"{name} after {length} tokens"
        require(rows.size == want.size, f"{label} has the shape {rows.shape}, not {want.shape}")
        want = want.reshape(rows.shape)
        if name == "tokens":
            require(np.array_equal(rows, want), f"{label} are {rows.ravel()}, not {want.ravel()}")
            continue
        errors = row_errors(rows, want) if name == "scores" else np.abs(rows - want)
        worst = max(worst, error := float(errors.max()))
        require(error <= tolerance, f"{label}: error {error:.2g} exceeds {tolerance:.2g}")
    return worst
