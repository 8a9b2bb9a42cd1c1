"""Work that stays within one row. Stages that feed each other form a chain, which one block of
threads runs without leaving the kernel."""

from collections.abc import Hashable, Sequence
from math import gcd, prod
from typing import TypeVar

from attrs import frozen

from magnitude.graph.ops import Shape

_MOST_PARTS = 64


@frozen
class Input:
    source: Hashable
    """A place with a row of floats for each row, or a `Tensor`, which is the same for all."""
    width: int
    aligned: bool = True
    """Whether each part of the output depends on only the same part of this."""


@frozen(eq=False, kw_only=True)
class Stage:
    """A backend's subclass adds the code."""

    inputs: Sequence[Input] = ()
    output: Hashable = None
    width: int = 0
    segments: int = 1
    """Any divisor of this many equal parts can be computed apart."""
    scratch: int = 0
    """Floats of shared memory."""
    far_reads: Sequence[Hashable] = ()
    """What it reads that is not its own row of floats, and so must come from an earlier kernel."""
    far_writes: Sequence[Hashable] = ()

    @property
    def reads(self) -> list[Hashable]:
        return [*(each.source for each in self.inputs), *self.far_reads]

    @property
    def writes(self) -> list[Hashable]:
        return [*filter(None, [self.output]), *self.far_writes]


_Stage = TypeVar("_Stage", bound=Stage)


def chains_of(stages: Sequence[_Stage]) -> list[list[_Stage]]:
    chains: list[list[_Stage]] = []
    for stage in stages:
        sources = {each.source for each in stage.inputs}
        joined = [chain for chain in chains if any(s.output in sources for s in chain)]
        members = {stage, *(s for chain in joined for s in chain)}
        chains = [chain for chain in chains if chain not in joined]
        chains.append([s for s in stages if s in members])
    return chains


def parts_of(chain: Sequence[Stage], narrowest: int) -> int:
    """Among how many blocks a row can be divided, leaving each about `narrowest` values or more."""
    outputs = {stage.output for stage in chain}
    inputs = [each for stage in chain for each in stage.inputs]
    if any(each.source in outputs and not each.aligned for each in inputs):
        return 1
    segments = gcd(*(stage.segments for stage in chain))
    widest = max([stage.width for stage in chain] + [x.width for x in inputs if x.aligned])
    most = max(min(widest // narrowest, _MOST_PARTS), 1)
    return next(parts for parts in range(most, 0, -1) if segments % parts == 0)


def contiguous(shape: Shape, strides: Shape) -> bool:
    return all(size == 1 or strides[i] == prod(shape[i + 1 :]) for i, size in enumerate(shape))
