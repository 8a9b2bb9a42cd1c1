"""Reads `--devices`, `--backend` and `--memory`: which devices to use, and each one's budget.

The caller says what stands for a device. Loading opens it, and estimates read its stored profile.
"""

import os
import re
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from functools import cache, partial
from typing import Generic, Protocol, TypeVar

from attrs import evolve, frozen

from magnitude.errors import MagnitudeError, OptionError, UnsupportedError
from magnitude.interfaces.backend import Backend, Device, Hardware, KVFormat
from magnitude.interfaces.executor import Capabilities
from magnitude.interfaces.registry import Registry
from magnitude.loader import selection
from magnitude.loader.memory_budget import memory_limit
from magnitude.loader.options import EngineOptions, parse_size
from magnitude.utils.log import notice, size_text
from magnitude.utils.system import available_memory, total_memory

MAX_DEVICES = 16
_NAMED = re.compile(r"(\w[\w-]*)(?::(\d{1,3}))?(?:\s*=\s*(?:(\d{1,4})|(.*[a-z])))?", re.ASCII)


class DeviceInfo(Protocol):
    """What a `Device` and its stored profile can both say."""

    name: str
    kv_formats: Sequence[KVFormat]
    capabilities: Capabilities

    def available_memory(self) -> int: ...


D = TypeVar("D", bound=DeviceInfo)
Opener = Callable[[Backend, int | None, int], D]
"""Takes a backend, `--threads`, and the device's index in `Backend.hardware`."""


@frozen(kw_only=True, eq=False)
class DeviceBudget(Generic[D]):
    """A device, and how much of it models may take."""

    device: D
    label: str
    """What messages call the device, such as `cuda:1`."""
    backend: str
    index: int = 0
    rank: int = 0
    kind: str
    """The device's `Hardware.kind`."""
    limit: int
    """The bytes that models may take, of those that were free when it was opened."""
    explicit: bool = False
    """Whether the user set `limit`."""
    layers: int | None = None
    """The number of layers that the user gave it."""
    remark: str | None = None
    """What the user should know about the limit that they set."""

    @property
    def on_host(self) -> bool:
        """Whether the device shares the computer's memory."""
        return self.kind != "discrete"


@frozen
class Spare(Generic[D]):
    """A device that nobody named, for a model that outgrows the first. Its limit is known from the
    start, but it is opened only when a model needs it, since that takes time and memory."""

    label: str
    kind: str
    limit: int
    open: Callable[[], DeviceBudget[D] | None]
    """Gives the same budget each time, or None if the device cannot take a stage."""


@frozen(kw_only=True)
class DeviceSet(Generic[D]):
    """The devices that a model may be placed on, in the order they were named."""

    budgets: Sequence[DeviceBudget[D]]
    spares: Sequence[Spare[D]] = ()
    pipelined: bool = False
    """Whether layers are shared out, even if to one device. Otherwise experts may be offloaded."""
    distributed: bool = False
    """Whether these are torchrun's ranks, each of which runs a stage, in this order."""
    host_bytes: int = 0
    """The computer's free memory, in which a GPU keeps offloaded experts."""
    offloading_backend: Callable[[], str | None] = lambda: None
    """Finds a backend to suggest when the chosen one cannot offload experts."""

    @property
    def limits(self) -> list[int]:
        """Those of the budgets, and then of the spares."""
        return [each.limit for each in self.budgets] + [each.limit for each in self.spares]

    def with_limits(self, limits: Sequence[int]) -> "DeviceSet[D]":
        own, spare = limits[: len(self.budgets)], limits[len(self.budgets) :]
        budgets = [evolve(b, limit=limit) for b, limit in zip(self.budgets, own, strict=True)]
        spares = [_with_limit(s, limit) for s, limit in zip(self.spares, spare, strict=True)]
        return evolve(self, budgets=budgets, spares=spares)

    def opened_spares(self, kind: str | None = None) -> list[DeviceBudget[D]]:
        wanted = (spare for spare in self.spares if spare.limit and kind in (None, spare.kind))
        return [budget for spare in wanted if (budget := spare.open())]

    def without_cpu(self) -> list[DeviceBudget[D]]:
        """The budgets, and the spare GPUs."""
        return [*self.budgets, *self.opened_spares("discrete")]

    def spare_cpu(self) -> DeviceBudget[D] | None:
        return next(iter(self.opened_spares("cpu")), None)

    @property
    def kv_formats(self) -> list[KVFormat]:
        """The cache formats that every device has."""
        offered = [budget.device.kv_formats for budget in self.budgets]
        return [kv for kv in offered[-1] if all(kv in formats for formats in offered)]

    @property
    def draft_graphs(self) -> bool:
        """Whether a model may have a draft graph. Any of the devices may get the last stage."""
        return all(budget.device.capabilities.draft_graphs for budget in self.budgets)


