"""Finds the prologue and epilogue that can be fused into a GEMV (kernels/gemv_fusion.cuh).

Ranking a router's scores keeps its own kernel, since repeating it in every block of the experts is
slower. So does a norm between a matmul and its residual, as in Gemma.
"""

from collections.abc import Hashable, Iterator

from magnitude.api import Value, fusion, ops, round_up

from ...gpu import Buffer, Elementwise, Epilogue, Exchange, input_of
from ..layout import TILE_COLUMNS, TILE_ROWS
from ..source import Code, KernelWriter, instance, member, struct
from .context import FEW_ROWS, Context
from .rows import view

MOST_MIXING_WARPS = 16


def takes_as_operand(
    node: fusion.Node | Exchange, source: Value, columns: int, norm: ops.RMSNorm | None
) -> bool:
    return (
        isinstance(node, fusion.Projection)
        and node.source is source
        and node.reads.count(source) == 1
        and (node.norm, node.weights[0].columns) == (norm, columns)
    )


class GemvFusion(Epilogue):
    """An epilogue, and the two halves of a norm between matmuls."""

    def __init__(
        self, context: Context, node: fusion.Projection, matmul: fusion.FusedMatmul, operand: Buffer
    ) -> None:
        super().__init__(context, node, matmul)
        self._context, self._step_norm = context, node.norm or node.source.op
        self._input_width = node.source.width
        # With more rows, the kernels that are saved cost less than the extra work of each block.
        self._enabled = context.rows <= FEW_ROWS
        self.input_squares = context.made.get(("squares", operand))
        self.output_squares: Buffer | None = None
        self._gain: Hashable = None
        if self._enabled:
            self.extend(MOST_MIXING_WARPS, convolves=True)

    def begin_norm(self) -> Buffer | None:
        """The operand to write, if there are matmuls that read the output through a norm."""
        context, width = self._context, self.output.width
        found = next(self._norms(), None) if self._enabled else None
        if not found:
            return None
        source, step_norm, norm = found
        if source is not self.output:
            context.absorbed.add(source)
        self._gain = norm.gain
        operand = context.buffer(2 * round_up(width, TILE_COLUMNS))
        context.made["operand", source, step_norm, width] = operand
        squares = context.made["squares", operand] = context.buffer(4 * width // TILE_ROWS)
        self.output_squares = squares
        return operand

    @property
    def shape(self) -> Code:
        return struct(
            "Fusion",
            mixes=self.routing_weights is not None,
            begins_norm=self.output_squares is not None,
            ends_norm=self.input_squares is not None,
            taps=self._taps,
        )

    def arguments(self, kernel: KernelWriter) -> Iterator[Code]:
        norm, convolution = self._step_norm, self.convolution
        yield struct(
            "FusedOperands",
            routing_weights=kernel.address(self.routing_weights),
            gain=kernel.address(self._gain),
            output_squares=kernel.address(self.output_squares),
            input_squares=kernel.address(self.input_squares),
            epsilon=float(norm.epsilon if isinstance(norm, ops.RMSNorm) else 0),
            taps=kernel.address(convolution and convolution.taps),
            history=self._context.pages(kernel, convolution.state) if convolution else Code("{}"),
        )
        yield from (_elementwise(kernel, each) for each in self.elementwise)

    def shared_bytes(self, tokens: int, strips: int) -> int:
        """The bytes of `norm` and `convolving`, each one element if unused, and their alignment."""
        squares = tokens * (self._input_width // TILE_ROWS + 1) if self.input_squares else 2
        outputs = tokens * strips * TILE_ROWS if self._taps else 1
        return 4 * squares + 4 + outputs * 8 * (1 + max(self._taps, 2))

    @property
    def _taps(self) -> int:
        return self.convolution.taps.rows if self.convolution else 0

    def _norms(self) -> Iterator[tuple[Value, ops.RMSNorm | None, ops.RMSNorm]]:
        """The source and norm that those matmuls' nodes name, and the norm itself."""
        context, output, width = self._context, self.output, self.output.width
        for node in context.readers[output]:
            match node:
                case fusion.Projection(norm=ops.RMSNorm() as norm):
                    if takes_as_operand(node, output, width, norm):
                        yield output, norm, norm
                case fusion.Single(Value(op=ops.RMSNorm() as norm) as normed):
                    readers = context.readers[normed]
                    if (norm.gain.columns == width and normed not in context.kept) and all(
                        takes_as_operand(reader, normed, width, None) for reader in readers
                    ):
                        yield normed, None, norm


def _elementwise(kernel: KernelWriter, node: Elementwise) -> Code:
    if not (other := node.other):
        return struct(instance("Applying", member("Function", node.function)))
    stride = 0 if isinstance(other.op, ops.Constant) else other.width
    operation, walk = member("Operation", node.function), view(node.shape, node.strides)
    function = instance("Combining", operation, node.own_first, stride, walk)
    return struct(function, others=kernel.address(input_of(other).source))
