"""Offers a model's kernels for tuning, on its own weights."""

import time
from array import array
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial

import numpy as np
from attrs import frozen

from magnitude.api import (
    PAGE_ENTRIES,
    Choice,
    Floats,
    Graph,
    KVCache,
    KVFormat,
    PageTable,
    Span,
    Trial,
    Tunable,
    Value,
    fusion,
    ops,
)

from .batch import encode_batch
from .machine import Machine
from .pages import Pool, head_page_bytes
from .parameters import Workload, signature, space
from .program import Launch, Program
from .workspace import Workspace

Tuned = fusion.Projection | fusion.Attend
# Decoding reads from memory, so a trial must read much more than the processor's caches hold.
DECODE_BYTES = 128 << 20
PREFILL_ROWS = 192
PREFILL_WEIGHTS = 16 << 20
DEPTH = 2048
_TABLE = PageTable(range(DEPTH // PAGE_ENTRIES))


def tunables(graph: Graph, machine: Machine, kv: KVFormat, memory: int) -> list[Tunable]:
    alike: dict[tuple[Workload, object], list[Tuned]] = defaultdict(list)
    for step in fusion.fuse(graph):
        if isinstance(step, Tuned):
            alike["decode", signature(step)].append(step)
            if not step.reads[0].selected:
                alike["prefill", signature(step)].append(step)
    return [
        Tunable(
            name=f"{workload} {_describe(steps[0], kv)}",
            key=machine.tuning_key(steps[0], workload, kv),
            workload=workload,
            parameters=space(steps[0], workload, machine.isa),
            tolerance=1e-3,
            bench=partial(_bench, steps, workload, machine, kv, memory),
        )
        for (workload, _), steps in alike.items()
    ]


def _describe(step: Tuned, kv: KVFormat) -> str:
    if isinstance(step, fusion.Attend):
        return f"attention {kv.name}, heads of {step.op.cache.key_dim}"
    formats = "+".join(dict.fromkeys(weight.format.name for weight in step.weights))
    return f"matmul {formats} {sum(weight.rows for weight in step.weights)}x{step.source.width}"


@frozen
class _Trial:
    program: Program
    batch: "array[int]"
    outputs: Sequence[Floats]
    share: float
    """Of the model's steps of this kind, how many the program runs."""

    def seconds(self) -> float:
        for output in self.outputs:
            output.fill(0)  # so that a kernel that skips some cannot pass on an earlier result
        start = time.perf_counter()
        self.program.run(self.batch)
        return (time.perf_counter() - start) / self.share

    def result(self) -> Floats:
        return np.concatenate([output.ravel() for output in self.outputs])


@contextmanager
def _bench(
    every: Sequence[Tuned], workload: Workload, machine: Machine, kv: KVFormat, memory: int
) -> Iterator[Callable[[Choice], Trial]]:
    """Runs some of `every` one after another, all on the first one's buffers."""
    first, rows = every[0], 1 if workload == "decode" else PREFILL_ROWS
    if isinstance(first, fusion.Attend):
        layer_bytes = first.op.cache.heads * head_page_bytes(first.op.cache, kv) * len(_TABLE.pages)
        count = min(DECODE_BYTES, memory) // layer_bytes if rows == 1 else 1
    elif rows == 1:
        count = DECODE_BYTES // sum(weight.nbytes for weight in first.weights)
    else:
        count = PREFILL_WEIGHTS // sum(weight.rows * weight.columns for weight in first.weights)
    steps = every[: max(count, 1)]
    caches = list(dict.fromkeys(s.op.cache for s in steps if isinstance(s, fusion.Attend)))
    pools = [_filled_pool(caches, machine, kv)] if caches else []
    workspace = _random_workspace(steps, first, rows)
    buffers = [workspace.values[value] for value in first.reads + first.writes]
    outputs = [workspace.values[value][:rows] for value in first.writes]
    lowering = machine.lowering(workspace, pools, kv)
    span = Span([0] * rows, DEPTH - rows, int(rows == 1), [_TABLE] * len(pools))
    batch = encode_batch([span], pools, token_limit=1)
    if angles := list(lowering.angles()):
        machine.program(angles).run(batch)

    def compile_trial(choice: Choice) -> Trial:
        launches: list[Launch] = []
        for step in steps:
            workspace.values |= zip(step.reads + step.writes, buffers, strict=True)
            launches += lowering.lower(step, choice)
        return _Trial(machine.program(launches), batch, outputs, len(steps) / len(every))

    yield compile_trial


def _random_workspace(steps: Sequence[fusion.Step], first: fusion.Step, rows: int) -> Workspace:
    workspace = Workspace(steps, keep=())
    random = np.random.default_rng(0)
    for value in first.reads:
        random.standard_normal(dtype=np.float32, out=workspace.values[value][:rows])
    return workspace


def _filled_pool(caches: Sequence[KVCache], machine: Machine, kv: KVFormat) -> Pool:
    shape = caches[0]
    keys = Value(ops.Op(), (), (shape.heads, shape.key_dim))
    values = Value(ops.Op(), (), (shape.heads, shape.value_dim))
    stores = [fusion.Store(keys, None, values, cache) for cache in caches]
    pool = Pool(shape.retention, caches, kv)
    lowering = machine.lowering(_random_workspace(stores, stores[0], PAGE_ENTRIES), [pool], kv)
    for page in _TABLE.pages:
        pool.commit(page)
    program = machine.program([launch for step in stores for launch in lowering.lower(step, {})])
    program.run(encode_batch([Span([0] * PAGE_ENTRIES, 0, 0, [_TABLE])], [pool], token_limit=1))
    for page in _TABLE.pages[1:]:
        pool.copy(0, page)
    return pool
