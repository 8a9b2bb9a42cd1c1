"""An NVIDIA GPU, as a device."""

import weakref
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from functools import lru_cache, partial

from magnitude.api import (
    Choice,
    Footprint,
    Graph,
    KVFormat,
    Plan,
    State,
    Tunable,
    digest,
    usable_cores,
)

from .bandwidth import measure_bandwidth
from .driver import Gpu
from .layout import state_bytes
from .library import Library
from .plan import CudaPlan, Machine, StreamingCudaPlan, fixed_sizes
from .program import MAX_ROWS, Programs, tuning_key
from .streaming import Stream, overflow_bytes, slot_bytes
from .trials import Trials
from .weights import load_weights, weight_sizes

DRIVER_BYTES = 768 << 20
"""Allowed for the context, kernels, recorded graphs and partly used slabs."""


class CudaDevice:
    runs_segments = True
    kv_formats = (KVFormat("k8v4", 8, 4), KVFormat("k8v8", 8, 8), KVFormat("f16", 16, 16))

    def __init__(self, gpu: Gpu, threads: int | None) -> None:
        self.name = gpu.name
        self.threads = threads or usable_cores()
        self._gpu = gpu
        self._library = Library(gpu, self.threads)
        self._programs = lru_cache(6)(lambda graph, kv: Programs(graph, gpu.chip, kv))

    def available_memory(self) -> int:
        self._gpu.enter()
        return self._gpu.memory()[0]

    def footprint(self, graph: Graph, kv: KVFormat) -> Footprint:
        programs = self._programs(graph, kv)
        return Footprint(
            weights=sum(weight_sizes(graph).values()) + overflow_bytes(graph),
            workspace=sum(fixed_sizes(graph, programs).values()) + DRIVER_BYTES,
            pages=[(group.retention, group.page_bytes) for group in programs.groups],
            max_rows=MAX_ROWS,
        )

    def state_bytes(self, state: State, kv: KVFormat) -> int:
        return state_bytes(state, kv)

    def slot_bytes(self, graph: Graph) -> int:
        return slot_bytes(graph)

    def load(self, graph: Graph) -> "CudaWeights":
        return self.load_streaming(graph, 0)

    def load_streaming(self, graph: Graph, slots: int) -> "CudaWeights":
        gpu, library = self._gpu, self._library
        gpu.enter()
        with ExitStack() as resources:
            stream = Stream(graph, slots, gpu, resources) if graph.streamed else None
            whole, weights = load_weights(graph, gpu, library, min(self.threads, 8), stream)
            resources.callback(gpu.free, whole)
            if stream:
                resources.callback(stream.forget_counts)
            machine = Machine(gpu, library, weights, stream)
            return CudaWeights(graph, machine, resources.pop_all(), partial(self._programs, graph))

    def measure_bandwidth(self) -> float:
        self._gpu.enter()
        return measure_bandwidth(self._gpu, self._library)


class CudaWeights:
    def __init__(
        self,
        graph: Graph,
        machine: Machine,
        resources: ExitStack,
        programs: Callable[[KVFormat], Programs],
    ) -> None:
        self._graph, self._machine, self._programs = graph, machine, programs
        gpu = machine.gpu
        # Plans hold the machine too. A load that fails half way closes nothing, but drops them all.
        self._free = weakref.finalize(machine, _free, gpu, resources)
        self._free.atexit = False
        self._identity = digest(gpu.name, gpu.chip, gpu.driver_version, gpu.compiler.identity)
        self._trials: Trials | None = None

    def tunables(self, kv: KVFormat, memory: int) -> Sequence[Tunable]:
        self._end_trials()
        self._trials = Trials(self._graph, self._programs(kv), self._machine, memory)
        return self._trials.tunables(self._identity)

    def plan(self, kv: KVFormat, choices: Mapping[str, Choice]) -> Plan:
        self._end_trials()
        programs = self._programs(kv)
        sources = {launch.source for program in programs.all for launch in program.defaults}
        keys = {source: tuning_key(self._identity, source) for source in sources}
        chosen = {source: choices[key] for source, key in keys.items() if key in choices}
        kind = StreamingCudaPlan if self._machine.stream else CudaPlan
        return kind(self._graph, programs, self._machine, chosen)

    def close(self) -> None:
        self._end_trials()
        self._free()

    def _end_trials(self) -> None:
        if self._trials:
            self._trials.close()


def _free(gpu: Gpu, resources: ExitStack) -> None:
    gpu.enter()
    resources.close()