@frozen
class NamedDevice:
    """One item of `--devices`."""

    label: str
    backend: str
    index: int
    layers: int | None
    memory: int | None


def resolve_devices(registry: Registry, options: EngineOptions, opener: Opener[D]) -> DeviceSet[D]:
    """The devices of this computer that the options name. For torchrun, see `rank_budget`."""

    def first_of(backend: Backend) -> DeviceBudget[D]:
        label = f"{backend.name}:0" if _other_cards(backend) else backend.name
        return _budget(label, backend, 0, options, opener, granted=next(iter(options.limits), None))

    pipelined, spares = False, []
    if options.devices == "auto":
        budgets = [selection.first_backend(registry, options, first_of)]
        spares = _spares(registry, budgets[0], options, opener)
    elif options.backend != "auto":
        raise OptionError("devices names the backends, so leave out backend")
    else:
        first, *others = named = parse_devices(options.devices)
        # A single name, with no size or number of layers, only chooses the device.
        pipelined = bool(others) or first.layers is not None or first.memory is not None
        budgets = _named_budgets(registry, named, options, opener)
    return DeviceSet(
        budgets=[*map(_as_stage, budgets)] if pipelined else budgets,
        spares=spares,
        pipelined=pipelined,
        host_bytes=available_memory(),
        offloading_backend=partial(_offloading_backend, registry, options.threads, opener),
    )


def rank_budget(
    registry: Registry, options: EngineOptions, opener: Opener[D], rank: int = 0
) -> DeviceBudget[D]:
    """This process's device. Ranks that torchrun starts on one machine take its GPUs in turn."""
    local, ranks = (int(os.environ.get(name) or 0) for name in ("LOCAL_RANK", "LOCAL_WORLD_SIZE"))
    granted = options.limits[-1] if options.limits else None

    def attempt(backend: Backend) -> DeviceBudget[D]:
        count = max(len(backend.hardware()), 1) if backend.open_numbered else 1
        sharers = len(range(local % count, max(ranks, local + 1), count))
        label, index = f"machine {rank}", local % count
        return _as_stage(_budget(label, backend, index, options, opener, sharers, granted))

    return selection.first_backend(registry, options, attempt)


def rank_devices(budgets: Sequence[DeviceBudget[D]]) -> DeviceSet[D]:
    """`budgets` are in order of rank. Rank 0 samples, so it runs the last stage."""
    return DeviceSet(budgets=budgets[::-1], pipelined=True, distributed=True)


def backend_names(budgets: Sequence[DeviceBudget[D]]) -> str:
    return "+".join(dict.fromkeys(budget.backend for budget in budgets))


def device_names(budgets: Sequence[DeviceBudget[D]]) -> str:
    return " + ".join(budget.device.name for budget in budgets)


def parse_devices(text: str) -> list[NamedDevice]:
    parts = [part.strip() for part in text.split(",")]
    if len(parts) > MAX_DEVICES:
        raise OptionError(f"devices may name up to {MAX_DEVICES} devices, not {len(parts)}")
    return [_parse(part) for part in parts]


def open_numbered(backend: Backend, threads: int | None, index: int) -> Device:
    if not index:
        return backend.open(threads)
    count = len(backend.hardware()) if backend.open_numbered else 1
    if not backend.open_numbered or index >= count:
        raise OptionError(f"there is no {backend.name}:{index}: that backend has {count}, from 0")
    return backend.open_numbered(threads, index)


def hardware_of(backend: Backend, index: int) -> Hardware | None:
    """The hardware that `open_numbered` would open, if the backend lists it."""
    seen = backend.hardware()
    return seen[index] if index < len(seen) and (backend.open_numbered or not index) else None


def free_bytes(hardware: Hardware) -> int:
    """The free memory, within bounds, since some drivers report nonsense."""
    return min(max(hardware.available_bytes, 0), hardware.total_bytes)


def _parse(part: str) -> NamedDevice:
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
    return NamedDevice(label, backend, int(index or 0), int(layers) if layers else None, memory)


def _named_budgets(
    registry: Registry, named: Sequence[NamedDevice], options: EngineOptions, opener: Opener[D]
) -> list[DeviceBudget[D]]:
    """Devices that draw on the same memory, and have no size, get equal shares of it."""
    backends = [selection.named_backend(registry, each.backend) for each in named]
    memories = [_memory_of(b, each.index) for b, each in zip(backends, named, strict=True)]
    limits: Sequence[int | None] = options.limits or [None] * len(named)
    sharers, budgets = Counter(memories), []
    for each, backend, memory, granted in zip(named, backends, memories, limits, strict=True):
        own = options if each.memory is None else evolve(options, memory=each.memory)
        budget = _budget(each.label, backend, each.index, own, opener, sharers[memory], granted)
        budgets.append(evolve(budget, layers=each.layers))
    return budgets


