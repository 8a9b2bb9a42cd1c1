"""Primitives, and the other ops that have neither matrices nor state."""

from typing import get_args

import numpy as np

from magnitude.graph import ops
from magnitude.graph.blocks import layer_norm, softmax
from magnitude.graph.builder import embed, rms_norm, rope
from magnitude.graph.primitives import apply, concat, gather, position, scan, scatter, top_k
from magnitude.graph.rotary import Rotary
from magnitude.graph.value import Value, as_value, binary
from magnitude.testing.cases.case import Case, Data, Outputs


def unary(data: Data) -> Outputs:
    outputs: dict[str, Value] = {}
    small, large = data.normal(37, size=2), data.normal(37, size=100)
    positive = data.given(np.exp(data.random.uniform(-12, 12, (data.length, 37))))
    for function in (f for names in get_args(ops.UnaryFunction) for f in get_args(names)):
        outputs[function] = apply(function, positive if function in ("log", "sqrt") else small)
        if function not in ("log", "sqrt", "exp"):
            outputs[f"{function} of large values"] = apply(function, large)
    underflowing = concat([small, data.uniform(-200, -80, 36), as_value(-1e30).reshape(1)])
    return outputs | {"exp that underflows": apply("exp", underflowing)}


def elementwise(data: Data) -> Outputs:
    x, y = data.integers(-9, 10, 37), data.integers(1, 10, 37)
    return {function: binary(function, x, y) for function in get_args(ops.BinaryFunction)}


def broadcast(data: Data) -> Outputs:
    x = data.normal(3, 5, 7)
    return {
        "a number on the left": 2 - x,
        "a scalar": x * data.normal(),
        "the last axis": x / data.uniform(1, 2, 3, 5, 1),
        "four axes": data.normal(2, 1, 5, 1) - data.normal(1, 3, 1, 19),
        "a constant": x + data.constant(5, 1),
        "two constants": as_value(data.constant(7)) * data.constant(5, 1),
        "only a constant": as_value(data.constant(11)),
    }


def strided(data: Data) -> Outputs:
    x = data.normal(3, 4, 5, 6)
    return {
        "slice": x[1:, :, 2:4],
        "one value": x[2, 1, 3, 4],
        "steps": x[..., 1::2],
        "reversed": x[:, ::-1, :, ::-1],
        "transposed": x.transpose(3, 1, 0, 2),
        "repeated": x[0, 0, :, None].broadcast_to(2, 5, 3, 6),
    }


def joined(data: Data) -> Outputs:
    x = data.normal(3, 5)
    return {
        "first axis": concat([x, data.normal(2, 5)], 0),
        "last axis": concat([x, data.normal(3, 18), x]),
        "a constant": concat([as_value(data.constant(3, 1)), x]),
    }


def reduced(data: Data) -> Outputs:
    x, negative = data.normal(3, 37, 5), data.uniform(-9, -1, 3, 37, 5)
    sums = {f"sum along {axis}": x.sum(axis) for axis in range(3)}
    peaks = {f"max along {axis}": negative.max(axis) for axis in range(3)}
    return sums | peaks | {"sum of all": x.reshape(-1).sum(), "max of all": x.reshape(-1).max()}


def largest(data: Data) -> Outputs:
    return {
        "some": top_k(data.normal(3, 37), 5),
        "one": top_k(data.uniform(-9, -1, 259), 1),
        "all": top_k(data.normal(7), 7),
        "ties": top_k(data.integers(0, 4, 2, 19), 8),
    }


def indexed(data: Data) -> Outputs:
    at, beyond = data.integers(0, 11, 3, 6), data.integers(-20, 30, 3, 6)
    x, parts = data.normal(3, 11), data.normal(3, 6)
    return {
        "gather": gather(x, at),
        "gather out of range": gather(x, beyond),
        "gather from a constant": gather(data.constant(3, 11), at),
        "scatter": scatter(parts, at, 11),
        "scatter out of range": scatter(parts, beyond, 11),
        "lookup": embed(data.constant(11, 37), data.integers(-3, 14, 1)),
        "position": position(),
    }


def matmul(data: Data) -> Outputs:
    return {
        "batched": data.normal(2, 3, 5) @ data.normal(2, 5, 19),
        "weighted sum": data.normal(1, 4) @ data.normal(4, 70),
        "dot products": data.normal(3, 37) @ data.normal(37, 1),
        "a constant": data.normal(3, 5) @ as_value(data.constant(5, 7)),
    }


def norms(data: Data) -> Outputs:
    x = data.normal(3, 37)
    return {
        "whole row": rms_norm(x, data.constant(111), 1e-6),
        "each head": rms_norm(x, data.constant(37), 1e-6),
        "large epsilon": rms_norm(x, 37, 0.5),
        "zeros": rms_norm(data.integers(0, 1, 3, 37), 37, 1e-6),
    }


def rotations(data: Data) -> Outputs:
    x, turns = data.normal(3, 38), tuple(0.7 ** np.arange(19))
    return {
        "halves": rope(x, Rotary(38, turns)),
        "adjacent": rope(x, Rotary(38, turns, adjacent=True, magnitude=1.3)),
        "partial": rope(x, Rotary(38, turns[:5], magnitude=0.8)),
        "at the end": rope(x, Rotary(38, turns[:5], adjacent=True, start=28)),
        "shifted backwards": rope(x, Rotary(38, tuple(-t for t in turns[:5]), start=3, shift=-3)),
    }


def composed(data: Data) -> Outputs:
    """The same primitives on every row, before a recurrence, and on the output rows only."""

    def chain(x: Value) -> Value:
        return softmax(layer_norm(x, data.constant(37), data.constant(37), 1e-5))

    early = chain(data.normal(37))
    return {"early": early, "late": chain(scan("linear", 0.9, early) + position() / data.length)}


CASES = (
    Case("primitive/unary", unary),
    Case("primitive/binary", elementwise),
    Case("primitive/broadcast", broadcast),
    Case("primitive/strided", strided),
    Case("primitive/concat", joined),
    Case("primitive/reduce", reduced),
    Case("primitive/top_k", largest),
    Case("primitive/indexed", indexed),
    Case("primitive/matmul", matmul),
    Case("primitive/composed", composed),
    Case("rms_norm", norms),
    Case("rope", rotations),
)
