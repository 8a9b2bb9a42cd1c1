"""An open device: its memory and its pipelines."""

from collections import Counter
from collections.abc import Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from ctypes import addressof, byref, c_char_p, c_float, c_uint8, c_uint32, c_uint64, c_void_p
from typing import TypeVar

import numpy as np

from magnitude.api import Bytes, InsufficientMemoryError, UnsupportedError, round_up, size_text

from . import vk
from .adapters import MATRICES, Adapter
from .chip import Chip
from .commands import PUSHED_BYTES, STAMPS, Memory, Spot
from .queue import Queue

_BLOCK_BYTES = 1 << 30
_COPIES_STORAGE_ADDRESS = 0x1 | 0x2 | 0x20 | 0x20000
_WITH_ADDRESS = _FULL_SUBGROUPS = _TIMESTAMPS = 0x2
_AS_64_BITS_WAITING = 0x1 | 0x2
_CONCURRENT = 1
_Key = TypeVar("_Key", bound=Hashable)


class Gpu(Queue):
    """A device, as the queue that runs its kernels."""

    def __init__(self, adapter: Adapter, chip: Chip) -> None:
        self.adapter, self.chip, self.name = adapter, chip, adapter.name
        self.peak_bytes = 0
        self.taken: Counter[int] = Counter()
        """The bytes taken from each heap."""
        device = _create_device(adapter, chip)
        pushed = vk.PushRange(stages=vk.COMPUTE_SHADERS, nbytes=PUSHED_BYTES)
        layout = vk.create("CreatePipelineLayout", device, vk.LayoutInfo(count=1, ranges=pushed))
        stamps = vk.QueryPoolInfo(kind=_TIMESTAMPS, count=STAMPS)
        super().__init__(
            device, adapter.queue_family, layout, vk.create("CreateQueryPool", device, stamps)
        )
        copying = adapter.transfer_family
        self.transfers: Queue = self if copying is None else Queue(device, copying, None, None)
        """The queue for copies that run beside kernels, where the device can do that."""

    def allocate(self, nbytes: int, mapped: bool = False, experts: bool = False) -> Memory:
        """Memory for offloaded `experts` serves both queues. If it is mapped, the CPU caches it."""
        adapter, device = self.adapter, self._device
        if nbytes > adapter.largest_buffer:
            raise UnsupportedError(
                f"this model needs {size_text(nbytes)} in one piece, but the Vulkan driver of "
                f"{adapter.name} allows {size_text(adapter.largest_buffer)}"
            )
        nbytes = round_up(max(nbytes, 1), 16)
        info = vk.BufferInfo(nbytes=nbytes, usage=_COPIES_STORAGE_ADDRESS)
        if experts and adapter.transfer_family is not None:
            families = vk.array(c_uint32, [adapter.queue_family, adapter.transfer_family])
            info.sharing, info.count, info.families = _CONCURRENT, 2, addressof(families)
        buffer = vk.create("CreateBuffer", device, info)
        try:
            handle, heap = self._back(buffer, mapped, cached=mapped and experts)
        except BaseException:
            vk.function("DestroyBuffer")(device, buffer, None)
            raise
        vk.call("BindBufferMemory", device, buffer, handle, c_uint64(0))
        where = vk.AddressInfo(buffer=buffer)
        address, view = vk.function("GetBufferDeviceAddress")(device, byref(where)), None
        if mapped:
            at = c_void_p()
            vk.call("MapMemory", device, handle, c_uint64(0), c_uint64(nbytes), 0, byref(at))
            view = np.ctypeslib.as_array((c_uint8 * nbytes).from_address(at.value or 0))
        with self._lock:
            self.taken[heap] += nbytes
            own = sum(self.taken[each] for each in adapter.free_bytes(self.taken))
            self.peak_bytes = max(self.peak_bytes, own)
        return Memory(buffer, handle, heap, address, nbytes, view)

    def allocate_all(
        self, sizes: Mapping[_Key, int], experts: bool = False
    ) -> tuple[list[Memory], dict[_Key, Spot]]:
        """Makes few allocations, since drivers limit their number as well as their size."""
        limit, totals, places = min(_BLOCK_BYTES, self.adapter.largest_buffer), [0], {}
        for key, size in sizes.items():
            if totals[-1] and totals[-1] + size > limit:
                totals.append(0)
            places[key] = len(totals) - 1, totals[-1]
            totals[-1] += round_up(size, 256)
        blocks: list[Memory] = []
        try:
            blocks.extend(self.allocate(total, experts=experts) for total in totals)
        except BaseException:
            self.free(*blocks)
            raise
        return blocks, {key: Spot(blocks[index], at) for key, (index, at) in places.items()}

    def free(self, *memories: Memory) -> None:
        try:
            self.wait()
            self.transfers.wait()
        finally:
            for memory in memories:
                vk.function("DestroyBuffer")(self._device, memory.buffer, None)
                vk.function("FreeMemory")(self._device, memory.handle, None)
                with self._lock:
                    self.taken[memory.heap] -= memory.nbytes

    @contextmanager
    def borrowed(self, nbytes: int, mapped: bool = False) -> Iterator[Memory]:
        memory = self.allocate(nbytes, mapped)
        try:
            yield memory
        finally:
            self.free(memory)

    def pipeline(self, code: bytes, constants: Sequence[int], subgroup: int) -> c_void_p:
        """A pipeline lasts as long as the process."""
        device, pipeline = self._device, c_void_p()
        shader = vk.create("CreateShaderModule", device, vk.ShaderInfo(nbytes=len(code), code=code))
        entries = [vk.Constant(id=i, offset=4 * i, nbytes=4) for i in range(len(constants))]
        stage = vk.StageInfo(
            next=vk.PinnedSubgroup(size=subgroup) if self.adapter.pins_subgroups else None,
            flags=_FULL_SUBGROUPS,
            stage=vk.COMPUTE_SHADERS,
            shader=shader,
            entry=b"main",
            specialization=vk.Specialization(
                count=len(entries),
                constants=vk.array(vk.Constant, entries),
                nbytes=4 * len(entries),
                values=vk.array(c_uint32, constants),
            ),
        )
        info = vk.PipelineInfo(stage=stage, layout=self._layout)
        try:
            vk.call("CreateComputePipelines", device, None, 1, byref(info), None, byref(pipeline))
        finally:
            vk.function("DestroyShaderModule")(device, shader, None)
        return pipeline

    def upload(self, target: Spot, data: Bytes) -> None:
        with self.borrowed(data.nbytes, mapped=True) as staging:
            staging.bytes[: data.nbytes] = data
            with self.once() as commands:
                commands.copy(Spot(staging), target, data.nbytes)

    def download(self, source: Spot, nbytes: int) -> Bytes:
        with self.borrowed(nbytes, mapped=True) as staging:
            with self.once(wait=True) as commands:
                commands.copy(source, Spot(staging), nbytes)
            return staging.bytes[:nbytes].copy()

    def stamped_seconds(self, count: int) -> list[float]:
        """The seconds between each `Commands.stamp` and the next."""
        self.wait()
        ticks = (c_uint64 * count)()
        sizes = c_uint64(8 * count), ticks, c_uint64(8), _AS_64_BITS_WAITING
        vk.call("GetQueryPoolResults", self._device, self._stamps, 0, count, *sizes)
        seconds = self.adapter.properties.nanoseconds_a_tick / 1e9
        return [max(ticks[i + 1] - ticks[i], 1) * seconds for i in range(count - 1)]

    def _back(self, buffer: c_void_p, mapped: bool, cached: bool) -> tuple[c_void_p, int]:
        """Some drivers would go on into slower memory unasked, so heaps are held to their room."""
        needs, adapter = vk.Requirements(), self.adapter
        vk.function("GetBufferMemoryRequirements")(self._device, buffer, byref(needs))
        free = adapter.free_bytes(self.taken)
        for kind in adapter.memory_types(mapped, cached):
            heap = adapter.heap_of(kind)
            room = adapter.room_in(heap, self.taken) if cached else free.get(heap, 0)
            if needs.types >> kind & 1 and ((mapped and not cached) or needs.nbytes <= room):
                flags = vk.AllocationFlags(flags=_WITH_ADDRESS)
                info = vk.AllocationInfo(next=flags, nbytes=needs.nbytes, type=kind)
                try:
                    return vk.create("AllocateMemory", self._device, info), heap
                except InsufficientMemoryError:
                    continue
        raise InsufficientMemoryError(
            f"not enough memory: {adapter.name} has no room for {size_text(needs.nbytes)} more"
        )


def _create_device(adapter: Adapter, chip: Chip) -> c_void_p:
    features = [
        vk.Features(int64=1),
        vk.AddressFeatures(addresses=1),
        vk.TimelineFeatures(timelines=1),
        vk.MemoryModelFeatures(model=1, device_scope=1),
        vk.SubgroupFeatures(pinned=1, full=1),
        vk.DotProductFeatures(dot_products=1),
        vk.HalfFeatures(float16=chip.half_arithmetic),
        *([vk.MatrixFeatures(matrices=1)] if chip.matrices else []),
    ]
    extensions = [MATRICES.encode()] if chip.matrices else []
    priorities = vk.array(c_float, [1])
    families = (
        each for each in (adapter.queue_family, adapter.transfer_family) if each is not None
    )
    queues = [vk.QueueInfo(family=each, count=1, priorities=priorities) for each in families]
    info = vk.DeviceInfo(
        next=vk.chain(*features),
        queue_count=len(queues),
        queues=vk.array(vk.QueueInfo, queues),
        count=len(extensions),
        extensions=vk.array(c_char_p, extensions),
    )
    return vk.create("CreateDevice", adapter.handle, info)
