"""Weights on the device, and turning them back into floats."""

from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from math import gcd
from typing import Any

import mlx.core as mx
import numpy as np
from attrs import evolve, frozen
from numpy.typing import NDArray

from magnitude.api import Graph, Tensor, ops, progress, read_pieces, row_pieces

from .layout import FLOAT32, UNIT, Compact, Layout, Parts, layout_of, repacked
from .runtime import Pairs, Runtime, Source, header, kernel_texts

_READ_BYTES = 2 << 20


@frozen(eq=False)
class Matrix:
    """Each part is [matrices, rows, its own length]."""

    layout: Layout
    columns: int
    parts: Mapping[str, mx.array]

    @property
    def count(self) -> int:
        return self.parts["codes"].shape[0]

    @property
    def rows(self) -> int:
        return self.parts["codes"].shape[1]

    def viewed(self, *index: slice | mx.array) -> "Matrix":
        return evolve(self, parts={name: part[index] for name, part in self.parts.items()})

    def factor(self, name: str, compact: Compact, group: int) -> mx.array:
        """The factor of each `group` values, in float32. MLX does not fuse across a reshape, so
        none comes among the arithmetic."""
        value = self.parts[name][..., None, None]
        if compact.kind == "e8m0":
            value = mx.power(2.0, value.astype(mx.float32) - 128) * (2 * compact.multiplier)
        else:
            value = _floats(value, compact.kind)
            value = value if compact.multiplier == 1 else value * compact.multiplier
        if compact.group:
            groups = mx.unflatten(self.parts[f"{name}_groups"], -1, (value.shape[-3], -1, 1))
            if compact.paired:
                groups = mx.concatenate([groups & 15, groups >> 4 & 15], -1)
                groups = groups.reshape(*value.shape[:-2], -1, 1)
            if compact.e4m3:
                groups = (groups.astype(mx.uint16) << 7).view(mx.float16).astype(mx.float32) * 256
            value = value * groups
        repeats = (compact.group or compact.block) // group
        return mx.flatten(mx.broadcast_to(value, (*value.shape[:-1], repeats)), -3)

    def scales_and_biases(self) -> tuple[mx.array, mx.array | None]:
        layout = self.layout
        if layout.ready:
            return self.parts["scale"], self.parts.get("minimum")
        assert layout.scale
        scales = self.factor("scale", layout.scale, layout.group)
        if not layout.minimum:
            return scales, scales * -layout.zero
        minima = self.factor("minimum", layout.minimum, layout.group)
        return scales, minima - scales * layout.zero if layout.zero else minima

    def expanded(self) -> mx.array:
        """The whole matrix in float32, by plain ops: the twin of `expand.metal`."""
        layout, codes = self.layout, self.parts["codes"]
        if layout.floats:
            return _floats(codes, layout.floats)
        scales, biases = self.scales_and_biases()
        if layout.mode:
            return mx.dequantize(
                codes, scales, biases, layout.group, layout.bits, layout.mode, dtype=mx.float32
            )
        values = _unpacked(codes, layout.bits)
        if layout.table:
            values = mx.array(layout.table, mx.float32)[values.astype(mx.uint32)]
        assert biases is not None
        groups = mx.unflatten(values, -1, (-1, layout.group))
        return mx.flatten(groups * scales[..., None] + biases[..., None], -2)


def _floats(stored: mx.array, kind: str) -> mx.array:
    return (stored.view(mx.bfloat16) if kind == "bf16" else stored).astype(mx.float32)


