"""The pieces that a program is made of, and what they are made for."""

from collections.abc import Callable, Hashable, Mapping, Sequence

from attrs import Factory, define, frozen

from magnitude.api import Choice, State, Value, ops
from magnitude.api.gpu import Lowering, RowInput, RowOp

from ..chip import Chip
from ..source import Code, Kernel, Launch, Number, call

SAMPLED = "the tokens that the last step sampled"
PART, ROW = Code("part"), Code("row")
MOST_GEMV_ROWS = 32
"""With more rows, matmuls are tiled."""


@frozen(eq=False)
class Buffer:
    """A part of the workspace, taken from the first wave that names it to the last."""

    nbytes: int


@frozen(eq=False, kw_only=True)
class VulkanRowOp(RowOp):
    """See kernels/row_ops.glsl."""

    code: Callable[[Kernel, Sequence[Code]], Code]
    """(kernel, [the output if there is one, *inputs, scratch if any])."""
    header: str = "primitives"
    unit_words: int = 4


@frozen(eq=False, kw_only=True)
class GridOp:
    """Work with a kernel of its own."""

    write: Callable[[Choice], Launch]
    reads: Sequence[Hashable]
    writes: Sequence[Hashable]
    label: str = ""
    """Tells people which of its kind it is."""
    work: Callable[[int, int], float] = lambda rows, depth: 0
    """About how many arithmetic operations it takes, for rows and the longest sequence."""
    space: Mapping[str, Sequence[int]] = Factory(dict)
    """The values of each tunable parameter, the default first."""
    witness: int = 0
    """How many floats of its first write, for each row, show that a candidate is right."""

    @property
    def default(self) -> Choice:
        return {name: values[0] for name, values in self.space.items()}


KernelOp = VulkanRowOp | GridOp


@define(slots=False, kw_only=True)
class Context(Lowering):
    chip: Chip
    rows: int
    """The most."""
    tail: bool
    made: dict[Hashable, Buffer] = Factory(dict)
    """Operands and routes, which several matmuls may share."""
    postponed: dict[Value, GridOp] = Factory(dict)
    """Grid ops that take the place of the last step that they absorbed."""

    @property
    def uses_gemv(self) -> bool:
        return self.rows <= MOST_GEMV_ROWS

    @property
    def row_count(self) -> Code:
        """In the step at hand. Reading it takes time, which one row need not spend."""
        return Code("1" if self.rows == 1 else "batch.outputs" if self.tail else "batch.rows")

    def floats(self, width: int) -> Buffer:
        return Buffer(4 * width * self.rows)

    def pages(self, kernel: Kernel, state: State) -> Code:
        group = next(group for group in self.groups if state in group.offsets)
        return call("Pages", group.index, kernel.address(Number(group.offsets[state])))


def source_of(value: Value, aligned: bool = True) -> RowInput:
    constant = value.op.values if isinstance(value.op, ops.Constant) else None
    return RowInput(constant or value, value.width, aligned)
