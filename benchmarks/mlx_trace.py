"""Counts the kernels that MLX would launch on an Apple GPU, and their bytes, without running any.

MLX exports a function's ops with their shapes, on any machine. Its CPU build has no fused kernels,
and an export forgets what was compiled, so `as_on_metal` puts marks in the place of both.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from math import prod
from typing import Any
from unittest.mock import patch

import mlx.core as mx
from attrs import frozen
from mlx.utils import tree_flatten, tree_map

VIEWS = {
    *("AsStrided", "Broadcast", "Depends", "ExpandDims", "Flatten", "Reshape"),
    *("Slice", "Split", "Squeeze", "StopGradient", "Transpose", "Unflatten", "View"),
    *("enter", "leave"),
}
ELEMENTWISE = {
    *("Abs", "Add", "AsType", "BitwiseBinary", "Broadcast", "Cos", "Divide", "Equal", "Erf", "Exp"),
    *("Floor", "Greater", "GreaterEqual", "Less", "LessEqual", "Log", "Log1p", "LogAddExp"),
    *("LogicalAnd", "LogicalNot", "LogicalOr", "Maximum", "Minimum", "Multiply", "Negative"),
    *("NotEqual", "Power", "Round", "Select", "Sigmoid", "Sin", "Sqrt", "Square", "Subtract"),
    "Tanh",
}
ATTENTION_KERNELS = (64, 72, 80, 96, 128)
"""The heads for which MLX 0.32.5 chooses its fused attention for many queries, before the M5."""
Array = tuple[str, tuple[int, ...], mx.Dtype]
"""An exported array's name, shape and type."""
_compiling: list[Callable[..., Any]] = []
"""A compiled function that another calls becomes a part of it."""


@frozen(eq=False)
class Op:
    name: str
    inputs: Sequence[Array]
    outputs: Sequence[Array]


@frozen
class Launch:
    name: str
    read: int
    written: int


def kernel(name: str, inputs: Sequence[mx.array], *like: mx.array) -> list[mx.array]:
    """One launch, whose results have the shapes and types of `like`."""
    ins, outs = [f"in{i}" for i in range(len(inputs))], [f"out{i}" for i in range(len(like))]
    return mx.fast.metal_kernel(name, ins, outs, "")(
        inputs=inputs,
        output_shapes=[each.shape for each in like],
        output_dtypes=[each.dtype for each in like],
        grid=(1, 1, 1),
        threadgroup=(1, 1, 1),
    )


def _marked(name: str, tree: Any) -> Any:
    return tree_map(lambda x: kernel(name, [x], x)[0] if isinstance(x, mx.array) else x, tree)


def given(tree: Any) -> Any:
    """Arrays that exist before the step, so that making them is not counted."""
    return _marked("given", tree)


@contextmanager
def as_on_metal() -> Iterator[None]:
    unfused, plain_dequantize = mx.fast.scaled_dot_product_attention, mx.dequantize

    def compile(function: Callable[..., Any], **options: Any) -> Callable[..., Any]:
        def compiled(*arguments: Any, **keywords: Any) -> Any:
            if _compiling:
                return function(*arguments, **keywords)
            _compiling.append(function)
            try:
                return _marked("leave", function(*_marked("enter", arguments), **keywords))
            finally:
                _compiling.pop()

        return compiled

    def attention(q: mx.array, k: mx.array, v: mx.array, **options: Any) -> mx.array:
        forced = options.pop("force_fused", False)
        if forced or q.shape[2] == 1 or q.shape[3] == v.shape[3] in ATTENTION_KERNELS:
            return kernel("attention", [q, k, v], mx.zeros((*q.shape[:3], v.shape[3]), q.dtype))[0]
        return unfused(q, k, v, **options)

    def dequantize(codes: mx.array, *factors: Any, **options: Any) -> mx.array:
        arrays = [each for each in (codes, *factors) if isinstance(each, mx.array)]
        return kernel("dequantize", arrays, plain_dequantize(codes, *factors, **options))[0]

    fused = {
        "rms_norm": lambda x, *_, **__: kernel("norm", [x], x)[0],
        "rope": lambda x, *_, **__: kernel("rope", [x], x)[0],
        "gated_delta_update": lambda *all: kernel("delta", all, all[2], all[5]),
        "scaled_dot_product_attention": attention,
    }
    others = {"compile": compile, "contiguous": lambda x: kernel("copy", [x], x)[0]}
    with patch.multiple(mx.fast, **fused), patch.multiple(mx, dequantize=dequantize, **others):
        yield


