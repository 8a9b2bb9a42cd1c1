"""Runs an executor's draft graph."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack

import numpy as np

from magnitude.engine.model import DraftPasses, LoadedModel
from magnitude.interfaces.executor import Span
from magnitude.kvcache.state import SequenceState
from magnitude.weights.formats import Floats

Rows = Mapping[str, Floats]


def most_tokens(passes: DraftPasses) -> int:
    return len(passes.masks) + (not passes.skips_first) if passes.masks else passes.most


def run_passes(
    model: LoadedModel, sequences: Sequence[tuple[SequenceState, int]], count: int
) -> list[Rows]:
    """Gives, for each state and the token that follows it, the graph's outputs with a row for each
    proposed token: a whole block, or else `count` of them. The states stay as they were."""
    passes = model.drafting.passes
    assert passes
    together = model.executor.max_outputs // (1 + len(passes.masks))
    return [
        rows
        for first in range(0, len(sequences), together)
        for rows in _run_together(model, passes, sequences[first : first + together], count)
    ]


def _run_together(
    model: LoadedModel,
    passes: DraftPasses,
    sequences: Sequence[tuple[SequenceState, int]],
    count: int,
) -> list[Rows]:
    executor, block = model.executor, 1 + len(passes.masks)
    count = 1 if passes.masks else count
    tokens = [token for _, token in sequences]
    results = []
    with ExitStack() as sketches:
        tables = [
            sketches.enter_context(state.sketch(block * count, passes.written))
            for state, _ in sequences
        ]
        for done in range(count):
            spans = [
                Span([token, *passes.masks], state.length + done * passes.advances, block, own)
                for (state, _), token, own in zip(sequences, tokens, tables, strict=True)
            ]
            outputs = {
                name: rows.reshape(len(spans), block, -1)[:, passes.skips_first :].copy()
                for name, rows in executor.draft(spans).items()
            }
            # A drafter's vocabulary may be padded, and `fmax` also replaces NaN.
            ids = outputs["tokens"]
            np.fmin(np.fmax(ids, 0), model.vocabulary - 1, out=ids)
            tokens = ids[:, -1, 0].astype(int).tolist()
            results.append(outputs)
    return [
        {name: np.concatenate([each[name][index] for each in results]) for name in results[0]}
        for index in range(len(sequences))
    ]
