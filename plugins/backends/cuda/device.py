"""An NVIDIA GPU, as a device."""

from contextlib import ExitStack
from functools import lru_cache, partial

from magnitude.api import (
    Device,
    DeviceWeights,
    Footprint,
    Graph,
    KVFormat,
    State,
    digest,
    usable_cores,
)
from magnitude.api.gpu import GpuWeights

from .bandwidth import measure_bandwidth
from .driver import Gpu
from .executor import CudaExecutor, CudaModel, fixed_sizes
from .expert_cache import ExpertCache, overflow_bytes, slot_bytes
from .layout import state_bytes
from .library import Library
from .program import MAX_ROWS, CudaPrograms
from .trials import Kernels
from .weights import load_weights, weight_sizes

DRIVER_BYTES = 768 << 20
"""Allowed for the context, kernels, recorded graphs and partly used slabs."""


class CudaDevice(Device):
    capabilities = CudaExecutor.capabilities

    def __init__(self, gpu: Gpu, threads: int | None) -> None:
        self.name = gpu.name
        self.threads = threads or usable_cores()
        self._gpu = gpu
        self._library = Library(gpu, self.threads)
        self._programs = lru_cache(6)(lambda graph, kv: CudaPrograms(graph, gpu.chip, kv))

    def available_memory(self) -> int:
        self._gpu.enter()
        return self._gpu.memory()[0]

    def footprint(self, graph: Graph, kv: KVFormat) -> Footprint:
        programs = self._programs(graph, kv)
        return Footprint(
            weights=sum(weight_sizes(graph).values()) + overflow_bytes(graph),
            workspace=sum(fixed_sizes(programs).values()) + DRIVER_BYTES,
            pages=[(group.retention, group.page_bytes) for group in programs.groups],
            max_rows=MAX_ROWS,
        )

    def state_bytes(self, state: State, kv: KVFormat) -> int:
        return state_bytes(state, kv)

    def slot_bytes(self, graph: Graph) -> int:
        return slot_bytes(graph)

    def load(self, graph: Graph) -> DeviceWeights:
        return self.load_offloaded(graph, 0)

    def load_offloaded(self, graph: Graph, slots: int) -> DeviceWeights:
        gpu, library = self._gpu, self._library
        gpu.enter()
        with ExitStack() as resources:
            expert_cache = ExpertCache(graph, slots, gpu, resources) if graph.offloaded else None
            whole, weights = load_weights(graph, gpu, library, min(self.threads, 8), expert_cache)
            resources.callback(gpu.free, whole)
            if expert_cache:
                resources.callback(expert_cache.forget_counts)
            model = CudaModel(gpu, library, weights, expert_cache)
            kernels = Kernels(graph, model, resources.pop_all())
        identity = digest(gpu.name, gpu.chip, gpu.driver_version, gpu.compiler.identity)
        return GpuWeights(graph, kernels, partial(self._programs, graph), identity)

    def measure_bandwidth(self) -> float:
        self._gpu.enter()
        return measure_bandwidth(self._gpu, self._library)
