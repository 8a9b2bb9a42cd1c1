"""Lookups and matmuls in each weight format, and the ops that backends fuse around them."""

from functools import partial
from math import lcm
from typing import get_args

import numpy as np

from magnitude.graph.blocks import expert_mlp, gated_mlp, softmax
from magnitude.graph.builder import embed, linear, rms_norm, stacked_linear
from magnitude.graph.ops import Activation
from magnitude.graph.primitives import apply, gather, scan, top_k
from magnitude.testing.cases.case import BYTE_OPERANDS, HALF_OPERANDS, Case, Data, Outputs
from magnitude.weights.formats import BlockFormat, Factor, Field, FloatFormat, Format, Run

HALVES = FloatFormat("halves", "f16")
NIBBLES = BlockFormat(
    "nibbles", 18, Field((Run(0, 16, 2, 0, 4), Run(16, 16, 2, 4, 4)), zero=8), Factor(0)
)
"""A format that no plugin provides: a backend works from the description, never the name."""


def plain(format: Format, data: Data) -> Outputs:
    columns = 3 * lcm(format.block, 32)
    weight = data.matrix(format, data.length, columns)
    return {"matmul": linear(data.bytes_exact(columns), weight), "lookup": embed(weight)}


def stacked(format: Format, data: Data) -> Outputs:
    """Experts may repeat within a token, go unused, or be out of range."""
    columns = 3 * lcm(format.block, 32)
    stack, chosen = data.matrix(format, 7, 37, columns), data.integers(-1, 9, 3)
    one, each = data.bytes_exact(columns), data.bytes_exact(3, columns)
    return {
        "routed, one input": stacked_linear(one, stack, chosen),
        "routed, an input each": stacked_linear(each, stack, chosen),
        "routed to one matrix": stacked_linear(each, stack, data.integers(4, 5, 3)),
        "in turn, one input": stacked_linear(one, stack),
        "in turn, an input each": stacked_linear(data.bytes_exact(7, columns), stack),
    }


def odd_floats(data: Data) -> Outputs:
    x = data.normal(37)
    return {
        "odd": linear(x, data.matrix(HALVES, 5, 37), data.constant(5)),
        "one row": linear(x, data.matrix(HALVES, 1, 37)),
        "one column": linear(data.normal(1), data.matrix(HALVES, 19, 1)),
        "stacked": stacked_linear(data.normal(3, 37), data.matrix(HALVES, 3, 5, 37)),
    }


def fused(format: Format, data: Data) -> Outputs:
    x = data.normal(96)
    normed = rms_norm(x, data.constant(96), 1e-5)
    outputs = {"residual": x + linear(normed, data.matrix(format, 96, 96), data.constant(96))}
    for function in get_args(Activation):
        gate = linear(normed, data.matrix(format, 75, 96), data.constant(75))
        up = linear(normed, data.matrix(HALVES, 75, 96), data.constant(75))
        outputs[f"gated by {function}"] = apply(function, gate) * up
    return outputs


def mlp(format: Format, data: Data) -> Outputs:
    """A running sum makes every row of a long chunk count towards the outputs."""
    x = data.normal(96)
    gate, up = (data.matrix(format, 160, 96) for _ in range(2))
    y = x + gated_mlp(rms_norm(x, 96, 1e-5), gate, up, data.matrix(format, 96, 160), "silu")
    return {"each": y, "summed": scan("linear", 0.99, y)}


def experts(format: Format, data: Data) -> Outputs:
    # Some experts get most tokens and some none, as in real models.
    scores = data.given(data.random.normal(np.arange(9) / 2, 1, (data.length, 9)))
    chosen, x = top_k(scores, 3), data.normal(96)
    gate, up = (data.matrix(format, 9, 160, 96) for _ in range(2))
    matrices = gate, up, data.matrix(format, 9, 96, 160)
    weights = softmax(gather(scores, chosen))
    y = expert_mlp(rms_norm(x, 96, 1e-5), chosen, weights, matrices, "silu")
    return {"each": y, "summed": scan("linear", 0.99, y)}


def format_cases(format: Format) -> tuple[Case, ...]:
    return (
        Case(f"linear/{format.name}", partial(plain, format), HALF_OPERANDS),
        Case(f"stacked/{format.name}", partial(stacked, format), HALF_OPERANDS),
    )


CASES = (
    Case("projection/odd_floats", odd_floats, HALF_OPERANDS),
    Case("projection/fused_floats", partial(fused, HALVES), HALF_OPERANDS),
    Case("projection/fused_codes", partial(fused, NIBBLES), BYTE_OPERANDS),
    Case("projection/mlp", partial(mlp, NIBBLES), BYTE_OPERANDS, length=601),
    Case("projection/mlp_tuned", partial(mlp, NIBBLES), BYTE_OPERANDS, tuned=True),
    Case("experts/floats", partial(experts, HALVES), HALF_OPERANDS),
    Case("experts/codes", partial(experts, NIBBLES), BYTE_OPERANDS, length=601),
    Case("experts/tuned", partial(experts, NIBBLES), BYTE_OPERANDS, tuned=True),
)
