"""Finds the physical devices, and what each can do."""

import ctypes
import os
from contextlib import suppress
from ctypes import byref, c_void_p
from functools import cache, cached_property
from pathlib import Path
from typing import Any, Literal

from magnitude.api import Hardware, OptionError, UnsupportedError, available_memory, total_memory

from . import vk
from .chip import Chip, Vendor

CHOICE = "MAGNITUDE_VULKAN_DEVICE"
MATRICES_CHOICE = "MAGNITUDE_VULKAN_MATRICES"
MATRICES = "VK_KHR_cooperative_matrix"
_BUDGET = "VK_EXT_memory_budget"
_KINDS: dict[int, Literal["discrete", "integrated"]] = {2: "discrete", 1: "integrated"}
_BASIC_ARITHMETIC_SHUFFLE = 0x1 | 0x4 | 0x10
_HALVES_INTO_FLOATS, _SUBGROUP_SCOPE = [0, 0, 1, 1], 3
_GRAPHICS_QUEUE, _COMPUTE_QUEUE, _TRANSFER_QUEUE = 0x1, 0x2, 0x4
_SPARSE_QUEUE = 0x8
_VENDORS: dict[int, Vendor] = {0x1002: "amd", 0x8086: "intel", 0x10DE: "nvidia"}
_PCI_DEVICES = Path("/sys/bus/pci/devices")
_PLAIN_MEMORY = vk.DEVICE_LOCAL | vk.HOST_MAPPED | vk.HOST_CACHED


