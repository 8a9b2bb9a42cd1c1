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
    KernelCall,
    KVCache,
    KVFormat,
    PageTable,
    Span,
    Tensor,
    Trial,
    Tunable,
    Value,
    digest,
    fusion,
    ops,
)

from . import lowering
from .bandwidth import reading
from .batch import MAX_ROWS, encode_batch
from .model import CpuModel
from .pages import Pool, state_bytes
from .parameters import Space, TunedNode, Workload, signature, space, workload_of
from .program import Launch, Program
from .workspace import Workspace

# Decoding reads from memory, so a trial must read much more than the CPU's caches hold.
DECODE_BYTES = 128 << 20
PREFILL_ROWS = 192
PREFILL_WEIGHTS = 16 << 20
DEPTH = 2048
_TABLE = PageTable(range(DEPTH // PAGE_ENTRIES))


def tunables(graph: Graph, model: CpuModel, kv: KVFormat, memory: int) -> list[Tunable]:
    alike: dict[tuple[Workload, object], list[TunedNode]] = defaultdict(list)
    for node in fusion.fuse(graph):
        if isinstance(node, TunedNode) and not model.offloads(node):
            alike["decode", signature(node)].append(node)
            if not node.reads[0].selected:
                alike["prefill", signature(node)].append(node)
    return [
        Tunable(
            name=f"{workload} {_describe(nodes[0], kv)}",
            key=model.tuning_key(nodes[0], workload, kv),
            workload=workload,
            parameters=space(nodes[0], workload, model.isa),
            tolerance=1e-3,
            bench=partial(_bench, nodes, workload, model, kv, memory),
            compile=partial(_compile, nodes[0], model, kv),
            compilers=model.pool.threads,
            timed_on_cpu=True,
        )
        for (workload, _), nodes in alike.items()
    ]


def kernel_calls(
    nodes: Sequence[fusion.Node], model: CpuModel, kv: KVFormat, rows: int, outputs: int
) -> list[KernelCall]:
    calls, workload = [], workload_of(rows)
    for node in nodes:
        results = [value for value in node.writes if value.width]
        parameters: Space = {}
        if isinstance(node, TunedNode):
            name, key = f"{workload} {_describe(node, kv)}", model.tuning_key(node, workload, kv)
            parameters = space(node, workload, model.isa)
        else:
            name = type(node.value.op if isinstance(node, fusion.Single) else node).__name__
            kind = getattr(node.value.op, "function", "") if isinstance(node, fusion.Single) else ""
            key = digest(model.identity, workload, name, kind, [v.width for v in node.reads])
        caches = [node.op.cache] if isinstance(node, fusion.Attend) else []
        calls.append(
            KernelCall(
                name=name,
                key=key,
                parameters=parameters,
                reads=[*node.reads, *caches],
                writes=[node.cache] if isinstance(node, fusion.Store) else results,
                results=results,
            )
        )
    return calls


def _describe(node: TunedNode, kv: KVFormat) -> str:
    if isinstance(node, fusion.Attend):
        note = " (sensitive layers)" * node.op.cache.sensitive
        return f"attention {kv.name}, heads of {node.op.cache.key_dim}{note}"
    size = sum(_rows_used(node, weight) for weight in node.weights), node.weights[0].columns
    formats = "+".join(dict.fromkeys(weight.format.name for weight in node.weights))
    return f"{'experts' if node.indices else 'matmul'} {formats} {size[0]}x{size[1]}"


def _compile(node: TunedNode, model: CpuModel, kv: KVFormat, choice: Choice) -> None:
    caches = [node.op.cache] if isinstance(node, fusion.Attend) else []
    pools = [Pool(cache.retention, [cache], kv) for cache in caches]
    context = lowering.Context(model, Workspace([node], keep=()), pools, kv)
    model.libraries.load((each.source for each in lowering.lower(context, node, choice)), True)


@frozen
class _Trial:
    program: Program
    batch: "array[int]"
    outputs: Sequence[Floats]
    share: float
    """The share that the program does of a full step's work for nodes of this kind."""
    evict: Program | None
    """Reads other memory, for a decoding trial that is too small to displace itself."""

    def seconds(self) -> float:
        for output in self.outputs:
            output.fill(0)  # so that a kernel that skips some cannot pass on an earlier result
        if self.evict:
            self.evict.run(self.batch)
        start = time.perf_counter()
        self.program.run(self.batch)
        return (time.perf_counter() - start) / self.share

    def result(self) -> Floats:
        return np.concatenate([output.ravel() for output in self.outputs])


@contextmanager
def _bench(
    every: Sequence[TunedNode], workload: Workload, model: CpuModel, kv: KVFormat, memory: int
) -> Iterator[Callable[[Choice], Trial]]:
    """Runs some of `every` one after another, all on the first one's buffers."""
    first, rows = every[0], 1 if workload == "decode" else PREFILL_ROWS
    if rows > 1 and isinstance(first, fusion.Projection) and first.indices:
        rows = MAX_ROWS  # each expert gets few of them, and how few decides the best tile
    if isinstance(first, fusion.Attend):
        layer_bytes = state_bytes(first.op.cache, kv) * len(_TABLE.pages)
        count = min(DECODE_BYTES, memory) // layer_bytes if rows == 1 else 1
    elif rows == 1:
        count = DECODE_BYTES // sum(w.row_bytes * _rows_used(first, w) for w in first.weights)
    else:
        count = PREFILL_WEIGHTS // sum(w.columns * _rows_used(first, w) for w in first.weights)
    nodes = every[: max(count, 1)]
    small = rows == 1 and count > len(every)
    evict = model.program([reading(model.block[:DECODE_BYTES])]) if small else None
    caches = list(dict.fromkeys(s.op.cache for s in nodes if isinstance(s, fusion.Attend)))
    pools = [_filled_pool(caches, model, kv)] if caches else []
    workspace = _random_workspace(nodes, first, rows)
    buffers = [workspace.values[value] for value in first.reads + first.writes]
    outputs = [workspace.values[value][:rows] for value in first.writes]
    context = lowering.Context(model, workspace, pools, kv)
    span = Span([0] * rows, DEPTH - rows, int(rows == 1), [_TABLE] * len(pools))
    batch = encode_batch([span], pools, token_limit=1)
    if angles := list(lowering.angles(context)):
        model.program(angles).run(batch)

    def compile_trial(choice: Choice) -> Trial:
        launches: list[Launch] = []
        for node in nodes:
            workspace.values |= zip(node.reads + node.writes, buffers, strict=True)
            launches += lowering.lower(context, node, choice)
        share = len(nodes) / len(every) * (1 if rows == 1 else rows / MAX_ROWS)
        return _Trial(model.program(launches), batch, outputs, share, evict)

    yield compile_trial


def _rows_used(node: fusion.Projection, weight: Tensor) -> int:
    return weight.shape[-2] * node.matmuls[0].linear.slots


def _random_workspace(nodes: Sequence[fusion.Node], first: fusion.Node, rows: int) -> Workspace:
    workspace = Workspace(nodes, keep=())
    random = np.random.default_rng(0)
    for value in first.reads:
        random.standard_normal(dtype=np.float32, out=workspace.values[value][:rows])
    if isinstance(first, fusion.Projection) and first.indices:
        chosen = workspace.values[first.indices][:rows]
        chosen[:] = random.integers(0, first.weights[0].shape[0], chosen.shape)
    if isinstance(first, fusion.Attend) and first.entries:
        workspace.values[first.entries][:rows] = np.arange(first.entries.width)
    return workspace


def _filled_pool(caches: Sequence[KVCache], model: CpuModel, kv: KVFormat) -> Pool:
    shape = caches[0]
    keys = Value(ops.Op(), (), (shape.heads, shape.key_dim))
    values = Value(ops.Op(), (), (shape.heads, shape.value_dim))
    stores = [fusion.Store(keys, None, None if cache.latent else values, cache) for cache in caches]
    pool = Pool(shape.retention, caches, kv)
    workspace = _random_workspace(stores, stores[0], PAGE_ENTRIES)
    context = lowering.Context(model, workspace, [pool], kv)
    for page in _TABLE.pages:
        pool.commit(page)
    program = model.program(
        [launch for node in stores for launch in lowering.lower(context, node, {})]
    )
    program.run(encode_batch([Span([0] * PAGE_ENTRIES, 0, 0, [_TABLE])], [pool], token_limit=1))
    for page in _TABLE.pages[1:]:
        pool.copy(0, page)
    return pool
