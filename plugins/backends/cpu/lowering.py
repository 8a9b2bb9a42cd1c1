"""Turns fused steps into kernel launches over a workspace."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from magnitude.api import (
    PAGE_ENTRIES,
    Choice,
    FloatFormat,
    KVCache,
    KVFormat,
    Rotary,
    Tensor,
    UnsupportedError,
    Value,
    Window,
    fusion,
    ops,
)

from .compiler import Parameter, Source
from .layout import activation_bytes, tile_parameters
from .library import Argument
from .memory import round_up
from .pages import Pool
from .program import Launch, Link
from .workspace import Workspace

_ACTIVATIONS = {None: 0, "silu": 1, "gelu_tanh": 2, "sigmoid": 3}
_ROWWISE: Sequence[type] = (ops.Select, ops.Binary, ops.Binary, ops.Unary, ops.RMSNorm, ops.Rope)


class Lowering:
    def __init__(
        self,
        weights: Mapping[Tensor, NDArray[Any]],
        workspace: Workspace,
        pools: Sequence[Pool],
        kv: KVFormat,
        lanes: int,
        threads: int,
    ) -> None:
        self._weights = weights
        self._workspace = workspace
        self._pools = pools
        self._kv = kv
        self._lanes = lanes
        self._threads = threads

    def angles(self) -> Iterator[Launch]:
        """The launches that must open a program."""
        for rotary, turns in self._workspace.turns.items():
            frequencies = np.array(rotary.frequencies, np.float32)
            args = {"frequencies": frequencies, "turns": turns, "pairs": len(frequencies)}
            yield Launch(Source("angles"), {**args, "magnitude": rotary.magnitude})

    def lower(self, step: fusion.Step, choice: Choice) -> Sequence[Launch]:
        match step:
            case fusion.Projection():
                return [*self._prepare(step), *self._products(step, choice)]
            case fusion.Store():
                return [self._store(step)]
            case fusion.Attend():
                return [self._attend(step, choice)]
            case fusion.Single():
                return [self._single(step.value)]

    def _prepare(self, step: fusion.Projection) -> Iterator[Launch]:
        columns = step.source.width
        for floats in sorted({_takes_floats(weight) for weight in step.weights}):
            kind = {"FLOAT_KIND": 0} if floats else {}
            yield Launch(
                Source.of("prepare", COLUMNS=columns, **kind),
                {
                    "input": self._workspace.values[step.source],
                    "gain": self._weights[step.norm.gain] if step.norm else None,
                    "epsilon": step.norm.epsilon if step.norm else 0,
                    "output": self._workspace.activations[floats],
                    "selected": step.source.selected,
                },
            )

    def _products(self, step: fusion.Projection, choice: Choice) -> Iterator[Launch]:
        values, strips, tokens = self._workspace.values, choice["strips"], choice.get("tokens", 1)
        token_bytes = max(activation_bytes(_takes_floats(w), w.columns) for w in step.weights)
        panel_bytes = strips * self._lanes * max(weight.row_bytes for weight in step.weights)
        panels = sum(p.output.width for p in step.products) // (strips * self._lanes)
        # A task should be large enough to hide its overhead, yet leave several for each thread.
        task_panels = min(
            choice.get("task_kib", 64) * 1024 // panel_bytes, panels // (8 * self._threads)
        )
        shared = {
            "selected": step.source.selected,
            "task_panels": max(task_panels, 1),
            "task_tokens": round_up(choice.get("block_kib", 0) * 1024 // token_bytes + 1, tokens),
            "prefetch": choice.get("prefetch", 1024),
        }

        def matmul(linear: ops.Linear, output: Value, link: Link, **epilogue: Argument) -> Launch:
            weight = linear.weight
            shape = {"COLUMNS": weight.columns, "STRIPS": strips, "TOKENS": tokens}
            args = {
                "weights": self._weights[weight],
                "input": self._workspace.activations[_takes_floats(weight)],
                "bias": self._weights[linear.bias] if linear.bias else None,
                "output": values[output],
                "width": output.width,
            }
            source = Source.of("matmul", **shape, **tile_parameters(weight.format))
            return Launch(source, {**args, **shared, **epilogue}, link)

        for index, product in enumerate(step.products):
            link, output = Link.SAME_PHASE if index else Link.NEW_PHASE, product.output
            residual = values[product.residual] if product.residual else None
            if product.gate:
                gate, function = product.gate
                yield matmul(gate, output, link, activation=_ACTIVATIONS[function])
                yield matmul(
                    product.linear,
                    output,
                    Link.SAME_TASKS,
                    factor=values[output],
                    residual=residual,
                )
            else:
                yield matmul(product.linear, output, link, residual=residual)

    def _store(self, step: fusion.Store) -> Launch:
        values = self._workspace.values
        parameters, args = self._paging(step.cache, step.rotary)
        args |= {"keys": values[step.keys], "values": values[step.values]}
        return Launch(Source.of("store", **parameters), args)

    def _attend(self, step: fusion.Attend, choice: Choice) -> Launch:
        cache, values = step.op.cache, self._workspace.values
        parameters, args = self._paging(cache, step.rotary)
        share, rows = step.queries.width // (cache.heads * cache.key_dim), choice.get("rows", 1)
        parameters |= {
            "SHARE": share,
            "ROWS": rows,
            "QUERIES": choice["queries"],
            "VECTORS": choice["vectors"],
        }
        tasks = choice.get("tasks_a_thread", 8) * self._threads if self._threads > 1 else 1
        args |= {
            "queries": values[step.queries],
            "output": values[step.output],
            "merges": self._workspace.merges(tasks, rows * share, cache.value_dim),
            "scale": step.op.scale,
            "window": cache.retention.tokens if isinstance(cache.retention, Window) else 2**62,
            "wanted_tasks": tasks,
            "prefetch": choice.get("prefetch", 1),
        }
        return Launch(Source.of("attention", **parameters), args)

    def _paging(
        self, cache: KVCache, rotary: Rotary | None
    ) -> tuple[dict[str, Parameter], dict[str, Argument]]:
        group = next(index for index, pool in enumerate(self._pools) if cache in pool.offsets)
        parameters: dict[str, Parameter] = {
            "PAGE": PAGE_ENTRIES,
            "HEADS": cache.heads,
            "KEY_DIM": cache.key_dim,
            "VALUE_DIM": cache.value_dim,
            "VALUE_BITS": self._kv.value_bits,
            "PAIRS": len(rotary.frequencies) if rotary else 0,
            "ADJACENT": bool(rotary and rotary.adjacent),
        }
        turns = self._workspace.turns[rotary] if rotary else None
        return parameters, {
            "turns": turns,
            "group": group,
            "offset": self._pools[group].offsets[cache],
        }

    def _single(self, value: Value) -> Launch:
        op, values = value.op, self._workspace.values
        args: dict[str, Argument] = {"output": values[value]}
        if isinstance(op, ops.Embed):
            args |= {"table": self._weights[op.table], "columns": value.width}
            return Launch(Source.of("embed", **tile_parameters(op.table.format)), args)
        if type(op) not in _ROWWISE:
            raise UnsupportedError(f"the cpu backend has no kernel for {type(op).__name__}")
        args |= {"op": _ROWWISE.index(type(op)), "width": value.width, "selected": value.selected}
        args |= zip(("input", "other"), (values[source] for source in value.inputs), strict=False)
        match op:
            case ops.Unary(function):
                args["activation"] = _ACTIVATIONS[function]
            case ops.RMSNorm(gain, epsilon):
                args |= {"other": self._weights[gain], "head": gain.columns, "epsilon": epsilon}
            case ops.Rope(rotary):
                args |= {"other": self._workspace.turns[rotary], "head": rotary.head_dim}
                args |= {"pairs": len(rotary.frequencies), "adjacent": rotary.adjacent}
        return Launch(Source("rowwise"), args)


def _takes_floats(weight: Tensor) -> bool:
    return isinstance(weight.format, FloatFormat)
