"""This computer's processor, as a device."""

import platform
import time
from array import array
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from magnitude.api import (
    Choice,
    Footprint,
    Graph,
    KVFormat,
    Plan,
    Tensor,
    Tunable,
    available_memory,
    digest,
    fusion,
    usable_cores,
)

from .batch import MAX_ROWS
from .compiler import Compiler, Source
from .layout import pack_source
from .library import Libraries
from .machine import Machine
from .memory import allocate
from .packing import matrices, pack_matrices
from .pages import Pool
from .plan import CpuPlan
from .program import POOL, Launch, Program, ThreadPool
from .trials import tunables
from .workspace import Workspace


class CpuDevice:
    kv_formats = (KVFormat("k8v4", 8, 4), KVFormat("k8v8", 8, 8), KVFormat("f16", 16, 16))

    def __init__(self, threads: int | None) -> None:
        self.threads = threads or usable_cores()
        self._compiler = Compiler()
        self._libraries = Libraries(self._compiler, self.threads)
        self.name = f"{_processor_name()} ({self._compiler.isa.name})"

    def available_memory(self) -> int:
        return available_memory()

    def footprint(self, graph: Graph, kv: KVFormat) -> Footprint:
        groups = graph.state_groups.items()
        return Footprint(
            weights=sum(tensor.nbytes for tensor in graph.tensors),
            workspace=Workspace(fusion.fuse(graph), graph.outputs.values()).nbytes,
            pages=[(kind, Pool(kind, states, kv).page_bytes) for kind, states in groups],
            max_rows=MAX_ROWS,
        )

    def load(self, graph: Graph) -> "CpuWeights":
        isa, libraries, packed = self._compiler.isa, self._libraries, matrices(graph)
        libraries.load([POOL, *map(pack_source, {tensor.format for tensor in packed})])
        weights: dict[Tensor, NDArray[Any]] = {}
        weights |= pack_matrices(packed, libraries, isa.lanes, self.threads)
        weights |= {tensor: tensor.floats() for tensor in graph.tensors if tensor not in weights}
        identity = digest(self.name, self._compiler.identity)
        pool = ThreadPool(libraries, self.threads)
        return CpuWeights(graph, Machine(identity, isa, libraries, pool, weights))

    def measure_bandwidth(self) -> float:
        data = allocate(max(min(256, available_memory() >> 22), 1) << 20)
        data.fill(1)
        pool, fastest = ThreadPool(self._libraries, self.threads), float("inf")
        for streams in (1, 2, 4):
            for prefetch in (1024, 2048, 4096):
                args = {"data": data, "bytes": len(data), "streams": streams, "prefetch": prefetch}
                program = Program([Launch(Source("bandwidth"), args)], self._libraries, pool)
                for _ in range(3):
                    start = time.perf_counter()
                    program.run(array("q", [0, 0, 0, 0]))
                    fastest = min(fastest, time.perf_counter() - start)
        return len(data) / fastest


class CpuWeights:
    def __init__(self, graph: Graph, machine: Machine) -> None:
        self._graph = graph
        self._machine = machine

    def tunables(self, kv: KVFormat, memory: int) -> Sequence[Tunable]:
        return tunables(self._graph, self._machine, kv, memory)

    def plan(self, kv: KVFormat, choices: Mapping[str, Choice]) -> Plan:
        return CpuPlan(self._graph, self._machine, kv, choices)

    def close(self) -> None:
        self.__dict__.clear()


def _processor_name() -> str:
    with suppress(OSError):
        for line in Path("/proc/cpuinfo").read_text().splitlines():
            if line.startswith("model name"):
                return line.partition(":")[2].strip()
    return platform.processor() or platform.machine()