class Adapter:
    def __init__(self, instance: c_void_p, handle: c_void_p) -> None:
        self._instance, self.handle = instance, handle
        self.properties = vk.Properties()
        vk.function("GetPhysicalDeviceProperties")(handle, byref(self.properties, 16))
        self.name: str = self.properties.name.decode(errors="replace")
        self.kind: Literal["cpu", "integrated", "discrete"]
        self.kind = _KINDS.get(self.properties.kind, "cpu")
        self.vendor = _VENDORS.get(self.properties.vendor, "other")
        ask = vk.function("EnumerateDeviceExtensionProperties")
        self._extensions = {e.name.decode() for e in vk.listed(ask, vk.Extension, handle, None)}

    @cached_property
    def lacks(self) -> str | None:
        """What it would need, if it cannot be used."""
        if self.properties.version < vk.VERSION_1_3:
            return "Vulkan 1.3"
        subgroups, sizes = self._ask(vk.Subgroups()), self._ask(vk.SubgroupSizes())
        if not self._features(vk.HalfFeatures())[0].int64:
            return "64-bit integers"
        if ~subgroups.operations & _BASIC_ARITHMETIC_SHUFFLE or not 4 <= subgroups.size <= 64:
            return "subgroups of 4 to 64 threads, with arithmetic and shuffles"
        if sizes.least != sizes.most and not sizes.pinnable_stages & vk.COMPUTE_SHADERS:
            return "subgroups of a fixed size"
        if self.properties.most_threads < 256 or self.properties.shared_bytes < 32 << 10:
            return "blocks of 256 threads with 32 KiB of shared memory"
        return None

    @cached_property
    def chip(self) -> Chip:
        subgroup, halves = self._ask(vk.Subgroups()).size, self._features(vk.HalfFeatures())[1]
        sizes = self._ask(vk.SubgroupSizes())
        if self.vendor == "intel":  # Its lanes share out a fixed set of registers.
            subgroup = sizes.least
        others = {sizes.least, sizes.most} - {subgroup} if self.vendor == "amd" else set()
        return Chip(
            subgroup=subgroup,
            other_subgroups=tuple(others),
            cores=max(self._cores(), 1),
            shared_bytes=self.properties.shared_bytes,
            most_threads=min(
                self.properties.most_threads,
                sizes.most_in_a_block * min({subgroup, *others}) if self.pins_subgroups else 1024,
            ),
            half_arithmetic=bool(halves.float16),
            matrices=self._matrices() if halves.float16 and self._wants_matrices() else None,
            discrete=self.kind == "discrete",
            vendor=self.vendor,
        )

    @cached_property
    def pins_subgroups(self) -> bool:
        sizes = self._ask(vk.SubgroupSizes())
        return bool(sizes.least != sizes.most)

    @cached_property
    def largest_buffer(self) -> int:
        return int(min(self._ask(vk.AllocationLimit()).nbytes, self._ask(vk.BufferLimit()).nbytes))

    @cached_property
    def queue_family(self) -> int:
        """One without graphics, so that the desktop's frames need not wait behind a step. NVIDIA
        keeps the first, on which its speed was measured. Tuning needs timestamps."""
        ask = vk.function("GetPhysicalDeviceQueueFamilyProperties")
        families = vk.listed(ask, vk.QueueFamily, self.handle)
        avoided = 0 if self.vendor == "nvidia" else _GRAPHICS_QUEUE
        usable = (i for i, family in enumerate(families) if family.flags & _COMPUTE_QUEUE)
        return min(
            usable, key=lambda i: (not families[i].timestamp_bits, families[i].flags & avoided)
        )

    @cached_property
    def transfer_family(self) -> int | None:
        """One that only copies, and so has an engine of its own."""
        ask = vk.function("GetPhysicalDeviceQueueFamilyProperties")
        kinds = [
            each.flags & ~_SPARSE_QUEUE for each in vk.listed(ask, vk.QueueFamily, self.handle)
        ]
        return kinds.index(_TRANSFER_QUEUE) if _TRANSFER_QUEUE in kinds else None

    @cached_property
    def pci(self) -> tuple[int, int, int] | None:
        if self.lacks or "VK_EXT_pci_bus_info" not in self._extensions:
            return None
        bus = self._ask(vk.PciBus())
        return bus.domain, bus.bus, bus.device

    @cached_property
    def uuid(self) -> bytes | None:
        return None if self.lacks else bytes(self._ask(vk.Identity()).uuid)

    def memory_types(self, mapped: bool, cached: bool = False) -> list[int]:
        """The memory types, in the order to try them. A GPU that shares the computer's memory may
        go on from the part set aside for it to the rest; a discrete one would become very slow."""
        memories = self._memories()[0]
        types = memories.types[: memories.type_count]
        needed = vk.HOST_MAPPED if mapped else vk.DEVICE_LOCAL * (self.kind == "discrete")
        needed |= vk.HOST_CACHED * cached
        best = vk.HOST_MAPPED | vk.HOST_CACHED if mapped else vk.DEVICE_LOCAL
        usable = [i for i, t in enumerate(types) if t.flags & (needed | ~_PLAIN_MEMORY) == needed]
        return sorted(usable, key=lambda i: (best & ~types[i].flags, types[i].flags & ~best))

    def heap_of(self, memory_type: int) -> int:
        return int(self._memories()[0].types[memory_type].heap)

    def free_bytes(self, taken: dict[int, int]) -> dict[int, int]:
        """The free bytes of each heap for weights."""
        memories = self._memories()[0]
        heaps = list(dict.fromkeys(map(self.heap_of, self.memory_types(mapped=False))))
        if self.kind == "discrete":  # any other is a small window onto the same memory
            heaps = sorted(heaps, key=lambda heap: memories.heaps[heap].nbytes)[-1:]
        return {heap: self.room_in(heap, taken) for heap in heaps}

    def room_in(self, heap: int, taken: dict[int, int]) -> int:
        """`taken` stands in if the driver keeps no count."""
        memories, budget = self._memories()
        if _BUDGET in self._extensions:  # A driver's budget may wrap around below zero.
            allowed = budget.allowed[heap] * (budget.allowed[heap] < 1 << 63)
            return max(int(allowed - budget.used[heap]), 0)
        return int(memories.heaps[heap].nbytes) - taken.get(heap, 0)

    def available_memory(self, taken: dict[int, int]) -> int:
        free = sum(self.free_bytes(taken).values())
        return (
            free if self.kind == "discrete" else min(free, available_memory() + self._carve_out())
        )

    def hardware(self) -> Hardware:
        return Hardware(
            name=self.name,
            kind=self.kind,
            total_bytes=self._total_bytes(),
            available_bytes=self.available_memory({}),
            pci=self.pci,
            uuid=self.uuid,
        )

    def _carve_out(self) -> int:
        """What is free of the memory that the firmware has set aside, and the system cannot see.
        Heaps do not show it: RADV pools it with a share of the system's memory that may be set to
        more than there is. So Linux's AMD driver is asked, if it is there."""
        if self.pci:
            folder = _PCI_DEVICES / "{:04x}:{:02x}:{:02x}.0".format(*self.pci)
            with suppress(OSError):
                total, used = (
                    (folder / f"mem_info_vram_{n}").read_text() for n in ("total", "used")
                )
                return max(int(total) - int(used), 0)
        return max(self._total_bytes() - total_memory(), 0)

    def _total_bytes(self) -> int:
        return sum(self._memories()[0].heaps[heap].nbytes for heap in self.free_bytes({}))

    def _ask(self, properties: Any) -> Any:
        first = vk.chain(vk.Properties(), properties)
        vk.function("GetPhysicalDeviceProperties2")(self.handle, byref(first))
        return properties

    def _features(self, more: Any) -> tuple[Any, Any]:
        first = vk.chain(vk.Features(), more)
        vk.function("GetPhysicalDeviceFeatures2")(self.handle, byref(first))
        return first, more

    def _memories(self) -> tuple[Any, Any]:
        budget = vk.Budget()
        memories = vk.chain(vk.Memories(), *[budget] * (_BUDGET in self._extensions))
        vk.function("GetPhysicalDeviceMemoryProperties2")(self.handle, byref(memories))
        return memories, budget

    def _cores(self) -> int:
        if "VK_NV_shader_sm_builtins" in self._extensions:
            return int(self._ask(vk.NvidiaCores()).count)
        if "VK_AMD_shader_core_properties" in self._extensions:
            cores = self._ask(vk.AmdCores())
            return int(cores.engines * cores.arrays * cores.units)
        return {"discrete": 32, "integrated": 8, "cpu": 2}[self.kind]

    def _wants_matrices(self) -> bool:
        """Some drivers offer cooperative matrices on GPUs that are slower with them."""
        wanted = os.environ.get(MATRICES_CHOICE, "").strip()
        if wanted not in ("", "0", "1"):
            raise OptionError(f"{MATRICES_CHOICE} must be 0 or 1, not {wanted[:80]!r}")
        if wanted:
            return wanted == "1"
        if self.vendor == "amd":  # Matrix units came with RDNA3, as did this instruction.
            return bool(self._ask(vk.DotProducts()).packed_mixed_signs)
        if self.vendor == "intel":  # The Arc A-series, and all before Xe2, have subgroups of 8.
            return bool(self._ask(vk.SubgroupSizes()).least >= 16)
        return True

    def _matrices(self) -> tuple[int, int, int] | None:
        if MATRICES not in self._extensions or not self._features(vk.MatrixFeatures())[1].matrices:
            return None
        name = b"vkGetPhysicalDeviceCooperativeMatrixPropertiesKHR"
        address = vk.function("GetInstanceProcAddr")(self._instance, name)
        ask = ctypes.CFUNCTYPE(ctypes.c_int32, c_void_p, c_void_p, c_void_p)(address)
        shapes = [
            (shape.m, shape.n, shape.k)
            for shape in vk.listed(ask, vk.MatrixShape, self.handle)
            if list(shape.types) == _HALVES_INTO_FLOATS and shape.scope == _SUBGROUP_SCOPE
        ]
        return max((shape for shape in shapes if set(shape) <= {8, 16}), default=None)


