"""Finds the steps around a streaming product that it can do itself (kernels/folded.cuh)."""

from collections.abc import Hashable, Iterator

from magnitude.api import Value, fusion, ops, planning

from ..layout import TILE_ROWS
from ..source import Code, KernelWriter, instance, member, struct
from .rows import source_of, view
from .task import Buffer, Context

MOST_MIXING_WARPS = 16
_MOST_ROWS = 8
"""With more, the kernels that are saved cost less than the extra work of each block."""
_MOST_TAPS = 4


def takes_as_operand(
    step: fusion.Step, source: Value, columns: int, norm: ops.RMSNorm | None
) -> bool:
    return (
        isinstance(step, fusion.Projection)
        and step.source is source
        and step.reads.count(source) == 1
        and (step.norm, step.weights[0].columns) == (norm, columns)
    )


class Folds:
    """Making it marks the steps that it takes as absorbed."""

    def __init__(
        self, context: Context, step: fusion.Projection, product: fusion.Product, operand: Buffer
    ) -> None:
        self._context, self._step, self._product = context, step, product
        self._enabled = context.mode.rows <= _MOST_ROWS
        self.output = product.output
        """Of the last step taken."""
        self.shares: Value | None = None
        self.output_squares: Buffer | None = None
        self._input_squares = context.made.get(("squares", operand))
        self._gain: Hashable = None
        self._convolution: ops.Convolution | None = None
        self._elementwise: list[tuple[Code, Value | None]] = []
        if self._enabled:
            if not (product.gate or product.residual or product.linear.bias):
                self._mix()
                self._convolve()
            while self._take_elementwise():
                pass

    def begin_norm(self) -> Buffer | None:
        """The operand to write, if there are products that read the output through a norm."""
        context, width = self._context, self.output.width
        found = next(self._norms(), None) if self._enabled else None
        if not found:
            return None
        source, step_norm, norm = found
        if source is not self.output:
            context.absorbed.add(source)
        self._gain = norm.gain
        operand = context.made["operand", source, step_norm, width] = context.buffer(2 * width)
        squares = context.made["squares", operand] = context.buffer(4 * width // TILE_ROWS)
        self.output_squares = squares
        return operand

    @property
    def reads(self) -> list[Value | Buffer | None]:
        others = (x for _, x in self._elementwise if x and not isinstance(x.op, ops.Constant))
        return [self.shares, self._input_squares, *others]

    @property
    def shape(self) -> Code:
        return struct(
            "Folding",
            mixes=self.shares is not None,
            begins_norm=self.output_squares is not None,
            ends_norm=self._input_squares is not None,
            taps=self._taps,
        )

    def arguments(self, kernel: KernelWriter) -> Iterator[Code]:
        norm, convolution = self._step.norm or self._step.source.op, self._convolution
        yield struct(
            "Folded",
            shares=kernel.address(self.shares),
            gain=kernel.address(self._gain),
            output_squares=kernel.address(self.output_squares),
            input_squares=kernel.address(self._input_squares),
            epsilon=float(norm.epsilon if isinstance(norm, ops.RMSNorm) else 0),
            taps=kernel.address(convolution and convolution.taps),
            history=self._context.pages(kernel, convolution.state) if convolution else Code("{}"),
        )
        for name, other in self._elementwise:
            others = {"others": kernel.address(source_of(other).source)} if other else {}
            yield struct(name, **others)

    def shared_bytes(self, tokens: int, strips: int) -> int:
        """Of `norm` and `convolving`, which have one element if unused, and for aligning them."""
        squares = tokens * (self._step.source.width // TILE_ROWS + 1) if self._input_squares else 2
        outputs = tokens * strips * TILE_ROWS if self._taps else 1
        return 4 * squares + 4 + outputs * 8 * (1 + max(self._taps, 2))

    @property
    def _taps(self) -> int:
        return self._convolution.taps.rows if self._convolution else 0

    def _take(self, value: Value) -> None:
        self._context.absorbed.add(value)
        self.output = value

    def _mix(self) -> None:
        linear = self._product.linear
        match self._context.only_reader(self.output):
            case Value(op=ops.Matmul(shape), inputs=[shares, parts]) as mixed if (
                self._step.indices
                and linear.slots <= MOST_MIXING_WARPS
                and shape == (1, 1, linear.slots, linear.weight.shape[-2])
                and parts is self.output
                and shares is not parts
                and not isinstance(shares.op, ops.Constant)
            ):
                self.shares = shares
                self._take(mixed)

    def _convolve(self) -> None:
        match self._context.only_reader(self.output):
            case Value(op=ops.Convolution() as op) as convolved if (
                not self._product.linear.stacked and op.taps.rows <= _MOST_TAPS
            ):
                self._convolution = op
                self._take(convolved)

    def _take_elementwise(self) -> bool:
        context, own = self._context, self.output
        match context.only_reader(own):
            case Value(op=ops.Unary(name)) as result:
                self._elementwise.append((instance("Applying", member("Function", name)), None))
            case Value(op=ops.Binary(name, shape, strides), inputs=inputs) as result:
                first = inputs[0] is own
                other, constant = inputs[first], isinstance(inputs[first].op, ops.Constant)
                # Only a product that mixes is put off until its other operands exist.
                ready = constant or self.shares or (other.width == 1 and other in context.written)
                if not ready or result.width != own.width:
                    return False
                if not planning.contiguous(shape, strides[not first]):
                    return False
                layout = 0 if constant else other.width, view(shape, strides[first])
                function = instance("Combining", member("Operation", name), first, *layout)
                self._elementwise.append((function, other))
            case _:
                return False
        self._take(result)
        return True

    def _norms(self) -> Iterator[tuple[Value, ops.RMSNorm | None, ops.RMSNorm]]:
        """The source and norm that those products' steps name, and the norm itself."""
        context, output, width = self._context, self.output, self.output.width
        for step in context.readers[output]:
            match step:
                case fusion.Projection(norm=ops.RMSNorm() as norm):
                    if takes_as_operand(step, output, width, norm):
                        yield output, norm, norm
                case fusion.Single(Value(op=ops.RMSNorm() as norm) as normed):
                    readers = context.readers[normed]
                    if (norm.gain.columns == width and normed not in context.kept) and all(
                        takes_as_operand(reader, normed, width, None) for reader in readers
                    ):
                        yield normed, None, norm
