"""Made-up models, whose footprint and speed on a device stand for those of real ones. Timing them
on the default kernels gives the device's `Rates`."""

import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager
from functools import cache
from statistics import median

import numpy as np
from attrs import evolve, frozen

from magnitude.catalog.graph_shape import shape_of
from magnitude.errors import InsufficientMemoryError, UnsupportedError
from magnitude.graph.blocks import expert_mlp, gated_mlp
from magnitude.graph.builder import attention, cache_write, embed, linear, rms_norm, rope
from magnitude.graph.graph import Graph
from magnitude.graph.primitives import gather, top_k
from magnitude.graph.rotary import Rotary
from magnitude.graph.state import PAGE_ENTRIES, KVCache
from magnitude.graph.value import Value
from magnitude.interfaces.backend import Device, KVFormat
from magnitude.interfaces.executor import Executor, PageTable, Span
from magnitude.interfaces.registry import installed
from magnitude.loader.memory_budget import longest_context
from magnitude.loader.placement.speed.rates import Rates, Work
from magnitude.utils.log import progress
from magnitude.weights.formats import Bytes, Encoder
from magnitude.weights.tensor import Tensor

MEASURING = "Measuring this computer's speed"
SEQUENCES = 8
_ROUNDS = 5
_SAMPLE_SECONDS = 0.05
_PREFILL_SECONDS = 0.15
_DEPTH_A_LAYER = 2048
_NARROW_LAYERS = 64
_HEAD = 256
_ROTARY = Rotary(_HEAD, tuple(0.8**pair for pair in range(_HEAD // 2)))
_QUERIES_A_KEY = 8
_DISTINCT_ROWS = 16


@frozen
class Probe:
    """A plain decoder. The wide one spends its time on weights, the narrow one between kernels."""

    width: int
    distinct_layers: int
    """Later layers use the same weights again, by when no cache still holds them."""

    def graph(self, layers: int, vocabulary: int = 1024) -> Graph:
        width, keys = self.width, _HEAD * max(self.width // _HEAD // _QUERIES_A_KEY, 1)
        sizes = [(width, width), (keys, width), (keys, width), (width, width)]
        sizes += [(3 * width, width), (3 * width, width), (width, 3 * width)]
        weights = [[_matrix(*size) for size in sizes] for _ in range(self.distinct_layers)]
        table = _matrix(vocabulary, width)
        x = embed(table)
        for index in range(layers):
            query, key, value, output, gate, up, down = weights[index % len(weights)]
            normed = _norm(x, width)
            queries, own = (rope(_norm(linear(normed, w), _HEAD), _ROTARY) for w in (query, key))
            written = cache_write(own, linear(normed, value), KVCache(keys // _HEAD, _HEAD, _HEAD))
            x = x + linear(attention(queries, written), output)
            x = x + gated_mlp(_norm(x, width), gate, up, down, "silu")
        return Graph({"logits": linear(_norm(x, width), table)}, 2**20)


WIDE = Probe(width=4096, distinct_layers=8)
NARROW = Probe(width=1024, distinct_layers=64)


def _routed_graph() -> Graph:
    """A model of little but experts, for timing how fast a device fetches them."""
    width, hidden, experts, chosen = 2048, 512, 16, 8
    table = _matrix(1024, width)
    x = embed(table)
    for _ in range(8):
        normed = _norm(x, width)
        scores = linear(normed, _matrix(experts, width))
        best = top_k(scores, chosen)
        gate, up = (_matrix(experts, hidden, width) for _ in range(2))
        matrices = gate, up, _matrix(experts, width, hidden)
        x = x + expert_mlp(normed, best, gather(scores, best), matrices, "silu")
    return Graph({"logits": linear(_norm(x, width), table)}, 2**20)


def _norm(x: Value, size: int) -> Value:
    return rms_norm(x, size, 1e-6)


def _matrix(*shape: int) -> Tensor:
    def read(start: int, stop: int) -> Bytes:
        return _encoded_rows(encoder, columns)[np.arange(start, stop) % _DISTINCT_ROWS]

    columns = shape[-1]
    encoder = _smallest_encoder(columns)
    return Tensor("probe", shape, encoder.format, read)


@cache
def _encoded_rows(encoder: Encoder, columns: int) -> Bytes:
    values = np.random.default_rng(0).normal(0, columns**-0.5, (_DISTINCT_ROWS, columns))
    return encoder.encode(values.astype(np.float32))


def _smallest_encoder(columns: int) -> Encoder:
    """The encoder with the fewest bits. Most models that people run have about as few."""
    encoders = [e for r in installed().recipes.values() if (e := r.choose(columns, False))]
    if not encoders:
        raise UnsupportedError("no installed plugin quantizes weights, which estimates need")
    return min(encoders, key=lambda encoder: encoder.format.block_bytes / encoder.format.block)


@frozen(kw_only=True)
class Timings:
    """Seconds for a step or, in prefill, for a token. Pairs are of the wide and narrow probes."""

    bandwidth: float
    depth: int
    decode: tuple[float, float]
    deep_decode: float
    batched_decode: float
    prefill: tuple[float, float]
    deep_prefill: float


def measure_rates(device: Device, kv: KVFormat, memory: int) -> Rates:
    """Times the probes, in up to `memory` bytes."""
    bandwidth = device.measure_bandwidth()
    # A fast device needs long steps, or the cost of starting one would count for too much.
    layers = min(max(round(bandwidth / 25e9), 6), 32)
    graphs = WIDE.graph(layers), NARROW.graph(_NARROW_LAYERS)
    depth = layers * _DEPTH_A_LAYER
    wide, narrow = (device.footprint(graph, kv) for graph in graphs)
    left = memory - narrow.weights - narrow.workspace
    if longest_context(wide, 2**20, left) < depth + 2 * wide.max_rows:
        raise InsufficientMemoryError("too little memory is free to measure this computer's speed")
    with _running(device, graphs[0], kv, depth) as one, _running(device, graphs[1], kv, 0) as other:
        timings = _time(one, other, depth, bandwidth)
    return rates_from(timings, *(work_of(graph, kv) for graph in graphs))


def measure_fetching(device: Device, kv: KVFormat, rates: Rates) -> float:
    """The seconds that a byte of missed experts costs. With no slots, each chosen one is missed."""
    graph = _routed_graph().with_offloading()
    with (
        progress("Measuring how fast experts are fetched", 1) as advance,
        closing(device.load_offloaded(graph, 0)) as weights,
        closing(weights.compile(kv, {})) as executor,
    ):
        seconds = median(_seconds(executor, [Span([1], 0, 1, [])]) for _ in range(_ROUNDS))
        advance(1)
    work = work_of(graph, kv)
    fetched = work.bytes_of(work.shape.step_expert_parameters)
    return max(seconds - rates.decode_seconds(work, 0), 0) / fetched


def overflow_of(device: Device, kv: KVFormat) -> list[int]:
    """See `DeviceProfile.expert_overflow`."""
    graph = _routed_graph().with_offloading()
    layers = {*graph.offloaded.values()}
    expert, count = next((each.stored_bytes, each.count) for each in layers)
    others = sum(tensor.nbytes for tensor in graph.tensors if tensor not in graph.offloaded)
    overflow = device.footprint(graph, kv).weights - others
    return [
        round(overflow / expert / count),
        len(layers) - round(device.slot_bytes(graph) / expert),
    ]


def work_of(graph: Graph, kv: KVFormat) -> Work:
    weights = sum(tensor.nbytes for tensor in graph.tensors)
    # A probe's layers may share their weights, which a step then reads again for each.
    shape = shape_of(graph)
    parameters = shape.token_multiplies + shape.output_multiplies
    step_bytes = parameters * weights / shape.parameters
    return Work(
        shape=evolve(shape, step_parameters=parameters),
        weight_bytes=weights,
        step_bytes=step_bytes,
        kv=kv,
    )


def rates_from(timings: Timings, wide: Work, narrow: Work) -> Rates:
    kernels = wide.shape.kernels, narrow.shape.kernels
    parameter, kernel = _split(timings.decode, (wide.multiplies, narrow.multiplies), kernels)
    token_multiplies = wide.shape.token_multiplies, narrow.shape.token_multiplies
    prefill_multiply, prefill_kernel = _split(timings.prefill, token_multiplies, kernels)
    bandwidth = max(timings.bandwidth, wide.bytes_of(1) / parameter)
    attending = (
        timings.deep_decode - timings.decode[0] - wide.state_bytes(timings.depth) / bandwidth
    )
    attention = wide.attention_multiplies(timings.depth)
    batching = timings.batched_decode - timings.decode[0]
    return Rates(
        bandwidth=bandwidth,
        parameter=max(parameter - wide.bytes_of(1) / bandwidth, 0),
        further_multiply=max(batching, 0) / (SEQUENCES - 1) / wide.multiplies,
        kernel=kernel,
        attention_multiply=max(attending, 0) / attention,
        prefill_multiply=prefill_multiply,
        prefill_kernel=prefill_kernel,
        prefill_attention_multiply=max(timings.deep_prefill - timings.prefill[0], 0) / attention,
    )


def _split(
    seconds: tuple[float, float], multiplies: tuple[int, int], kernels: tuple[int, int]
) -> tuple[float, float]:
    """The seconds for a multiply and for a kernel that explain both probes, neither below 0."""
    wide, narrow = (total / count for total, count in zip(seconds, multiplies, strict=True))
    few, many = (number / count for number, count in zip(kernels, multiplies, strict=True))
    # Noise must not leave the wide probe's multiplies with next to nothing.
    kernel = min(max((narrow - wide) / (many - few), 0), wide / few / 2)
    return wide - kernel * few, kernel


@contextmanager
def _running(device: Device, graph: Graph, kv: KVFormat, depth: int) -> Iterator[Executor]:
    """An executor whose cache holds zeros, for `depth` tokens and a step more."""
    with ExitStack() as stack:
        weights = stack.enter_context(closing(device.load(graph)))
        executor = stack.enter_context(closing(weights.compile(kv, {})))
        (pool,) = executor.pools
        zeros = bytes(pool.page_bytes)
        for page in range((depth + executor.max_rows) // PAGE_ENTRIES + SEQUENCES):
            pool.commit(page)
            pool.copy(0, page) if page else pool.write(0, zeros)
        yield executor


def _time(wide: Executor, narrow: Executor, depth: int, bandwidth: float) -> Timings:
    rows = min(PAGE_ENTRIES, wide.max_rows)
    _seconds(wide, [_span(rows)])
    while 2 * rows <= wide.max_rows and _seconds(wide, [_span(rows)]) < _PREFILL_SECONDS:
        rows *= 2
    steps: Mapping[str, tuple[Executor, Sequence[Span]]] = {
        "wide": (wide, [_span(1)]),
        "narrow": (narrow, [_span(1)]),
        "deep": (wide, [_span(1, depth)]),
        "batched": (wide, [_span(1, first_page=page) for page in range(SEQUENCES)]),
        "wide prefill": (wide, [_span(rows)]),
        "narrow prefill": (narrow, [_span(rows)]),
        "deep prefill": (wide, [_span(rows, depth)]),
    }
    samples: dict[str, list[float]] = {name: [] for name in steps}
    with progress(MEASURING, _ROUNDS) as advance:
        for _ in range(_ROUNDS):  # In turns, so that what other programs do falls on all alike.
            for name, step in steps.items():
                samples[name].append(_seconds(*step))
            advance(1)
    found = {name: median(seconds) for name, seconds in samples.items()}
    return Timings(
        bandwidth=bandwidth,
        depth=depth,
        decode=(found["wide"], found["narrow"]),
        deep_decode=found["deep"],
        batched_decode=found["batched"],
        prefill=(found["wide prefill"] / rows, found["narrow prefill"] / rows),
        deep_prefill=found["deep prefill"] / rows,
    )


def _span(rows: int, depth: int = 0, first_page: int = 0) -> Span:
    pages = tuple(range(first_page, first_page + (depth + rows - 1) // PAGE_ENTRIES + 1))
    return Span([1] * rows, depth, 1, [PageTable(pages)])


def _seconds(executor: Executor, spans: Sequence[Span]) -> float:
    samples: list[float] = []
    while sum(samples) < _SAMPLE_SECONDS:
        started = time.perf_counter()
        executor.run(spans)
        samples.append(time.perf_counter() - started)
    return median(samples)
