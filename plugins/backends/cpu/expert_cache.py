"""Expert offloading: a cache of experts, read from their file as they are chosen."""

import ctypes
import weakref
from collections.abc import Sequence

import numpy as np

from magnitude.api import Bytes, Experts, Graph, Tensor

from .compiler import Source
from .library import Argument, Libraries
from .memory import allocate
from .packing import Packer
from .program import Launch

_Read = ctypes.CFUNCTYPE(None, ctypes.c_int64, ctypes.c_int64, ctypes.c_int64)


def slot_bytes(graph: Graph) -> int:
    return sum(tensor.nbytes // experts.count for tensor, experts in graph.offloaded.items())


def overflow_bytes(graph: Graph) -> int:
    layers = graph.offloaded.values()
    return max((sum(tensor.nbytes for tensor in each.tensors) for each in layers), default=0)


class _Layer:
    def __init__(self, experts: Experts, slots: int) -> None:
        self.tensors = experts.tensors
        self.capacity = min(slots, experts.count)
        self.slot_of = np.empty(experts.count, np.int32)
        self.held = np.empty(self.capacity, np.int32)
        self.used_at = np.empty(self.capacity, np.int64)
        self.missing = np.zeros(1 + experts.count, np.int32)
        self.forget()

    def forget(self) -> None:
        self.slot_of[:] = self.held[:] = -1
        self.used_at[:] = 0


class ExpertCache:
    """The slots start empty, and a model's executors share them."""

    def __init__(self, graph: Graph, slots: int, libraries: Libraries, lanes: int) -> None:
        self._layers = [_Layer(each, slots) for each in dict.fromkeys(graph.offloaded.values())]
        self._index = {t: i for i, layer in enumerate(self._layers) for t in layer.tensors}
        self._packers = {tensor: Packer(tensor, libraries, lanes) for tensor in graph.offloaded}
        self.counts = np.zeros(3, np.int64)
        """The counters that kernels/assign.c keeps."""
        self._slots: dict[Tensor, Bytes] = {}
        self._overflow: dict[Tensor, Bytes] = {}
        sizes = [[self._packers[t].nbytes for t in layer.tensors] for layer in self._layers]
        overflow = allocate(max(map(sum, sizes)))
        for layer in self._layers:
            unused = overflow
            for tensor in layer.tensors:
                packer = self._packers[tensor]
                self._slots[tensor] = allocate(layer.capacity * packer.matrix_bytes)
                self._overflow[tensor], unused = unused[: packer.nbytes], unused[packer.nbytes :]
        self._failure: BaseException | None = None
        own = weakref.proxy(self)  # A cycle would keep the slots until the next collection.
        self._callback = _Read(lambda *arguments: own._read(*arguments))

    def __contains__(self, tensor: Tensor) -> bool:
        return tensor in self._index

    def weights(self, tensor: Tensor) -> dict[str, Argument]:
        """Where kernels/matmul.c finds them."""
        slot_of = self._layers[self._index[tensor]].slot_of
        overflow = self._overflow[tensor]
        return {"weights": self._slots[tensor], "overflow": overflow, "slot_of": slot_of}

    def launches(
        self, weights: Sequence[Tensor], routes: Bytes, sizes: dict[str, Argument]
    ) -> list[Launch]:
        """What comes between routing and a layer's first matmul. Later matmuls need nothing."""
        index = self._index[weights[0]]
        layer = self._layers[index]
        if layer.tensors[0] not in weights:
            return []
        shared = {**sizes, "missing": layer.missing}
        tables = {name: getattr(layer, name) for name in ("slot_of", "held", "used_at", "capacity")}
        read = ctypes.cast(self._callback, ctypes.c_void_p).value
        fetch = {"read": read, "layer": index, "tensors": len(layer.tensors)}
        return [
            Launch(Source("assign"), shared | tables | {"routes": routes, "counts": self.counts}),
            Launch(Source("fetch"), shared | fetch),
        ]

    def check(self) -> None:
        """Raises what a read raised during the last step, which native code could not."""
        failure, self._failure = self._failure, None
        if failure:
            for layer in self._layers:
                layer.forget()
            raise failure

    def _read(self, index: int, which: int, expert: int) -> None:
        try:
            layer = self._layers[index]
            tensor, slot = layer.tensors[which], int(layer.slot_of[expert])
            memory, place = (self._overflow, expert) if slot < 0 else (self._slots, slot)
            packer = self._packers[tensor]
            tiles = memory[tensor][place * packer.matrix_bytes :][: packer.matrix_bytes]
            if not self._failure:
                packer.pack_matrix(expert, tiles)
        except BaseException as error:
            self._failure = error
