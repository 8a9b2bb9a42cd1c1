"""The prologue and epilogue that are fused into a GEMV (kernels/gemv_fusion.glsl), since a wave of
their own would take several times as long."""

from attrs import frozen

from magnitude.api import Value, fusion, ops

from ...gpu import Epilogue, contiguous, input_of
from ..layout import UNIT
from ..source import Code, Kernel, call, member
from .context import Context
from .rows import view

_MOST_ROWS = 4
"""With more rows, the waves that are saved cost less than the extra work of each block."""
_MOST_SLOTS, _MOST_SCORES = 16, 512
_THREAD_COLUMNS = 8


@frozen
class Prologue:
    """The input is `source`, normalized, and then multiplied by `factors`."""

    source: Value
    norm: ops.RMSNorm | None = None
    factors: Value | None = None


def prologue_of(context: Context, node: fusion.Projection) -> Prologue:
    """The prologue takes even a norm with other readers, since repeating it beats a wave."""
    source, columns = node.source, node.weights[0].columns
    if node.norm:
        return Prologue(source, node.norm)
    match source:
        case Value(op=ops.RMSNorm() as norm) if norm.gain.columns == columns:
            return Prologue(source.inputs[0], norm)
        case Value(op=ops.Binary("multiply", shape, strides), inputs=inputs) if (
            context.rows <= _MOST_ROWS
            and source in context.written
            and source not in context.absorbed
            and source.width == columns
            and columns % UNIT == 0
            and all(contiguous(shape, each) for each in strides)
            and all(x.width == columns and not isinstance(x.op, ops.Constant) for x in inputs)
        ):
            for normed, factors in inputs, inputs[::-1]:
                if isinstance(op := normed.op, ops.RMSNorm) and _fits_a_subgroup(context, op):
                    return Prologue(normed.inputs[0], op, factors)
    return Prologue(source)


def _fits_a_subgroup(context: Context, norm: ops.RMSNorm) -> bool:
    run = norm.gain.columns
    return run.bit_count() == 1 and 1 <= run // _THREAD_COLUMNS <= context.chip.subgroup


def scores_to_rank(context: Context, node: fusion.Projection) -> Value | None:
    """A router's scores, if this node would otherwise wait a wave for nothing but their ranking."""
    match node.indices:
        case Value(op=ops.TopK(1), inputs=[scores]) as best if (
            context.rows <= _MOST_ROWS
            and best in context.written
            and node.weights[0] not in context.offloaded
            and isinstance(scores.op, ops.Linear)
            and scores.width <= _MOST_SCORES
            and best.width <= _MOST_SLOTS
            and node is next(s for s in context.readers[best] if isinstance(s, fusion.Projection))
        ):
            return scores
    return None


def epilogue_of(context: Context, node: fusion.Projection, matmul: fusion.FusedMatmul) -> Epilogue:
    epilogue, chip = Epilogue(context, node, matmul), context.chip
    if context.rows <= _MOST_ROWS:
        most_slots = min(_MOST_SLOTS, chip.most_threads // max(chip.subgroup, 8))
        epilogue.extend(most_slots, convolves=context.rows == 1)
    return epilogue


def write_epilogue(context: Context, kernel: Kernel, epilogue: Epilogue) -> None:
    kernel.point(ROUTING_WEIGHTS=epilogue.routing_weights)
    if convolution := epilogue.convolution:
        kernel.point(TAP_WEIGHTS=convolution.taps)
        kernel.define(TAPS=convolution.taps.rows, PAGES=context.pages(kernel, convolution.state))
    result = Code("x")
    for node in epilogue.elementwise:
        function = member("F", node.function)
        if not node.other:
            result = call("unary", function, result)
            continue
        stride = 0 if isinstance(node.other.op, ops.Constant) else node.other.width
        place = kernel.address(input_of(node.other).source), stride, view(node.shape, node.strides)
        operands = result, call("OTHER", *place)
        result = call("binary", function, *operands[:: 1 if node.own_first else -1])
    kernel.define(ELEMENTWISE=result)
