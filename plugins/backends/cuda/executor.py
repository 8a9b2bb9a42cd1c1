"""Runs a graph's programs: one CUDA graph a step, recorded when a step of its size first comes."""

import weakref
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from contextlib import ExitStack
from itertools import accumulate
from typing import Any

import numpy as np
from attrs import frozen

from magnitude.api import Bytes, Choice, Floats, Graph, RowSampling, Span
from magnitude.api import gpu as planning

from .driver import Call, Gpu, Handle
from .library import Library
from .lowering.task import CHOSEN
from .pages import Pool
from .program import MAX_ROWS, Program
from .sampling import REPORTED, SUMMARIES, sampling_launches, summaries_bytes
from .source import Launch, Source, round_up
from .streaming import Stream
from .weights import Weight

BATCH_BYTES = planning.BATCH_BYTES
Programs = planning.Programs[Program]


@frozen
class Machine:
    """A GPU with a model's weights on it."""

    gpu: Gpu
    library: Library
    weights: Mapping[Weight, int]
    stream: Stream | None = None


def fixed_sizes(programs: Programs) -> dict[Hashable, int]:
    """All that an executor allocates on the GPU, apart from pages."""
    sizes: dict[Hashable, int] = {
        "batch": BATCH_BYTES,
        "workspace": programs.workspace_bytes,
        CHOSEN: 4 * planning.MAX_SPANS,
        SUMMARIES: summaries_bytes(logits) if (logits := programs.outputs.get("logits")) else 0,
    }
    return {key: round_up(size, 256) for key, size in (*sizes.items(), *programs.all_kept.items())}