def _budget(
    label: str,
    backend: Backend,
    index: int,
    options: EngineOptions,
    opener: Opener[D],
    sharers: int = 1,
    granted: int | None = None,
) -> DeviceBudget[D]:
    device, hardware = opener(backend, options.threads, index), hardware_of(backend, index)
    asked, free = options.memory, device.available_memory() // sharers
    total = hardware.total_bytes if hardware else max(total_memory(), free)
    limit, remark = memory_limit(asked, free, total, granted), None
    if asked is not None and asked > free and granted is None:
        remark = (
            f"{label} has at most {size_text(total)}, so its limit is {size_text(limit)}."
            if asked > total
            else f"Allowing {size_text(asked)} on {label}, though only {size_text(free)} is free."
        )
    return DeviceBudget(
        device=device,
        label=label,
        backend=backend.name,
        index=index,
        kind=hardware.kind if hardware else "cpu",
        limit=limit,
        explicit=limit == asked,
        remark=remark,
    )


def _other_cards(backend: Backend) -> dict[int, Hardware]:
    """The discrete GPUs that can join a backend's first, if that is one, by their indices."""
    seen = backend.hardware()[: MAX_DEVICES - 1] if backend.open_numbered else ()
    cards = {index: each for index, each in enumerate(seen) if each.kind == "discrete"}
    return cards if cards.pop(0, None) else {}


def _spares(
    registry: Registry, first: DeviceBudget[D], options: EngineOptions, opener: Opener[D]
) -> list[Spare[D]]:
    """A GPU's fellow cards, and the CPU. `--memory` is for the GPUs: the CPU's layers, like
    offloaded experts, may take what the computer has free."""
    if first.kind == "cpu" or not first.device.capabilities.inputs:
        return []
    granted, gpus = iter(options.limits[1:]), registry.backends[first.backend]

    def spare(label: str, backend: Backend, index: int, seen: Hardware, limit: int) -> Spare[D]:
        @cache
        def open_spare() -> DeviceBudget[D] | None:
            try:
                budget = _as_stage(_budget(label, backend, index, options, opener))
            except MagnitudeError as error:  # The model may run well enough without it.
                notice(f"Not using {label}: {error}")
                return None
            # The cache format and the drafter are chosen by what the first device can do.
            own, needed = budget.device, first.device
            alike = own.capabilities.draft_graphs >= needed.capabilities.draft_graphs
            if not (alike and set(own.kv_formats) >= set(needed.kv_formats)):
                return None
            return evolve(budget, limit=limit, explicit=limit == options.memory, remark=None)

        return Spare(label, seen.kind, limit, open_spare)

    spares = []
    for index, card in _other_cards(gpus).items():
        free, kept = free_bytes(card), next(granted, None)
        limit = memory_limit(options.memory, free, card.total_bytes, kept)
        # Nobody named this card, so `--memory` makes no claim on what other programs hold there.
        limit = limit if limit == kept else min(limit, free)
        spares.append(spare(f"{gpus.name}:{index}", gpus, index, card, limit))
    if (cpu := _cpu_backend(registry)) and (host := hardware_of(cpu, 0)):
        kept = next(granted, None)
        limit = memory_limit(None, free_bytes(host), host.total_bytes, kept)
        if first.on_host and limit != kept:
            # It gets only the memory that is out of the GPU's reach, and none beyond `--memory`.
            limit = 0 if options.memory is not None else max(limit - first.limit, 0)
        spares.append(spare(cpu.name, cpu, 0, host, limit))
    return spares


def _with_limit(spare: Spare[D], limit: int) -> Spare[D]:
    @cache
    def open_spare() -> DeviceBudget[D] | None:
        budget = spare.open()
        return budget and evolve(budget, limit=limit)

    return evolve(spare, limit=limit, open=open_spare)


def _as_stage(budget: DeviceBudget[D]) -> DeviceBudget[D]:
    if not budget.device.capabilities.inputs:
        raise UnsupportedError(f"{budget.label} cannot run a part of a model")
    return budget


def _memory_of(backend: Backend, index: int) -> Hashable:
    """A key that is equal for all devices that draw on one memory. The computer's is None."""
    seen = hardware_of(backend, index)
    return seen.pci or (backend.name, index) if seen and seen.kind == "discrete" else None


def _cpu_backend(registry: Registry) -> Backend | None:
    """The least preferred backend that runs on the CPU, since a better one only emulates a GPU."""
    automatic = [b for b in registry.backends.values() if b.priority is not None]
    # Asking a backend may load its drivers, so none is asked after the first that will do.
    present = (b for b in sorted(automatic, key=lambda b: b.priority or 0) if b.present())
    return next((b for b in present if (seen := hardware_of(b, 0)) and seen.kind == "cpu"), None)


def _offloading_backend(registry: Registry, threads: int | None, opener: Opener[D]) -> str | None:
    cpu = _cpu_backend(registry)
    try:
        return cpu.name if cpu and opener(cpu, threads, 0).capabilities.expert_offloading else None
    except UnsupportedError:
        return None
