"""This computer's physical devices, each once, however many backends see it."""

from collections.abc import Iterable
from functools import cache

from attrs import define

from magnitude.errors import UnsupportedError
from magnitude.estimates.results import PhysicalDevice
from magnitude.interfaces.backend import Backend, Hardware
from magnitude.interfaces.registry import installed
from magnitude.loader import selection
from magnitude.loader.memory_budget import memory_limit
from magnitude.loader.options import EngineOptions
from magnitude.loader.placement.devices import free_bytes
from magnitude.loader.placement.speed.profile import DeviceProfile, forget_devices


@define
class _Seen:
    hardware: Hardware
    backends: list[Backend]
    opened_by: list[Backend]
    numbered: tuple[str, int] | None = None
    """The backend and index that open the device, if it is no backend's first."""


def list_devices(
    options: EngineOptions, measure: bool = True, again: bool = False
) -> list[PhysicalDevice]:
    """The devices, with only stored figures unless `measure`. `again` discards those first."""
    registry = installed()
    refusals: dict[tuple[str, int], str] = {}

    @cache
    def profile_of(name: str, index: int = 0) -> DeviceProfile | None:
        try:
            return DeviceProfile(registry.backends[name], options.threads, index)
        except UnsupportedError as error:
            refusals[name, index] = f"{name}: {error}"
            return None

    if again:
        forget_devices()
    candidates = (backend.name for backend in selection.candidates(registry, options))
    chosen = next(filter(profile_of, candidates), None)

    def described(seen: _Seen) -> PhysicalDevice:
        # Only the first backend that opens is asked, since another may be slow or emulate it.
        openers = sorted((backend.name for backend in seen.opened_by), key=lambda n: n != chosen)
        profile = next(filter(None, map(profile_of, openers)), None)
        note = None if profile else "; ".join(refusals[name, 0] for name in openers)
        if not openers:
            note = "its backend takes another device first"
            if seen.numbered and (profile := profile_of(*seen.numbered)):
                if seen.numbered[0] == chosen and seen.hardware.kind == "discrete":
                    note = "it is kept for models that the first cannot hold"
                note += f"; --devices names this one as {seen.numbered[0]}:{seen.numbered[1]}"
        return PhysicalDevice(
            name=seen.hardware.name,
            kind=seen.hardware.kind,
            backends=[backend.name for backend in seen.backends],
            used=chosen in openers,
            total_bytes=seen.hardware.total_bytes,
            usable_bytes=memory_limit(
                options.memory, free_bytes(seen.hardware), seen.hardware.total_bytes
            ),
            bandwidth_bytes_s=profile.bandwidth(measure) if profile else None,
            note=note,
        )

    devices = _merged(registry.backends.values())
    return sorted(map(described, devices), key=lambda device: not device.used)


def _merged(backends: Iterable[Backend]) -> list[_Seen]:
    devices: list[_Seen] = []
    sightings = [(b, index, each) for b in backends for index, each in enumerate(b.hardware())]
    for backend, index, hardware in sorted(sightings, key=_precedence):
        same = (seen for seen in devices if _is_same(seen, backend, hardware))
        if (seen := next(same, None)) is None:
            devices.append(seen := _Seen(hardware, [], []))
        if backend not in seen.backends:
            seen.backends.append(backend)
        if index == 0:
            seen.opened_by.append(backend)
        elif backend.open_numbered:
            seen.numbered = seen.numbered or (backend.name, index)
    return devices


def _precedence(sighting: tuple[Backend, int, Hardware]) -> tuple[bool, int]:
    """GPUs come first. The CPU is known best by the humblest backend: others emulate one."""
    backend, _, hardware = sighting
    is_cpu, priority = hardware.kind == "cpu", backend.priority
    return is_cpu, 2**31 if priority is None else priority if is_cpu else -priority


def _is_same(seen: _Seen, backend: Backend, other: Hardware) -> bool:
    one = seen.hardware
    if "cpu" in (one.kind, other.kind):
        return one.kind == other.kind
    if backend in seen.backends:  # Twins may share a UUID, and slices of one card an address.
        return False
    if one.pci and other.pci:
        return one.pci == other.pci
    if one.uuid and other.uuid:
        return one.uuid == other.uuid
    return one.name == other.name
