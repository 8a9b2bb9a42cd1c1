"""The devices that share a model, and how `--devices` names them."""

import os
import re
from collections import Counter
from collections.abc import Hashable, Sequence
from typing import Protocol

from attrs import evolve, frozen

from magnitude.errors import OptionError, UnsupportedError
from magnitude.graph.partition import Layers
from magnitude.interfaces.backend import Backend, Device, DeviceWeights, Footprint, KVFormat
from magnitude.interfaces.registry import Registry
from magnitude.loader import selection
from magnitude.loader.memory_budget import memory_limit
from magnitude.loader.options import EngineOptions, parse_size

MAX_DEVICES = 16
_NAMED = re.compile(r"(\w[\w-]*)(?::(\d{1,3}))?(?:\s*=\s*(?:(\d{1,4})|(.*[a-z])))?", re.ASCII)
_bandwidths: dict[Hashable, float] = {}


@frozen
class Needs:
    """What a whole model takes on one device."""

    weights: int
    workspace: int
    max_rows: int
    states: Sequence[int]
    """Each state's part of a page, in the order of `Graph.state_groups`."""


class Member(Protocol):
    @property
    def label(self) -> str:
        """As the user named it."""

    @property
    def name(self) -> str: ...

    @property
    def threads(self) -> int: ...

    @property
    def limit(self) -> int: ...

    @property
    def kv_formats(self) -> Sequence[KVFormat]: ...

    @property
    def layers(self) -> int | None:
        """How many the user gave it."""

    @property
    def author(self) -> object | None:
        """What lays out its pages, if that is in this process."""

    def bandwidth(self) -> float: ...

    def needs(self, model: Layers, kv: KVFormat) -> Needs: ...

    def footprint(self, model: Layers, layers: range, kv: KVFormat) -> Footprint: ...

    def load(self, model: Layers, layers: range) -> DeviceWeights: ...


class Local:
    def __init__(
        self, label: str, device: Device, which: Hashable, limit: int, layers: int | None = None
    ) -> None:
        if not device.capabilities.inputs:
            raise UnsupportedError(f"{label} cannot run a part of a model")
        self.label, self.limit, self.layers, self.author = label, limit, layers, type(device)
        self.name, self.threads, self.kv_formats = device.name, device.threads, device.kv_formats
        self._device, self._which = device, (which, device.threads)

    def bandwidth(self) -> float:
        """Measured once, so that a model is laid out in the same way each time it loads."""
        if self._which not in _bandwidths:
            _bandwidths[self._which] = self._device.measure_bandwidth()
        return _bandwidths[self._which]

    def needs(self, model: Layers, kv: KVFormat) -> Needs:
        whole = self._device.footprint(model.graph, kv)
        states = [state for group in model.graph.state_groups.values() for state in group]
        sizes = [self._device.state_bytes(state, kv) for state in states]
        return Needs(whole.weights, whole.workspace, whole.max_rows, sizes)

    def footprint(self, model: Layers, layers: range, kv: KVFormat) -> Footprint:
        return self._device.footprint(model.stage(layers), kv)

    def load(self, model: Layers, layers: range) -> DeviceWeights:
        return self._device.load(model.stage(layers))


@frozen
class Named:
    label: str
    backend: str
    index: int
    layers: int | None
    memory: int | None


def parse_devices(text: str) -> list[Named]:
    parts = [part.strip() for part in text.split(",")]
    if len(parts) > MAX_DEVICES:
        raise OptionError(f"devices may name up to {MAX_DEVICES} devices, not {len(parts)}")
    return [_parse(part) for part in parts]


def _parse(part: str) -> Named:
    problem = OptionError(
        "devices must be like cuda:0,cuda:1,cpu, where any may have a size (cuda=12GB) or a "
        f"number of layers (cuda=20), not {part[:80]!r}"
    )
    if not (match := _NAMED.fullmatch(part)):
        raise problem
    backend, index, layers, size = match.groups()
    try:
        memory = parse_size(size)
    except OptionError:
        raise problem from None
    label = part.partition("=")[0].strip()
    return Named(label, backend, int(index or 0), int(layers) if layers else None, memory)


def open_members(registry: Registry, options: EngineOptions) -> list[Local]:
    """Those that draw on the same memory get equal shares of it."""
    named = parse_devices(options.devices)
    backends = [selection.named_backend(registry, each.backend) for each in named]
    devices = [
        open_numbered(backend, each.index, options.threads)
        for backend, each in zip(backends, named, strict=True)
    ]
    memories = [_memory_of(b, each.index) for b, each in zip(backends, named, strict=True)]
    sharers, members = Counter(memories), []
    sizes: Sequence[int | None] = options.limits or [each.memory for each in named]
    for each, device, memory, size in zip(named, devices, memories, sizes, strict=True):
        own = options if size is None else evolve(options, memory=size)
        limit = memory_limit(own, device.available_memory() // sharers[memory])
        members.append(Local(each.label, device, (each.backend, each.index), limit, each.layers))
    return members


def own_member(registry: Registry, options: EngineOptions, label: str) -> tuple[str, Local]:
    """The backend's name, and this process's device."""

    def attempt(backend: Backend) -> Local:
        index, sharers = own_share(backend)
        device = open_numbered(backend, index, options.threads)
        limit = memory_limit(options, device.available_memory() // sharers)
        return Local(label, device, (backend.name, index), limit)

    return selection.first_backend(registry, options, attempt)


def own_share(backend: Backend) -> tuple[int, int]:
    """This process's device, and how many share it. Processes that torchrun starts on one machine
    take its GPUs in turn."""
    rank, ranks = (int(os.environ.get(name) or 0) for name in ("LOCAL_RANK", "LOCAL_WORLD_SIZE"))
    count = max(len(backend.hardware()), 1) if backend.open_numbered else 1
    return rank % count, len(range(rank % count, max(ranks, rank + 1), count))


def open_numbered(backend: Backend, index: int, threads: int | None) -> Device:
    if not index:
        return backend.open(threads)
    count = len(backend.hardware()) if backend.open_numbered else 1
    if not backend.open_numbered or index >= count:
        raise OptionError(f"there is no {backend.name}:{index}: that backend has {count}, from 0")
    return backend.open_numbered(threads, index)


def _memory_of(backend: Backend, index: int) -> Hashable:
    discrete = [each for each in backend.hardware()[index : index + 1] if each.kind == "discrete"]
    return (discrete[0].pci or (backend.name, index)) if discrete else "the computer's"
