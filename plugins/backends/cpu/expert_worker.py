"""Computes the experts that a GPU misses, from the one copy that the GPU also uploads."""

from array import array
from collections.abc import Mapping

import numpy as np

from magnitude.api import Device, ExpertArrays, Experts, Graph, Tensor, fusion

from . import lowering
from .isa import Isa
from .library import Argument, Libraries
from .memory import allocate
from .model import CpuModel
from .packing import sort_tensors
from .program import Program, ThreadPool
from .workspace import Workspace


class CpuExpertWorker:
    def __init__(
        self, layers: Mapping[Experts, ExpertArrays], isa: Isa, libraries: Libraries, threads: int
    ) -> None:
        self._chosen, self._batch = np.zeros(1, np.int64), array("q", [0, 0, 0, 0])
        graphs = {experts: Graph.of_experts(experts) for experts in layers}
        nodes = {experts: fusion.fuse(graph) for experts, graph in graphs.items()}
        rows = max((len(arrays.source) for arrays in layers.values()), default=0)
        workspace = Workspace([node for own in nodes.values() for node in own], (), rows)
        stored: dict[Tensor, dict[str, Argument]] = {}
        for experts, arrays in layers.items():
            inputs, (output,) = graphs[experts].inputs, graphs[experts].outputs.values()
            workspace.values[inputs["source"]] = arrays.source
            workspace.values[inputs["indices"]] = arrays.indices
            workspace.values[output] = arrays.output
            for tensor, offset in experts.offsets.items():
                stored[tensor] = {
                    "weights": arrays.stored[0, offset:],
                    "matrix_stride": experts.stored_bytes,
                    "route_count": self._chosen,
                }
        small = (tensor for graph in graphs.values() for tensor in sort_tensors(graph)[1])
        floats = {tensor: np.ascontiguousarray(tensor.floats()) for tensor in small}
        pool = ThreadPool(libraries, threads)
        model = CpuModel("", isa, libraries, pool, allocate(0), {}, floats, stored=stored)
        context = lowering.Context(model, workspace, (), Device.kv_formats[0])
        choice = {"strips": 1, "tokens": 8 if isa.registers > 16 else 6}
        launches = {
            experts: lowering.chained(
                launch for node in own for launch in lowering.lower(context, node, choice)
            )
            for experts, own in nodes.items()
        }
        libraries.load(launch.source for own in launches.values() for launch in own)
        self._programs = {
            experts: Program(own, libraries, pool) for experts, own in launches.items()
        }
        self.finish = pool.finish

    def start(self, experts: Experts, rows: int, chosen: int) -> None:
        self.finish()
        self._batch[0], self._chosen[0] = rows, chosen
        self._programs[experts].start(self._batch)
