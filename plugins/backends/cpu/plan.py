"""A graph as programs for the thread pool."""

from collections.abc import Mapping, Sequence
from functools import cache

from magnitude.api import Choice, Floats, Graph, KVFormat, Span, fusion

from . import lowering
from .batch import MAX_OUTPUTS, MAX_ROWS, encode_batch
from .machine import Machine
from .pages import Pool
from .parameters import TunedStep, Workload, signature, space
from .program import Launch
from .workspace import Workspace

# The kernels for (projections, attention): one token; one token each of several sequences; more.
_MIXES: Sequence[tuple[Workload, Workload]] = (
    ("decode", "decode"),
    ("prefill", "decode"),
    ("prefill", "prefill"),
)


class CpuPlan:
    max_rows = MAX_ROWS
    max_outputs = MAX_OUTPUTS

    def __init__(
        self, graph: Graph, machine: Machine, kv: KVFormat, choices: Mapping[str, Choice]
    ) -> None:
        steps = fusion.fuse(graph)
        workspace = Workspace(steps, graph.outputs.values())
        self.pools = [Pool(kind, states, kv) for kind, states in graph.state_groups.items()]
        self._outputs = {name: workspace.values[value] for name, value in graph.outputs.items()}
        self._token_limit = graph.token_limit
        context = lowering.Context(machine, workspace, self.pools, kv)
        chosen: dict[object, Choice] = {}

        def choice(step: TunedStep, workload: Workload) -> Choice:
            alike = signature(step), workload
            if alike not in chosen:
                default = {name: v[0] for name, v in space(step, workload, machine.isa).items()}
                chosen[alike] = choices.get(machine.tuning_key(step, workload, kv), default)
            return chosen[alike]

        @cache
        def lower(step: fusion.Step, workload: Workload | None) -> Sequence[Launch]:
            tuned = choice(step, workload) if workload and isinstance(step, TunedStep) else {}
            return lowering.lower(context, step, tuned)

        programs = []
        for projections, attention in _MIXES:
            launches = list(lowering.angles(context))
            workloads: dict[type, Workload] = {
                fusion.Projection: projections,
                fusion.Attend: attention,
            }
            for step in steps:
                launches += lower(step, workloads.get(type(step)))
            programs.append(lowering.chained(launches))
        machine.libraries.load(launch.source for launches in programs for launch in launches)
        self._programs = [machine.program(launches) for launches in programs]

    def run(self, spans: Sequence[Span]) -> Mapping[str, Floats]:
        batch = encode_batch(spans, self.pools, self._token_limit)
        rows, outputs = batch[0], batch[1]
        self._programs[0 if rows == 1 else 1 if rows == len(spans) else 2].run(batch)
        return {name: buffer[:outputs] for name, buffer in self._outputs.items()}

    def close(self) -> None:
        self.pools, self._programs, self._outputs = [], [], {}