def _unpacked(codes: mx.array, bits: int) -> mx.array:
    if bits in (1, 7):  # widths that MLX may not read
        single = codes[..., None] >> mx.arange(32, dtype=mx.uint32) & 1
        return (
            single.reshape(*codes.shape[:-1], -1, bits) << mx.arange(bits, dtype=mx.uint32)
        ).sum(-1)
    ones = mx.ones((*codes.shape[:-1], codes.shape[-1] // bits))
    return mx.dequantize(codes, ones, mx.zeros_like(ones), UNIT, bits)


@cache
def weight_header(layout: Layout, columns: int, **constants: int) -> str:
    """Describes a layout to kernels/weights.h."""
    constants |= {
        "COLUMNS": columns,
        "BITS": layout.bits,
        "ZERO": layout.zero,
        "SPAN": gcd(layout.group, UNIT),
        "IS_F16": layout.floats == "f16",
        "IS_BF16": layout.floats == "bf16",
        "HAS_TABLE": bool(layout.table),
        "HAS_OFFSET": bool(layout.zero or layout.minimum),
    }
    lines = [
        f"#define SCALE_AT(row, column) {_factor_text('scale', layout.scale, '1.0f')}",
        f"#define MINIMUM_AT(row, column) {_factor_text('minimum', layout.minimum, '0.0f')}",
    ]
    if layout.table:
        lines.append(f"constant float code_table[] = {{{', '.join(map(str, layout.table))}}};")
    return header(constants, *lines, kernel_texts()["weights.h"])


def _factor_text(name: str, compact: Compact | None, absent: str) -> str:
    def entry(array: str, values: int) -> str:
        return f"{array}[(row) * (COLUMNS / {values}) + (column) / {values}]"

    if not compact:
        return absent
    decode = {"bf16": "from_bf16", "e8m0": "half_of_e8m0"}.get(compact.kind, "float")
    multiplier = compact.multiplier * (2 if compact.kind == "e8m0" else 1)
    terms = [f"{decode}({entry(name, compact.block)})", f"{float(multiplier)!r}f"]
    if compact.group:
        decode = "from_e4m3" if compact.e4m3 else "float"
        integer = entry(f"{name}_groups", compact.group * (1 + compact.paired))
        if compact.paired:
            integer = f"{integer} >> ((column) / {compact.group} % 2 * 4) & 15"
        terms.append(f"{decode}({integer})")
    return f"({' * '.join(terms)})"


def sample_matrix(layout: Layout, columns: int, count: int, rows: int) -> Matrix:
    """Random, for checking a kernel against its twin."""
    random, parts = np.random.default_rng(0), {}
    for name, (length, dtype) in layout.shapes(columns).items():
        shape = count, rows, length
        floats = random.uniform(-1, 1, shape).astype(np.float32)
        by_type: dict[type, NDArray[Any]] = {
            np.uint32: random.integers(0, 2**32, shape),
            np.uint16: floats.view(np.uint32) >> 16,
            np.uint8: random.integers(124, 128, shape),
            np.int8: random.integers(0, 64, shape),
            np.int16: random.integers(0, 64, shape),
        }
        parts[name] = mx.array(by_type.get(dtype, floats).astype(dtype))
    return Matrix(layout, columns, parts)


def rows_of(runtime: Runtime, matrix: Matrix, rows: mx.array) -> mx.array:
    """Rows by number, counted through all matrices, in float32."""
    layout, columns = matrix.layout, matrix.columns
    source = Source("expand", weight_header(layout, columns), ("wanted", *matrix.parts), ("out",))

    def twin(matrix: Matrix, rows: mx.array) -> mx.array:
        parts = {name: mx.flatten(part, 0, 1)[rows] for name, part in matrix.parts.items()}
        return evolve(matrix, parts=parts).expanded()

    def kernel(matrix: Matrix, rows: mx.array) -> mx.array:
        inputs, grid = [rows, *matrix.parts.values()], (columns // 8, rows.size, 1)
        return runtime.launch(source, inputs, [(rows.size, columns)], grid, (32, 4, 1))[0]

    def samples() -> Pairs:
        sample = sample_matrix(layout, columns, 2, 11)
        for wanted in (mx.array([13], mx.uint32), mx.arange(22, dtype=mx.uint32)[::-2]):
            yield kernel(sample, wanted), twin(sample, wanted)

    trusted = layout != FLOAT32 and runtime.trusts(source, samples)
    return (kernel if trusted else twin)(matrix, rows)


@frozen
class WeightArrays:
    matrices: dict[Tensor, Matrix]
    floats: dict[Tensor, mx.array]


def sorted_tensors(graph: Graph) -> tuple[list[Tensor], list[Tensor]]:
    """The tensors that matmuls and lookups read, and the small ones that other ops do."""
    matrices: dict[Tensor, None] = {}
    floats: dict[Tensor, None] = {}
    for op in (value.op for value in graph.all_values):
        for index, tensor in enumerate(op.tensors):
            packed = index == 0 and isinstance(op, ops.Embed | ops.Linear)
            (matrices if packed else floats)[tensor] = None
    return list(matrices), list(floats)


def weight_bytes(graph: Graph) -> int:
    matrices, floats = sorted_tensors(graph)
    packed = sum(t.rows * layout_of(t.format, t.columns).row_bytes(t.columns) for t in matrices)
    return packed + sum(4 * tensor.rows * tensor.columns for tensor in floats)


def load_weights(graph: Graph, runtime: Runtime, threads: int) -> WeightArrays:
    matrices, floats = sorted_tensors(graph)
    weights = WeightArrays({}, {})
    total = sum(tensor.nbytes for tensor in matrices)
    with progress("Loading weights", total) as advance, ThreadPoolExecutor(threads) as pool:
        # Largest first: each is held twice for a moment, which matters least while memory is empty.
        for tensor in sorted(matrices, key=lambda tensor: -tensor.nbytes):
            layout = layout_of(tensor.format, tensor.columns)
            shapes = layout.shapes(tensor.columns).items()
            parts: Parts = {name: np.empty((tensor.rows, n), dtype) for name, (n, dtype) in shapes}
            pieces = row_pieces(tensor, 1, _READ_BYTES)
            for done in pool.map(partial(_fill, tensor, layout, parts), pieces):
                advance(done)
            with runtime.entered():
                stacked = {
                    name: mx.array(part.reshape(-1, tensor.shape[-2], part.shape[1]))
                    for name, part in parts.items()
                }
            weights.matrices[tensor] = Matrix(layout, tensor.columns, stacked)
    for tensor in floats:
        values = tensor.floats().reshape(tensor.rows, tensor.columns)
        with runtime.entered():
            weights.floats[tensor] = mx.array(values)
    return weights


def _fill(tensor: Tensor, layout: Layout, parts: Parts, piece: tuple[int, int]) -> int:
    start, stop = piece
    (raw,) = read_pieces([(tensor, start, stop)], threads=1)
    for name, rows in repacked(tensor.format, layout, raw.reshape(stop - start, -1)).items():
        parts[name][start:stop] = rows
    return raw.nbytes
