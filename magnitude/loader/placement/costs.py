"""The numbers that a model is placed by: what it takes on a device, and how fast devices are.

Loading takes them from a graph on opened devices, and `magnitude models` from a catalog's shape.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Generic

from attrs import frozen

from magnitude.interfaces.backend import Footprint, KVFormat
from magnitude.loader.placement.devices import D, DeviceBudget
from magnitude.loader.placement.speed.profile import DeviceProfile
from magnitude.loader.placement.speed.rates import Rates, Work


@frozen
class Boundaries:
    """Where a model may be cut into pipeline stages, and what that moves."""

    starts: Sequence[int]
    """The layers that a stage can start at."""
    read: Sequence[int]
    """How much of each layer's weights a decode step reads."""
    width: int
    """The most floats that one stage passes to the next for a token."""


class ModelCosts(ABC, Generic[D]):
    """What a model takes on a device."""

    context: int
    """The longest context that the model allows."""
    layer_count: int
    experts: int
    """The experts in a layer, or 0 if none can be offloaded."""
    expert_bytes: int

    @abstractmethod
    def footprint(self, device: D, kv: KVFormat, layers: range | None = None) -> Footprint:
        """The footprint of the whole model, or of the stage that has these layers."""

    @abstractmethod
    def offloaded(self, device: D, kv: KVFormat) -> tuple[Footprint, int]:
        """The footprint with no expert cached, and the bytes of one slot in every layer."""

    @abstractmethod
    def layer_bytes(self, device: D, kv: KVFormat) -> Callable[[int], Sequence[int]]:
        """Gives each layer's weights and state, for a context of so many tokens."""

    @abstractmethod
    def work(self, kv: KVFormat) -> Work: ...

    @property
    @abstractmethod
    def boundaries(self) -> Boundaries: ...


@frozen
class Speeds(Generic[D]):
    """Devices' stored speeds. One that is missing is None, unless it may be measured now."""

    profile_of: Callable[[DeviceBudget[D]], DeviceProfile]
    measure: bool

    def bandwidth(self, budget: DeviceBudget[D]) -> float | None:
        return self.profile_of(budget).bandwidth(self.measure)

    def rates(self, budget: DeviceBudget[D]) -> Rates | None:
        return self.profile_of(budget).rates(self.measure)

    def fetch_seconds(self, budget: DeviceBudget[D]) -> float | None:
        return self.profile_of(budget).fetch_seconds(self.measure)


def stage_io_bytes(footprint: Footprint, width: int) -> int:
    """The bytes of a stage's input and output: a step's rows in float32, twice."""
    return 2 * 4 * footprint.max_rows * width
