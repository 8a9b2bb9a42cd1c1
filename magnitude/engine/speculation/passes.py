"""Runs an executor's draft graph."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack

import numpy as np

from magnitude.engine.model import DraftPasses, LoadedModel
from magnitude.graph.state import Recurrent
from magnitude.interfaces.drafter import DRAFT_NOISE
from magnitude.interfaces.executor import Span, StartedStep, pending_token
from magnitude.kvcache.state import SequenceState
from magnitude.weights.formats import Floats

Rows = Mapping[str, Floats]
Noise = Callable[[int], Floats | None]
"""Gives a sequence's noise for that many tokens, or None for a greedy draft."""


def most_tokens(passes: DraftPasses) -> int:
    return len(passes.masks) + (not passes.skips_first) if passes.masks else passes.most


def run_passes(
    model: LoadedModel,
    sequences: Sequence[tuple[SequenceState, int]],
    count: int,
    noises: Sequence[Noise] = (),
) -> list[Rows]:
    """Gives, for each state and the token that follows it, the graph's outputs with a row for each
    proposed token: a whole block, or else `count` of them. The states stay as they were. Without
    `noises`, one for each, all drafts are greedy."""
    passes = model.drafting.passes
    assert passes
    together = model.executor.max_outputs // (1 + len(passes.masks))
    inputs = [_inputs(passes, noise, count) for noise in noises or [_greedy] * len(sequences)]
    parts = (slice(first, first + together) for first in range(0, len(sequences), together))
    return [
        rows
        for part in parts
        for rows in _run_together(model, passes, sequences[part], inputs[part], count)
    ]


def queue_block(
    model: LoadedModel, state: SequenceState, verified: Span, started: StartedStep, noise: Noise
) -> Callable[[], Rows] | None:
    """Has the device draft a block as soon as it has sampled the state's open step, from wherever
    that leaves the sequence. `noise` starts at the step's first sampled token. The result waits for
    what `run_passes` would then give. None where the device or the drafter cannot."""
    passes = model.drafting.passes
    assert passes
    # Recurrent state would need a copy for each outcome.
    carries = any(isinstance(group, Recurrent) for group in passes.written)
    if not (started.draft_next and passes.masks) or carries:
        return None
    state.look_ahead(block := 1 + len(passes.masks))
    drawn = noise(verified.outputs + most_tokens(passes)) if passes.takes_noise else None
    spans = [
        Span(
            [pending_token(kept), *passes.masks],
            state.length - verified.speculative + kept,
            block,
            state.tables,
            inputs={} if drawn is None else _block_noise(passes, drawn[kept + 1 :]),
        )
        for kept in range(verified.outputs)
    ]
    wait = started.draft_next(spans)
    return lambda: {name: rows[0] for name, rows in _by_span(model, passes, wait()).items()}


def _greedy(count: int) -> None:
    return None


def _inputs(passes: DraftPasses, noise: Noise, count: int) -> Sequence[Rows]:
    """One sequence's inputs for each pass."""
    proposed = most_tokens(passes) if passes.masks else count
    if not passes.takes_noise or (rows := noise(proposed)) is None:
        return [{}] * count
    if not passes.masks:
        return [{DRAFT_NOISE: row[None]} for row in rows]
    return [_block_noise(passes, rows)]


def _block_noise(passes: DraftPasses, rows: Floats) -> Rows:
    return {DRAFT_NOISE: np.concatenate([rows[: passes.skips_first], rows[: most_tokens(passes)]])}


def _by_span(model: LoadedModel, passes: DraftPasses, outputs: Rows) -> Rows:
    """One pass's outputs, each as [spans, proposed tokens, width]."""
    block, skipped = 1 + len(passes.masks), passes.skips_first
    own = {n: x.reshape(-1, block, x.shape[-1])[:, skipped:].copy() for n, x in outputs.items()}
    # A drafter's vocabulary may be padded, and `fmax` also replaces NaN.
    np.fmin(np.fmax(own["tokens"], 0), model.vocabulary - 1, out=own["tokens"])
    return own


def _run_together(
    model: LoadedModel,
    passes: DraftPasses,
    sequences: Sequence[tuple[SequenceState, int]],
    inputs: Sequence[Sequence[Rows]],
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
                Span(
                    [token, *passes.masks],
                    state.length + done * passes.advances,
                    block,
                    own,
                    inputs=given[done],
                )
                for (state, _), token, own, given in zip(
                    sequences, tokens, tables, inputs, strict=True
                )
            ]
            outputs = _by_span(model, passes, executor.draft(spans))
            tokens = outputs["tokens"][:, -1, 0].astype(int).tolist()
            results.append(outputs)
    return [
        {name: np.concatenate([each[name][index] for each in results]) for name in results[0]}
        for index in range(len(sequences))
    ]
