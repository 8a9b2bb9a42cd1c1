"""The ops that CUDA kernels are made of, and the context in which they are lowered."""

from collections.abc import Callable, Collection, Hashable, Mapping, Sequence

from attrs import define, frozen

from magnitude.api import Choice, Graph, State, Value

from ...gpu import MAX_SPANS, Buffer, GridOp, Lowering, RowOp
from ..chip import Chip
from ..source import Code, KernelWriter, struct
from ..triton_ops.op import TritonOp

FEW_ROWS = 8
"""Up to so many rows, a step mostly waits for one kernel after another."""
GEMV_EIGHTS = {1: 1, FEW_ROWS: 1, 16: 2, MAX_SPANS: 4, 128: 4}
"""For each size of program that uses GEMV, how many times eight tokens a block takes at once."""
Place = Buffer | Value
"""A value's place has a row of floats for each of its rows."""


@frozen(eq=False, kw_only=True)
class CudaRowOp(RowOp):
    """A row op, as a call of a template in the style of kernels/row_ops.cuh."""

    code: Callable[[KernelWriter, Sequence[Code], Code], Code]
    """Takes the kernel, [the output if any, *inputs, scratch if any], and what `early` found."""
    header: str = "primitives"
    early: Callable[[KernelWriter], Code] | None = None
    """Looks something up in the batch, before waiting for the previous kernel."""


@frozen(eq=False, kw_only=True)
class CudaGridOp(GridOp):
    """Independent grid ops of one kind may share a kernel, each in a section of its grid."""

    kind: str
    write: Callable[[KernelWriter, Choice, Collection[Hashable]], None]
    """Takes the kernel, a choice, and what earlier kernels may still be writing when it starts."""
    shares_kernel: bool = False
    carries_row_ops: bool = False
    """Whether small row ops that are ready may run beside it."""
    int8_operand: Buffer | None = None
    """The operand that some choices round to int8."""


KernelOp = CudaRowOp | CudaGridOp
LIGHT = "rows"
"""The kind of the grid ops that can share a kernel with row ops."""


@define(slots=False, kw_only=True)
class Context(Lowering):
    graph: Graph
    chip: Chip
    triton_ops: Mapping[Value, TritonOp]

    @property
    def uses_gemv(self) -> bool:
        return self.rows in GEMV_EIGHTS

    @property
    def row_count(self) -> Code:
        return Code("batch.outputs" if self.tail else "batch.rows")

    def pages(self, kernel: KernelWriter, state: State) -> Code:
        group = self.group_of(state)
        return struct(
            "Pages", first=kernel.address(state), group=group.index, stride=group.page_bytes
        )


BATCH, ROW, PART = Code("batch"), Code("row"), Code("part")
