"""Splits a graph into the programs that a step is made of."""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Generic, TypeVar

from magnitude.graph import fusion, ops
from magnitude.graph.graph import Graph
from magnitude.graph.value import Value

_Program = TypeVar("_Program")


class Programs(Generic[_Program]):
    """A step runs a body on all its tokens, then a tail on the rows that need outputs. Each comes
    in several sizes. A draft graph has programs of its own, no larger than a tail."""

    def __init__(
        self,
        graph: Graph,
        build: Callable[[Sequence[fusion.Step], int, bool, Collection[Value]], _Program],
        body_rows: Sequence[int],
        tail_rows: Sequence[int],
    ) -> None:
        """`build` takes the steps, the most rows, whether it is a tail, and the kept values."""
        self.outputs = graph.outputs
        sources = [value.inputs[0] for value in graph.values if isinstance(value.op, ops.Select)]
        sources += filter(None, [graph.fed])
        self.kept = {value: 4 * value.width * body_rows[-1] for value in sources}
        """The bytes of each value that outlives its program."""
        for value in graph.outputs.values():
            self.kept[value] = 4 * value.width * (tail_rows if value.selected else body_rows)[-1]
        steps = fusion.fuse(graph)

        def in_each_size(sizes: Sequence[int], tail: bool) -> dict[int, _Program]:
            own = [step for step in steps if any(v.selected for v in step.writes) == tail]
            return {rows: build(own, rows, tail, self.kept) for rows in sizes}

        self._bodies, self._tails = in_each_size(body_rows, False), in_each_size(tail_rows, True)
        self.draft = Programs(graph.draft, build, tail_rows, tail_rows) if graph.draft else None
        self.all: list[_Program] = [*self._bodies.values(), *self._tails.values()]
        """The draft's too."""
        self.all += self.draft.all if self.draft else ()
        self.all_kept: Mapping[Value, int] = (self.draft.kept if self.draft else {}) | self.kept
        """The draft's too. A value that both graphs keep has more rows in the main one."""

    def body(self, rows: int) -> _Program:
        return _smallest(self._bodies, rows)

    def tail(self, outputs: int) -> _Program:
        return _smallest(self._tails, outputs)


def _smallest(programs: Mapping[int, _Program], rows: int) -> _Program:
    if rows > max(programs):
        raise ValueError(f"a step takes up to {max(programs)} rows, not {rows}")
    return next(program for most, program in programs.items() if rows <= most)
