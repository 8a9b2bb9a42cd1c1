"""MLX's stream, and the custom kernels that have earned their place on it."""

import threading
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache
from importlib.resources import files
from typing import Any

import mlx.core as mx
import numpy as np
from attrs import frozen

from magnitude.api import digest, notice

from .memory import memory_errors, set_limits

SIMD = 32
"""The width of a SIMD group on every Apple GPU."""
Grid = tuple[int, int, int]
Pairs = Iterable[tuple[mx.array, mx.array]]


@cache
def kernel_texts() -> dict[str, str]:
    folder = files(__package__) / "kernels"
    shown = (path for path in folder.iterdir() if not path.name.startswith("."))  # Finder's files
    return {path.name: path.read_text("utf-8") for path in shown}


@frozen(cache_hash=True)
class Source:
    """kernels/NAME.metal is a function's body, and MLX writes its signature."""

    name: str
    header: str
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]


def header(constants: Mapping[str, int], *texts: str) -> str:
    lines = [f"#define {name} {int(value)}" for name, value in constants.items()]
    return "\n".join(['#define UNROLL _Pragma("clang loop unroll(full)")', *lines, *texts, ""])


class Runtime:
    """`build` is `mx.fast.metal_kernel`, or None where only twins can run."""

    def __init__(self, build: Callable[..., Any] | None, compiles: bool) -> None:
        self.has_gpu = mx.metal.is_available()
        self.has_kernels = build is not None
        self.compiles = compiles
        self._build = build
        self._kernels: dict[Source, Callable[..., list[mx.array]]] = {}
        self._verdicts: dict[Hashable, bool] = {}
        self._reported: set[str] = set()
        self._compiled: dict[Callable[..., Any], Callable[..., Any]] = {}

    @contextmanager
    def entered(self) -> Iterator[None]:
        """Every use of MLX is inside this, since a model is loaded and run on different threads."""
        with _LOCK, mx.stream(_stream()), memory_errors():
            yield

    def settle(self) -> None:
        """MLX updates an array in place only once every command that reads it has ended."""
        mx.synchronize(_stream())

    def fused(self, function: Callable[..., Any], shapeless: bool = True) -> Callable[..., Any]:
        """Makes one kernel of elementwise ops in a long step, which is not compiled as a whole."""
        if self.compiles and function not in self._compiled:
            self._compiled[function] = mx.compile(function, shapeless=shapeless)
        return self._compiled.get(function, function)

    def launch(
        self,
        source: Source,
        inputs: Sequence[mx.array],
        shapes: Sequence[Sequence[int]],
        grid: Grid,
        group: Grid,
        dtype: mx.Dtype = mx.float32,
    ) -> list[mx.array]:
        assert self._build
        if source not in self._kernels:
            self._kernels[source] = self._build(
                name=f"{source.name}_{digest(source.header)[:16]}",
                input_names=list(source.inputs),
                output_names=list(source.outputs),
                source=kernel_texts()[f"{source.name}.metal"],
                header=source.header,
            )
        return self._kernels[source](
            inputs=list(inputs),
            output_shapes=[tuple(shape) for shape in shapes],
            output_dtypes=[dtype] * len(shapes),
            grid=grid,
            threadgroup=tuple(map(min, group, grid)),
        )

    def trusts(self, source: Source, samples: Callable[[], Pairs], tolerance: float = 2e-3) -> bool:
        """Whether a kernel compiles here and matches its twin. `samples` gives both results, and is
        called only on first use, which is never within a compiled step."""
        if not self.has_kernels:
            return False
        if source not in self._verdicts:
            fault = _fault(samples, tolerance)
            self._verdicts[source] = not fault
            if fault and source.name not in self._reported:
                self._reported.add(source.name)
                notice(
                    f"The Metal kernel {source.name} {fault}. Slower MLX ops run in its place. "
                    "Please send us what `magnitude report` prints."
                )
        return self._verdicts[source]


def _fault(samples: Callable[[], Pairs], tolerance: float) -> str:
    try:
        for got, expected in samples():
            mx.eval(got, expected)
            ours, twins = np.array(got, np.float64), np.array(expected, np.float64)
            error = np.linalg.norm(ours - twins) / np.linalg.norm(twins)
            if not error <= tolerance:
                return f"differs from its twin by {error:.2g}"
    except (RuntimeError, ValueError) as error:
        # Apple's compiler puts its warnings, with their source, among the errors.
        lines = str(error).splitlines()
        causes = [line for line in lines if "error:" in line] or lines
        return f"does not run ({' '.join(' '.join(causes).split())[:400]})"
    return ""


_LOCK = threading.RLock()


@cache
def _stream() -> mx.Stream:
    set_limits()
    return mx.new_thread_unsafe_stream(mx.Device(mx.gpu if mx.metal.is_available() else mx.cpu))


@cache
def shared_runtime() -> Runtime:
    """The process's one MLX runtime. On a CPU, compiling a step would start a C++ compiler for each
    fused op."""
    gpu = mx.metal.is_available()
    return Runtime(mx.fast.metal_kernel if gpu else None, compiles=gpu)
