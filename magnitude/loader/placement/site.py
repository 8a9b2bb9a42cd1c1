"""What loading needs to know of the device, or the devices, that the options name."""

from collections.abc import Callable, Mapping, Sequence
from typing import Protocol

from attrs import frozen

from magnitude.graph.graph import Graph
from magnitude.interfaces.backend import DeviceWeights, Footprint, KVFormat
from magnitude.loader.memory_budget import Fit
from magnitude.loader.options import EngineOptions


@frozen(kw_only=True)
class Placement:
    footprint: Callable[[KVFormat], Footprint]
    """Over all devices."""
    fit: Callable[[KVFormat], Fit]
    load: Callable[[], DeviceWeights]
    authors: Sequence[object] | None
    """What lays out its pages (see `state_identity`); None if they are not to be stored."""
    settings: Mapping[str, str] = {}
    """For people: `layout` or `experts`, unless the whole model is on one device."""
    alone: bool = False
    """Whether it was planned on separate memories, which one budget cannot share among models."""


class Site(Protocol):
    @property
    def backend(self) -> str: ...

    @property
    def name(self) -> str: ...

    @property
    def threads(self) -> int: ...

    @property
    def kv_formats(self) -> Sequence[KVFormat]: ...

    @property
    def limit(self) -> int:
        """The bytes that models may take, of those that were free when it was opened."""

    @property
    def limits(self) -> Sequence[int]:
        """Each device's part of `limit`, in the order they were named."""

    def has_room(self, graph: Graph, kv: KVFormat, context: int) -> bool:
        """Whether a drafter that is part of `graph` should be kept."""

    def place(self, graph: Graph, kv: KVFormat, options: EngineOptions) -> Placement:
        """`kv` is the largest format that may be used."""

    def granting(self, options: EngineOptions, context: int, total: int) -> EngineOptions:
        """Options with which a model is placed again as it was, in `total` bytes."""

    def measure_bandwidth(self) -> float: ...