def launches(step: Callable[[], Any]) -> list[Launch]:
    """What evaluating the arrays that `step` returns would launch. Use it within `as_on_metal`."""
    records: list[dict[str, Any]] = []

    def arrays(_: mx.array) -> list[mx.array]:
        return [x for _, x in tree_flatten(step()) if isinstance(x, mx.array)]

    mx.export_function(records.append, arrays, mx.zeros(1))
    (results,) = (each["outputs"] for each in records if each["type"] == "outputs")
    ops = [_op(each) for each in records if each["type"] == "primitive"]
    sizes: dict[str, int] = {}
    found = []
    for op in _fused(ops, results):
        read = [sizes.get(array[0], _bytes(array)) for array in op.inputs]
        if op.name in VIEWS:
            sizes |= {array[0]: min(_bytes(array), max(read)) for array in op.outputs}
        elif op.name == "Concatenate":
            found += [Launch(op.name, size, size) for size in read]
        else:
            found.append(_launch(op, read))
    return found


def _op(record: dict[str, Any]) -> Op:
    name = record["name"]
    if name == "CustomKernel":
        name = record["arguments"][0].removeprefix("custom_kernel_").split("_")[0]
    return Op(name, record["inputs"], record["outputs"])


def _bytes(array: Array) -> int:
    return prod(array[1]) * array[2].size


def _fused(ops: Sequence[Op], results: Sequence[Array]) -> list[Op]:
    """The ops that are needed. As in `mx.compile`, an elementwise one joins the kernel that alone
    reads it."""
    end = Op("end", results, ())
    readers: dict[str, set[Op]] = defaultdict(set, {array[0]: {end} for array in results})
    compiled: set[Op] = set()
    kernels: dict[Op, list[Op]] = {}
    for op in reversed(ops):
        after = {reader for array in op.outputs for reader in readers[array[0]]}
        if not after or op.name == "given":
            continue
        if op.name == "leave" or (op.name != "enter" and after <= compiled):
            compiled.add(op)
        last, *others = after
        joins = op in compiled and not others and {op.name, last.name} <= ELEMENTWISE
        owner = last if joins else op
        kernels.setdefault(owner, []).append(op)
        for array in op.inputs:
            readers[array[0]].add(owner)
    return [_joined(members) for members in reversed(kernels.values())]


def _joined(members: Sequence[Op]) -> Op:
    if len(members) == 1:
        return members[0]
    made = {array[0] for op in members for array in op.outputs}
    inputs = {array[0]: array for op in members for array in op.inputs if array[0] not in made}
    return Op("Compiled", list(inputs.values()), members[0].outputs)


def _launch(op: Op, read: list[int]) -> Launch:
    """Some kernels touch only a part of an input."""
    written = sum(map(_bytes, op.outputs))
    shapes = [array[1] for array in op.inputs]
    if op.name in ("Gather", "GatherAxis"):
        read[0] = written
    elif op.name in ("Scatter", "SliceUpdate"):  # These work in place.
        read[0], written = 0, read[-1]
    elif op.name == "expand":
        share = prod(shapes[0]) / prod(shapes[1][:2])
        read[1:] = [round(size * share) for size in read[1:]]
    elif op.name in ("GatherMM", "GatherQMM", "matvec") and len(shapes[1]) == 3:
        count, picks = shapes[1][0], prod(op.outputs[0][1][:-1])
        weights = slice(1, -2 if op.name != "matvec" else len(read) - (count > 1))
        read[weights] = [size * min(picks, count) // count for size in read[weights]]
    return Launch(op.name, sum(read), written)
