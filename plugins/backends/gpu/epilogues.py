"""Epilogue fusion: the nodes after a matmul that its own threads can do, saving a kernel each."""

from attrs import frozen

from magnitude.api import Value, fusion, ops

from .kernel_ops import contiguous
from .lowering import Lowering

_MOST_TAPS = 4


@frozen
class Elementwise:
    function: str
    other: Value | None = None
    """The second operand of a binary function, which `shape` and `strides` walk."""
    own_first: bool = True
    shape: ops.Shape = ()
    strides: ops.Shape = ()


class Epilogue:
    """An epilogue is a weighted sum over slots or a convolution, and then elementwise functions.
    The nodes that it takes are marked as absorbed."""

    def __init__(self, lowering: Lowering, node: fusion.Projection, matmul: fusion.FusedMatmul):
        self._lowering, self._step, self._matmul = lowering, node, matmul
        self.output = matmul.output
        """The result of the last node that was fused."""
        self.routing_weights: Value | None = None
        """The routing weights of a sum over slots. With these, the matmul must take the place of
        the last fused node, where all that it reads exists."""
        self.convolution: ops.Convolution | None = None
        self.elementwise: list[Elementwise] = []

    def extend(self, most_slots: int, convolves: bool) -> None:
        matmul = self._matmul
        if not (matmul.gate or matmul.residual or matmul.linear.bias):
            if matmul.linear.slots <= most_slots:
                self._mix()
            if convolves:
                self._convolve()
        while self._take_elementwise():
            pass

    @property
    def reads(self) -> list[Value]:
        others = self.routing_weights, *(each.other for each in self.elementwise)
        return [x for x in others if x and not isinstance(x.op, ops.Constant)]

    def _take(self, value: Value) -> None:
        self._lowering.absorbed.add(value)
        self.output = value

    def _mix(self) -> None:
        linear = self._matmul.linear
        match self._lowering.only_reader(self.output):
            case Value(op=ops.Matmul(shape), inputs=[weights, parts]) as mixed if (
                self._step.indices
                and shape == (1, 1, linear.slots, linear.weight.shape[-2])
                and parts is self.output
                and weights is not parts
                and not isinstance(weights.op, ops.Constant)
            ):
                self.routing_weights = weights
                self._take(mixed)

    def _convolve(self) -> None:
        match self._lowering.only_reader(self.output):
            case Value(op=ops.Convolution() as op) as convolved if (
                not self._matmul.linear.stacked and op.taps.rows <= _MOST_TAPS
            ):
                self.convolution = op
                self._take(convolved)

    def _take_elementwise(self) -> bool:
        own, written = self.output, self._lowering.written
        match self._lowering.only_reader(own):
            case Value(op=ops.Unary(name)) as result:
                self.elementwise.append(Elementwise(name))
            case Value(op=ops.Binary(name, shape, strides), inputs=inputs) as result:
                first = inputs[0] is own
                other, constant = inputs[first], isinstance(inputs[first].op, ops.Constant)
                ready = constant or self.routing_weights or (other.width == 1 and other in written)
                if not (ready and result.width == own.width):
                    return False
                if not contiguous(shape, strides[not first]):
                    return False
                self.elementwise.append(Elementwise(name, other, first, shape, strides[first]))
            case _:
                return False
        self._take(result)
        return True
