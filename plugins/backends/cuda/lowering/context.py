"""The pieces that kernels are made of, and what they are made for."""

from collections.abc import Callable, Collection, Hashable, Mapping, Sequence

from attrs import Factory, define, frozen

from magnitude.api import Choice, Graph, State, Value
from magnitude.api.gpu import Lowering, RowOp

from ..chip import Chip
from ..source import Code, KernelWriter, struct

Space = Mapping[str, Sequence[int]]
"""The values of each tunable parameter, the default first."""
SAMPLED = "the tokens that the last step sampled"


@frozen
class Mode:
    """A range of step sizes that share their kernels."""

    rows: int
    """The most."""
    eights: int
    """GEMVs take this many times eight tokens at once; 0 means GEMMs."""


@frozen(eq=False)
class Buffer:
    """A part of the workspace, taken from the first kernel that names it to the last."""

    nbytes: int


Place = Buffer | Value
"""A value's place has a row of floats for each of its rows."""


@frozen(eq=False, kw_only=True)
class CudaRowOp(RowOp):
    """Work within one row (kernels/row_ops.cuh). Row ops that feed each other share a block."""

    code: Callable[[KernelWriter, Sequence[Code], Code], Code]
    """(kernel, [out if there is an output, *inputs, scratch if any], what `early` found)."""
    header: str = "primitives"
    early: Callable[[KernelWriter], Code] | None = None
    """Looks something up in the batch, before waiting for the previous kernel."""


@frozen(eq=False, kw_only=True)
class GridOp:
    """Work with blocks of its own. Independent grid ops of one kind may share a kernel."""

    kind: str
    write: Callable[[KernelWriter, Choice, Collection[Hashable]], None]
    """(kernel, choice, what earlier kernels may still be writing when this one starts)."""
    reads: Sequence[Hashable]
    writes: Sequence[Hashable]
    space: Space = Factory(dict)
    shares_kernel: bool = False
    carries_row_ops: bool = False
    """Whether small row ops that are ready may run beside it."""
    alone: bool = False
    """Whether it may start only after the kernel before it has ended."""
    blocks: int = 0
    """For one row, with 8 warps each, if the best defaults depend on the kernel's total."""
    one_wave: Space = Factory(dict)
    """Replaces parts of `space` if two blocks on each multiprocessor hold the whole kernel."""
    label: str = ""
    """Tells people which of its kind it is."""


KernelOp = CudaRowOp | GridOp
LIGHT = "rows"
"""The kind of the grid ops that can share a kernel with row ops."""


@define(slots=False, kw_only=True)
class Context(Lowering):
    graph: Graph
    chip: Chip
    mode: Mode
    made: dict[Hashable, Buffer] = Factory(dict)
    """Operands and routes, which several matmuls may share."""
    postponed: dict[Value, GridOp] = Factory(dict)
    """Grid ops that take the place of the last step that they absorbed."""

    @property
    def uses_gemv(self) -> bool:
        return self.mode.eights > 0

    def buffer(self, row_bytes: int) -> Buffer:
        return Buffer(self.mode.rows * row_bytes)

    def pages(self, kernel: KernelWriter, state: State) -> Code:
        group = next(group for group in self.groups if state in group.offsets)
        return struct(
            "Pages", first=kernel.address(state), group=group.index, stride=group.page_bytes
        )


BATCH, ROW, PART = Code("batch"), Code("row"), Code("part")
