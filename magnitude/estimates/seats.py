"""The devices that the options name, and the memory that a model may take on each."""

from collections import Counter

from attrs import evolve, frozen

from magnitude.errors import OptionError, UnsupportedError
from magnitude.estimates.profile import Profile
from magnitude.interfaces.registry import installed
from magnitude.loader import selection
from magnitude.loader.memory_budget import memory_limit
from magnitude.loader.options import TORCHRUN, EngineOptions
from magnitude.loader.placement.members import MAX_DEVICES, parse_devices


@frozen
class Seat:
    label: str
    """As `--devices` names it."""
    profile: Profile
    limit: int
    layers: int | None = None
    """How many the user gave it."""


def seats_for(options: EngineOptions) -> list[Seat]:
    """As `open_site` finds them, but without opening a device that is already known."""
    registry = installed()
    if options.devices == "auto":
        name, one = selection.first_backend(
            registry, options, lambda b: Profile(b, options.threads)
        )
        return [Seat(name, one, memory_limit(options, one.available_memory()))]
    if options.devices == TORCHRUN:
        raise OptionError("to assess other machines, start magnitude models with torchrun")
    if options.backend != "auto":
        raise OptionError("devices names the backends, so leave out backend")
    named = parse_devices(options.devices)
    profiles = [
        Profile(selection.named_backend(registry, each.backend), options.threads, each.index)
        for each in named
    ]
    sharers, seats = Counter(profile.memory for profile in profiles), []
    for each, profile in zip(named, profiles, strict=True):
        if splits(options) and not profile.runs_segments:
            raise UnsupportedError(f"{each.label} cannot run a part of a model")
        own = options if each.memory is None else evolve(options, memory=each.memory)
        limit = memory_limit(own, profile.available_memory() // sharers[profile.memory])
        seats.append(Seat(each.label, profile, limit, each.layers))
    return seats


def splits(options: EngineOptions) -> bool:
    """A single name, with no size or count, only chooses the device."""
    if options.devices in ("auto", TORCHRUN):
        return options.devices == TORCHRUN
    first, *others = parse_devices(options.devices)
    return bool(others) or first.layers is not None or first.memory is not None


def all_devices(first: Profile) -> str | None:
    """As `--devices`: this GPU, its backend's others and the processor, if that adds memory."""
    if first.on_host or not first.runs_segments:
        return None
    backend = first.backend
    seen = first.siblings if backend.open_numbered else first.siblings[:1]
    cards = [index for index, each in enumerate(seen) if each.kind == "discrete"]
    labels = [f"{backend.name}:{index}" for index in cards] if len(cards) > 1 else [backend.name]
    processors = [b.name for b in installed().backends.values() if b.priority == 0]
    labels = labels[: MAX_DEVICES - 1] + processors[:1]
    return ",".join(labels) if len(labels) > 1 else None