class CudaExecutor:
    max_rows = MAX_ROWS
    max_outputs = planning.MAX_SPANS

    def __init__(
        self, graph: Graph, programs: Programs, machine: Machine, choices: Mapping[Source, Choice]
    ) -> None:
        self._programs, self._machine, self._fed = programs, machine, graph.fed
        self._gpu, self._library = gpu, library = machine.gpu, machine.library
        gpu.enter()
        logits = graph.outputs.get("logits")
        self._launches = {program: program.launches(choices) for program in programs.all}
        self._sampling = sampling_launches(logits) if logits else []
        everything = (*self._launches.values(), self._sampling)
        library.load(launch.source for launches in everything for launch in launches)
        self._recorded: dict[tuple[Program, int, int, int | None], Handle] = {}

        with ExitStack() as resources:

            def on_host(size: int) -> Bytes:
                resources.callback(gpu.free_host, memory := gpu.allocate_host(size))
                return memory

            sizes = fixed_sizes(programs)
            resources.callback(gpu.free, whole := gpu.allocate(sum(sizes.values())))
            self._addresses: dict[Hashable, int] = {}
            self._addresses |= machine.weights.items()
            self._addresses |= zip(sizes, accumulate(sizes.values(), initial=whole), strict=False)
            self.pools: list[Pool] = []
            for group in programs.groups:
                resources.callback((pool := Pool(gpu, group, self.pools)).close)
                self.pools.append(pool)
                self._addresses |= {state: pool.address + at for state, at in group.offsets.items()}
            self._outputs = {
                value: on_host(each.kept[value]).view(np.float32).reshape(-1, value.width)
                for each in filter(None, (programs, programs.draft))
                for value in each.outputs.values()
            }
            self._batches = on_host(2 * BATCH_BYTES).reshape(2, -1)
            self._reported = on_host(2 * 4 * planning.MAX_SPANS).view(np.int32).reshape(2, -1)
            self._free = weakref.finalize(self, _free, gpu, self._recorded, resources.pop_all())
            self._free.atexit = False
        vocabulary = logits.width if logits else 0
        writer = planning.BatchWriter(self.pools, MAX_ROWS, graph.token_limit, vocabulary)
        self._steps = planning.Steps(writer)

    @property
    def peak_device_bytes(self) -> int:
        return self._gpu.peak_bytes

    def feed(self, rows: Floats) -> None:
        if not self._fed or len(rows) > MAX_ROWS or rows.shape[1:] != (self._fed.width,):
            raise ValueError("those are not rows of this segment's input")
        self._gpu.enter()
        self._gpu.upload(self._addresses[self._fed], np.ascontiguousarray(rows, np.float32))

    def run(self, spans: Sequence[Span]) -> Mapping[str, Floats]:
        return self._run(self._programs, spans)

    def draft(self, spans: Sequence[Span]) -> Mapping[str, Floats]:
        if not self._programs.draft:
            raise ValueError("the executor's graph has no draft")
        return self._run(self._programs.draft, spans)

    def start(
        self, spans: Sequence[Span], draws: Sequence[RowSampling]
    ) -> Callable[[], Sequence[int]]:
        self._launch(self._programs, spans, draws)
        reported, mark = self._reported[self._steps.turn, : len(draws)], self._gpu.mark()

        def wait() -> Sequence[int]:
            self._gpu.wait(mark)
            tokens: list[int] = reported.tolist()
            return tokens

        return self._steps.started(len(draws), wait)

    def close(self) -> None:
        self.pools, self._outputs = [], {}
        self._free()

    def describe(
        self, body: Program, spans: Sequence[Span], draws: Sequence[RowSampling] | None
    ) -> None:
        """Send a step's batch to the GPU."""
        if not self._free.alive:
            raise ValueError("the executor is closed")
        described = self._steps.describe(spans, body.divisions, draws)
        batch = self._batches[self._steps.turn, : len(described)]
        batch.data[:] = described
        self._gpu.enter()
        self._gpu.upload(self._addresses["batch"], batch)

    def address_of(self, program: Program | None, place: Hashable) -> int:
        if program and place in program.workspace[1]:
            return self._addresses["workspace"] + program.workspace[1][place]
        if place == REPORTED:
            return int(self._reported[self._steps.turn].ctypes.data)
        return self._addresses[place]

    def calls(self, program: Program | None, launches: Iterable[Launch], rows: int) -> list[Call]:
        calls: list[Call] = []
        for launch in launches:
            first_blocks = list(accumulate((blocks(rows) for blocks in launch.jobs), initial=0))
            addresses = (self.address_of(program, each) for each in ("batch", *launch.addresses))
            words = [*addresses, *first_blocks]
            calls.append((self._library[launch.source], launch.source, first_blocks[-1], words))
        return calls

    def _run(self, programs: Programs, spans: Sequence[Span]) -> Mapping[str, Floats]:
        count = self._launch(programs, spans, None)
        tokens, outputs = sum(len(span.tokens) for span in spans), {}
        for name, value in programs.outputs.items():
            outputs[name] = self._outputs[value][: count if value.selected else tokens]
            if len(outputs[name]):
                self._gpu.download(outputs[name], self._addresses[value])
        self._gpu.synchronize()
        return outputs

    def _launch(
        self, programs: Programs, spans: Sequence[Span], draws: Sequence[RowSampling] | None
    ) -> int:
        """Returns the number of outputs."""
        rows = planning.bucket(sum(len(span.tokens) for span in spans))
        body, count = programs.body(rows), sum(span.outputs for span in spans)
        self.describe(body, spans, draws)
        outputs = planning.bucket(count)
        key = body, rows, outputs, self._steps.turn if draws else None
        if key not in self._recorded:
            calls = self.calls(body, self._launches[body], rows)
            if outputs:
                tail = programs.tail(outputs)
                calls += self.calls(tail, self._launches[tail], outputs)
                calls += self.calls(None, self._sampling if draws else (), outputs)
            self._recorded[key] = self._gpu.record(calls)
        self._gpu.replay(self._recorded[key])
        return count


class StreamingCudaPlan(CudaExecutor):
    def expert_counts(self) -> tuple[int, int]:
        assert self._machine.stream
        return self._machine.stream.counts()


def _free(gpu: Gpu, recorded: Mapping[Any, Handle], resources: ExitStack) -> None:
    gpu.enter()
    with resources:
        gpu.synchronize()
        for graph in recorded.values():
            gpu.discard(graph)
