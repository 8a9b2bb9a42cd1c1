"""The two points in a layer at which the host takes part, and at which a step is therefore cut.

After `Send`, the host knows the chosen experts. It starts the CPU on some misses, and uploads the
others. The GPU then computes every slot, the CPU's with whatever matrices its table names, and
`Merge` overwrites those with the CPU's results. So a matmul needs to know nothing of misses.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import TypeVar

from attrs import frozen

from magnitude.api import Experts, Tensor, Value, fusion

HOST_ROWS = 512
"""The CPU has no part in a longer step, whose experts are all uploaded ahead."""
SENT_INDICES = "the chosen experts, as integers in host memory, which are -1 until they are sent"
SENT_SOURCE = "the experts' input, in host memory"
HOST_INDICES = "each slot's expert if the CPU computes it, and otherwise -1"
HOST_OUTPUT = "the CPU's results"
HOST_BUSY = "whether the CPU is still at work on them"
_Call = TypeVar("_Call")


@frozen(eq=False)
class Send:
    """Copies a layer's indices to the host and, in a step of up to `HOST_ROWS`, its source."""

    experts: Experts
    writes = ()

    @property
    def reads(self) -> tuple[Value, ...]:
        return self.experts.source, self.experts.indices


@frozen(eq=False)
class Merge:
    """Copies the CPU's slots into `output`, in a step of up to `HOST_ROWS`."""

    experts: Experts
    output: Value
    writes = ()

    @property
    def reads(self) -> tuple[Value, ...]:
        return (self.output,)


Exchange = Send | Merge


def with_exchanges(
    nodes: Iterable[fusion.Node], offloaded: Mapping[Tensor, Experts]
) -> Iterator[fusion.Node | Exchange]:
    """As readers, they also keep their values from being fused away."""
    for node in nodes:
        weights = node.weights if isinstance(node, fusion.Projection) else ()
        experts = offloaded.get(weights[0]) if weights else None
        if experts and experts.tensors[0] in weights:
            yield Send(experts)
        yield node
        if experts and (output := experts.output) and output in node.writes:
            yield Merge(experts, output)


def segments(
    parts: Iterable[tuple[Sequence[_Call], Mapping[int, Exchange]]],
) -> list[tuple[list[_Call], Exchange | None]]:
    """Joins programs' calls, and divides them at their `cuts`. Each comes with what ends it."""
    found: list[tuple[list[_Call], Exchange | None]] = []
    current: list[_Call] = []
    for calls, cuts in parts:
        for index, call in enumerate(calls):
            if index in cuts:
                found.append((current, cuts[index]))
                current = []
            current.append(call)
    return [*found, (current, None)]
