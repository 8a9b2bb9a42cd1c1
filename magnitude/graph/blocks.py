"""Compositions that several architectures share."""

from magnitude.graph.builder import linear, stacked_linear
from magnitude.graph.ops import Activation
from magnitude.graph.primitives import apply
from magnitude.graph.value import Value
from magnitude.weights.tensor import Tensor


def softmax(x: Value, axis: int = -1) -> Value:
    weights = apply("exp", x - x.max(axis, keepdims=True))
    return weights / weights.sum(axis, keepdims=True)


def layer_norm(x: Value, gain: Tensor, bias: Tensor | None, epsilon: float) -> Value:
    """LayerNorm along the last axis."""
    centred = x - x.mean(keepdims=True)
    normed = centred / apply("sqrt", (centred * centred).mean(keepdims=True) + epsilon) * gain
    return normed + bias if bias else normed


def gated_mlp(x: Value, gate: Tensor, up: Tensor, down: Tensor, function: Activation) -> Value:
    return linear(apply(function, linear(x, gate)) * linear(x, up), down)


def weighted_sum(weights: Value, parts: Value) -> Value:
    """[slots], [slots, width] -> [width]."""
    return (weights.reshape(1, -1) @ parts).reshape(-1)


def expert_mlp(
    x: Value,
    chosen: Value,
    weights: Value,
    matrices: tuple[Tensor, Tensor, Tensor],
    function: Activation,
) -> Value:
    """The weighted sum of the `chosen` experts. `matrices` are the stacked gate, up and down."""
    gate, up, down = matrices
    hidden = apply(function, stacked_linear(x, gate, chosen)) * stacked_linear(x, up, chosen)
    return weighted_sum(weights, stacked_linear(hidden, down, chosen))
