"""Lets the GPU choose its next step by how much of a draft it accepts (kernels/outcomes.cuh)."""

from collections.abc import Sequence

import numpy as np
from attrs import evolve

from magnitude.api import Bytes, round_up

from ..gpu import MAX_SPANS, SAMPLED
from .source import BLOCK, BLOCKS, KernelWriter, Launch, call

_PIECE, _BLOCKS = 16, 8
_HEADER_BYTES = round_up(4 * (2 + MAX_SPANS), _PIECE)


def _choosing() -> Launch:
    writer = KernelWriter("choosing")
    places = map(writer.address, (SAMPLED, "outcomes", "target"))
    writer.section("outcomes", lambda rows: _BLOCKS, call("choose_outcome", BLOCK, BLOCKS, *places))
    return writer.finish(pdl=False)


CHOOSING = _choosing()


def stage_outcomes(
    staging: Bytes, drafted: Sequence[int], outcomes: Sequence[memoryview], target: int
) -> tuple[Launch, Bytes]:
    """Gives the kernel that copies one outcome from pinned `staging` to `target`, and the room that
    is left. Only the chosen one crosses the bus."""
    size = round_up(max(map(len, outcomes)), _PIECE)
    if (end := _HEADER_BYTES + size * len(outcomes)) > len(staging):
        raise ValueError("the step's page tables are too large")
    header = [len(drafted), size // _PIECE, *drafted]
    staging[: 4 * len(header)].view(np.int32)[:] = header
    for at, outcome in zip(range(_HEADER_BYTES, end, size), outcomes, strict=True):
        staging.data[at : at + len(outcome)] = outcome
    return evolve(CHOOSING, addresses=(SAMPLED, staging.ctypes.data, target)), staging[end:]
