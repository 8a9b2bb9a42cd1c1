"""A model on one device. If it is too large, its experts are fetched as they are chosen."""

from collections.abc import Callable
from functools import cache, partial

from attrs import evolve

from magnitude.errors import InsufficientMemoryError
from magnitude.graph.graph import Graph
from magnitude.interfaces.backend import Backend, Device, Footprint, KVFormat
from magnitude.loader.memory_budget import (
    DEFAULT_SHARE,
    SHORTEST_CONTEXT,
    USEFUL_CONTEXT,
    Fit,
    fit,
    longest_context,
    memory_limit,
    needed_bytes,
)
from magnitude.loader.options import EngineOptions
from magnitude.loader.placement.site import Placement
from magnitude.utils.system import available_memory

STATE_SHARE = 0.25
"""Of the memory that experts could have, the most that a default context takes from them."""


def expert_slots(
    whole: Footprint, bare: Footprint, slot: int, longest: int, context: int | None, limit: int
) -> int | None:
    """For each layer, or None if streaming gains nothing. `bare` has no slot, and `slot` is the
    bytes of one in every layer."""
    fixed = bare.weights + bare.workspace
    spared = fixed + int(STATE_SHARE * (limit - fixed))
    affordable = longest_context(bare, min(longest, USEFUL_CONTEXT), spared)
    context = context or max(affordable, min(SHORTEST_CONTEXT, longest))
    if needed_bytes(whole, context) <= limit or whole.weights <= bare.weights:
        return None
    return max(limit - needed_bytes(bare, context), 0) // slot


class OneDevice:
    def __init__(
        self, backend: Backend, device: Device, options: EngineOptions, index: int = 0
    ) -> None:
        self.backend, self.device = backend.name, device
        self._hardware, self._index = backend.hardware, index
        self.name, self.threads, self.kv_formats = device.name, device.threads, device.kv_formats
        self._available = device.available_memory()
        self.limit = memory_limit(options, self._available)
        self.limits = [self.limit]
        self.measure_bandwidth = device.measure_bandwidth

    def has_room(self, graph: Graph, kv: KVFormat, context: int) -> bool:
        return needed_bytes(self.device.footprint(graph, kv), context) <= self.limit

    def place(self, graph: Graph, kv: KVFormat, options: EngineOptions) -> Placement:
        device, settings = self.device, {}
        footprint: Callable[[KVFormat], Footprint] = cache(partial(device.footprint, graph))
        load, streaming = partial(device.load, graph), graph.with_offloading()
        context = min(options.context or USEFUL_CONTEXT, graph.context)
        shortest = min(options.context or SHORTEST_CONTEXT, graph.context)
        if (
            streaming.offloaded
            and device.capabilities.expert_offloading
            and needed_bytes(footprint(kv), context) > self.limit
            # A shorter context is better than a refusal. With neither, the device says why.
            and (needed_bytes(footprint(kv), shortest) > self.limit or self._can_fetch(streaming))
        ):
            bare, slot = device.footprint(streaming, kv), device.slot_bytes(streaming)
            wanted = options.context and context
            slots = expert_slots(footprint(kv), bare, slot, graph.context, wanted, self.limit)
            if slots is not None:
                footprint = partial(_with_slots, device, streaming, slots * slot)
                load = partial(device.load_offloaded, streaming, slots)
                count = max(experts.count for experts in streaming.offloaded.values())
                settings["experts"] = f"{slots} of each layer's {count} experts in memory"

        def fitted(format: KVFormat) -> Fit:
            try:
                return fit(footprint(format), graph.context, options, self._available)
            except InsufficientMemoryError as error:
                if device.capabilities.expert_offloading or not streaming.offloaded:
                    raise
                advice = f"{self.backend} cannot stream experts, but --backend cpu can"
                raise InsufficientMemoryError(f"{error}; {advice}") from None

        return Placement(
            footprint=footprint,
            fit=fitted,
            load=load,
            authors=[type(device)],
            settings=settings,
        )

    def granting(self, options: EngineOptions, context: int, total: int) -> EngineOptions:
        return evolve(options, context=context, memory=total)

    def _can_fetch(self, graph: Graph) -> bool:
        """A processor reads experts from their file, and a GPU from a copy in host memory."""
        if all(each.kind == "cpu" for each in self._hardware()[self._index : self._index + 1]):
            return True
        return (
            sum(tensor.nbytes for tensor in graph.offloaded) <= DEFAULT_SHARE * available_memory()
        )


def _with_slots(device: Device, graph: Graph, size: int, kv: KVFormat) -> Footprint:
    bare = device.footprint(graph, kv)
    return evolve(bare, weights=bare.weights + size)
