"""The ops that Vulkan kernels are made of, and the context in which they are lowered."""

from collections.abc import Callable, Sequence

from attrs import define, frozen

from magnitude.api import Choice, State

from ...gpu import Buffer, GridOp, Lowering, RowOp
from ..chip import Chip
from ..source import Code, Kernel, Launch, Number, call

PART, ROW = Code("part"), Code("row")
MOST_GEMV_ROWS = 32
"""A program with more rows than this uses GEMM."""


@frozen(eq=False, kw_only=True)
class VulkanRowOp(RowOp):
    """A row op, as a call of a function in the style of kernels/row_ops.glsl."""

    code: Callable[[Kernel, Sequence[Code]], Code]
    """Takes the kernel, and [the output if any, *inputs, scratch if any]."""
    header: str = "primitives"
    unit_words: int = 4


@frozen(eq=False, kw_only=True)
class VulkanGridOp(GridOp):
    """Each grid op is a kernel of its own."""

    write: Callable[[Choice], Launch]
    work: Callable[[int, int], float] = lambda rows, depth: 0
    """About how many arithmetic operations it takes, for rows and the longest sequence."""
    witness: int = 0
    """How many floats of its first write, for each row, show that a candidate is right."""


KernelOp = VulkanRowOp | VulkanGridOp


@define(slots=False, kw_only=True)
class Context(Lowering):
    chip: Chip

    @property
    def uses_gemv(self) -> bool:
        return self.rows <= MOST_GEMV_ROWS

    @property
    def row_count(self) -> Code:
        """The rows of the running step. Reading that takes time, which one row need not spend."""
        return Code("1" if self.rows == 1 else "batch.outputs" if self.tail else "batch.rows")

    def floats(self, width: int) -> Buffer:
        return self.buffer(4 * width)

    def pages(self, kernel: Kernel, state: State) -> Code:
        group = self.group_of(state)
        return call("Pages", group.index, kernel.address(Number(group.offsets[state])))
