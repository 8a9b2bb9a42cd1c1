"""Matmuls: by MLX where the layout fits it, else by `matvec.metal` or through floats."""

from collections.abc import Callable, Mapping, Sequence
from functools import cache

import mlx.core as mx
import numpy as np

from magnitude.api import Choice, ceil_div, round_up

from .layout import FLOAT32, UNIT, Layout
from .memory import PIECE_BYTES
from .runtime import SIMD, Pairs, Runtime, Source
from .weights import Matrix, rows_of, sample_matrix, weight_header

FEW_ROWS = 16
"""Up to this many rows, `matvec` costs less than multiplying out scales for MLX's tiled matmul."""
SORTED_FROM = 64
"""So many matmuls with a stack are worth putting in order of their matrix."""
_TOO_FEW_TO_EXPAND = 64
_TOKEN_TILE = 4
_TILED_PICKS = 4
"""With fewer picks for each matrix of a stack, MLX too multiplies one vector at a time."""
_EXPANDED_PICKS = 16
"""From so many, expanding a stack costs less than unpacking a matrix again for each pick."""
_ROW_TILE = 64
"""The rows of weights in a tile of MLX's float matmuls."""


def is_few(matrix: Matrix, matmuls: int, stacked: bool, in_order: bool) -> bool:
    """Whether so many vectors are better multiplied one by one than in tiles."""
    readable = matrix.layout.mode or matrix.layout == FLOAT32
    if not stacked:
        return matmuls <= (FEW_ROWS if readable else _TOO_FEW_TO_EXPAND)
    return not in_order or matmuls < matrix.count * (_TILED_PICKS if readable else _EXPANDED_PICKS)


