"""A Vulkan device, as the engine sees it."""

from functools import cache, lru_cache, partial

from magnitude.api import (
    Device,
    DeviceWeights,
    Footprint,
    Graph,
    KVFormat,
    State,
    UnsupportedError,
    digest,
    notice,
    usable_cores,
)
from magnitude.api.gpu import GpuWeights

from .adapters import Adapter
from .bandwidth import measure_bandwidth
from .chip import Chip
from .compiler import NO_COMPILER, can_provide_kernels, kernels_digest
from .driver import Gpu
from .executor import VulkanExecutor, VulkanModel, fixed_sizes
from .layout import state_bytes
from .library import Library
from .program import VulkanPrograms
from .trials import Kernels
from .weights import load_weights, weight_sizes

DRIVER_BYTES = 256 << 20
"""Allowed for pipelines, recorded commands, staging and partly used slabs."""


@cache
def _opened(adapter: Adapter, chip: Chip) -> tuple[Gpu, Library]:
    """All of a process's models share a device, and its pipelines."""
    if adapter.kind == "cpu":
        notice(f"{adapter.name} is a software device, and much slower than --backend cpu.")
    return (gpu := Gpu(adapter, chip)), Library(gpu)


class VulkanDevice(Device):
    capabilities = VulkanExecutor.capabilities

    def __init__(self, adapter: Adapter, threads: int | None, chip: Chip | None = None) -> None:
        """`chip` may claim less than the device has."""
        if adapter.lacks:
            raise UnsupportedError(f"the driver of {adapter.name} lacks {adapter.lacks}")
        if not can_provide_kernels():
            raise UnsupportedError(NO_COMPILER)
        self.name = adapter.name
        self.threads = threads or usable_cores()
        self._chip = chip = chip or adapter.chip
        self._gpu, self._library = _opened(adapter, chip)
        self._programs = lru_cache(6)(lambda graph, kv: VulkanPrograms(graph, chip, kv))

    def available_memory(self) -> int:
        return self._gpu.adapter.available_memory(self._gpu.taken)

    def footprint(self, graph: Graph, kv: KVFormat) -> Footprint:
        programs = self._programs(graph, kv)
        return Footprint(
            weights=sum(weight_sizes(graph).values()),
            workspace=sum(fixed_sizes(programs).values()) + DRIVER_BYTES,
            pages=[(group.retention, group.page_bytes) for group in programs.groups],
            max_rows=self._chip.max_rows,
        )

    def state_bytes(self, state: State, kv: KVFormat) -> int:
        return state_bytes(state, kv)

    def load(self, graph: Graph) -> DeviceWeights:
        self._gpu.peak_bytes = 0
        blocks, weights = load_weights(graph, self._gpu, self._library, self.threads)
        model = VulkanModel(self._gpu, self._library, weights, self.threads)
        kernels, adapter = Kernels(graph, model, blocks), self._gpu.adapter
        identity = digest(adapter.name, adapter.properties.driver_version, kernels_digest())
        return GpuWeights(graph, kernels, partial(self._programs, graph), identity)

    def measure_bandwidth(self) -> float:
        return measure_bandwidth(self._gpu, self._library)