def find_adapters() -> list[Adapter]:
    """Starting with the one to use: the user's choice, or else the most promising."""
    adapters = list_adapters()
    if not (wanted := os.environ.get(CHOICE, "").strip()):
        return adapters
    for number, adapter in enumerate(adapters):
        if wanted == str(number) if wanted.isdecimal() else wanted.lower() in adapter.name.lower():
            return [adapter, *(other for other in adapters if other is not adapter)]
    known = "; ".join(f"{number}: {adapter.name}" for number, adapter in enumerate(adapters))
    raise OptionError(
        f"{CHOICE} must be a device's number or part of its name ({known}), not {wanted[:80]!r}"
    )


@cache
def list_adapters() -> list[Adapter]:
    application = vk.Application(name=b"Magnitude", version=vk.VERSION_1_3)
    info, instance = vk.InstanceInfo(application=application), c_void_p()
    if vk.function("CreateInstance")(byref(info), None, byref(instance)):
        raise UnsupportedError("no working Vulkan driver is installed")
    handles = vk.listed(vk.function("EnumeratePhysicalDevices"), c_void_p, instance)
    adapters = [Adapter(instance, c_void_p(handle)) for handle in handles]
    if not adapters:
        raise UnsupportedError("Vulkan finds no device")

    def promise(adapter: Adapter) -> tuple[bool, bool, bool, int]:
        size = 0 if adapter.lacks else adapter.hardware().total_bytes
        return adapter.kind != "cpu", not adapter.lacks, adapter.kind == "discrete", size

    distinct: list[Adapter] = []
    for adapter in sorted(adapters, key=promise, reverse=True):
        if not any(_same_gpu(adapter, other) for other in distinct):
            distinct.append(adapter)
    return distinct


def _same_gpu(one: Adapter, other: Adapter) -> bool:
    """Two drivers may list one GPU, and not every driver gives its address."""
    if one.pci and other.pci:
        return one.pci == other.pci
    return one.uuid is not None and one.uuid == other.uuid