def parameters(runtime: Runtime, matrix: Matrix, few: bool) -> Mapping[str, Sequence[int]]:
    """The tunable parameters of a matmul of few rows, or of many. Defaults come first."""
    layout = matrix.layout
    if not few:
        return {"expand": (0, 1)} if layout.mode and matrix.count == 1 else {}
    if layout == FLOAT32 or not runtime.has_kernels:
        return {}
    lanes = min(SIMD, 1 << (matrix.columns // UNIT).bit_length() - 1)
    return {
        **({"custom": (0, 1)} if layout.ready else {}),
        "rows": (4, 2, 8, 1) if layout.bits < 8 else (2, 4, 1),
        "lanes": [lanes >> shift for shift in range(3) if lanes >> shift],
        "simdgroups": (2, 4, 8, 1),
    }


def matmul(
    runtime: Runtime,
    matrix: Matrix,
    x: mx.array,
    picks: mx.array | None,
    choice: Choice,
    in_order: bool = False,
) -> mx.array:
    """x [n, columns] -> [n, rows]. With `picks` [n, slots], the numbers of matrices, there is a row
    of the result for each of those."""
    layout = matrix.layout
    few = is_few(matrix, x.shape[0], picks is not None, in_order)
    if few and choice.get("custom", not layout.ready):
        source, launch = _matvec(runtime, matrix, x, picks, choice)
        if runtime.trusts(source, lambda: _samples(runtime, matrix, source, launch)):
            return _launch(runtime, source, launch, matrix, x, picks)
    if layout.mode and not choice.get("expand"):
        return _quantized(runtime, matrix, x, picks, in_order)
    return _through_floats(runtime, matrix, x, picks, in_order)


@cache
def _factors(layout: Layout) -> Callable[[dict[str, mx.array]], tuple[mx.array, mx.array | None]]:
    return lambda parts: Matrix(layout, 0, parts).scales_and_biases()


def _quantized(
    runtime: Runtime, matrix: Matrix, x: mx.array, picks: mx.array | None, in_order: bool
) -> mx.array:
    layout, parts = matrix.layout, dict(matrix.parts)
    assert layout.mode
    codes, factors = parts.pop("codes"), _factors(layout)
    scales, biases = (factors if layout.ready else runtime.fused(factors, shapeless=False))(parts)
    settings = True, layout.group, layout.bits, layout.mode
    if picks is None:
        biases = None if biases is None else biases.squeeze(0)
        return mx.quantized_matmul(x, codes.squeeze(0), scales.squeeze(0), biases, *settings)
    x, picks = _paired(x, picks, in_order)
    result = mx.gather_qmm(
        x, codes, scales, biases, None, picks, *settings, sorted_indices=in_order
    )
    return result.reshape(-1, matrix.rows)


def _paired(x: mx.array, picks: mx.array, in_order: bool) -> tuple[mx.array, mx.array]:
    return (x[:, None], picks.reshape(-1)) if in_order else (x[:, None, None], picks)


def _through_floats(
    runtime: Runtime, matrix: Matrix, x: mx.array, picks: mx.array | None, in_order: bool
) -> mx.array:
    """Expands some rows of every matrix at a time."""
    if picks is not None and picks.size < matrix.count and matrix.layout != FLOAT32:
        matrix = matrix.viewed(picks.reshape(-1))
        picks = mx.arange(picks.size, dtype=mx.uint32).reshape(picks.shape)
    fitting = max(PIECE_BYTES // (4 * matrix.count * matrix.columns), 1)
    # Part of a tile costs as much as a whole one, so the largest stacks may take four pieces.
    step = fitting // _ROW_TILE * _ROW_TILE or min(4 * fitting, _ROW_TILE)
    results: list[mx.array] = []
    for start in range(0, matrix.rows, matrix.rows if matrix.layout == FLOAT32 else step):
        if matrix.layout == FLOAT32:
            floats = matrix.parts["codes"]
        else:
            rows = np.arange(start, min(start + step, matrix.rows), dtype=np.uint32)
            wanted = np.arange(matrix.count, dtype=np.uint32)[:, None] * matrix.rows + rows
            # Without this, MLX may expand many weights long before it needs them.
            numbers = mx.depends(mx.array(wanted.ravel()), results[-1] if results else x)
            floats = rows_of(runtime, matrix, numbers).reshape(matrix.count, len(rows), -1)
        if picks is None:
            results.append(x @ floats.squeeze(0).T)
        else:
            each, chosen = _paired(x, picks, in_order)
            result = mx.gather_mm(
                each, floats.swapaxes(1, 2), None, chosen, sorted_indices=in_order
            )
            results.append(result.reshape(picks.size, -1))
    return mx.concatenate(results, -1)


def _matvec(
    runtime: Runtime, matrix: Matrix, x: mx.array, picks: mx.array | None, choice: Choice
) -> tuple[Source, Choice]:
    defaults = {name: values[0] for name, values in parameters(runtime, matrix, True).items()}
    launch = {
        "rows": 1,
        "lanes": 1,
        **defaults,
        **choice,
        "tokens": min(x.shape[0], _TOKEN_TILE) if picks is None else 1,
        "slots": 0 if picks is None else picks.shape[1],
    }
    constants = {name.upper(): launch[name] for name in ("rows", "lanes", "tokens", "slots")}
    inputs = "x", *matrix.parts, *(() if picks is None else ("picks",))
    text = weight_header(matrix.layout, matrix.columns, **constants)
    return Source("matvec", text, inputs, ("out",)), launch


def _launch(
    runtime: Runtime,
    source: Source,
    launch: Choice,
    matrix: Matrix,
    x: mx.array,
    picks: mx.array | None,
) -> mx.array:
    inputs = [x, *matrix.parts.values(), *(() if picks is None else (picks,))]
    count = x.shape[0] if picks is None else picks.size
    threads = ceil_div(matrix.rows, launch["rows"]) * launch["lanes"]
    grid = round_up(threads, SIMD), ceil_div(count, launch["tokens"]), 1
    group = SIMD * launch["simdgroups"], 1, 1
    return runtime.launch(source, inputs, [(count, matrix.rows)], grid, group)[0]


def _samples(runtime: Runtime, like: Matrix, source: Source, launch: Choice) -> Pairs:
    """Sample inputs come in two sizes, since MLX passes short arrays in another address space."""
    random, slots = np.random.default_rng(0), launch["slots"]
    matrix = sample_matrix(like.layout, like.columns, 3 if slots else 1, 37)
    floats = matrix.expanded()
    for count in (1, 9):
        x = mx.array(random.standard_normal((count, like.columns), np.float32))
        picks = mx.array(random.integers(0, 3, (count, slots), np.uint32)) if slots else None
        twin = ((floats if picks is None else floats[picks]) * x[:, None, None]).sum(-1)
        yield _launch(runtime, source, launch, matrix, x, picks), twin.reshape(-1, matrix.rows)


def signature(matrix: Matrix, few: bool) -> tuple[Layout, int, int, int, bool]:
    """Matmuls with the same signature share their tuning."""
    return matrix.layout, matrix.count, matrix.rows, matrix.columns, few
