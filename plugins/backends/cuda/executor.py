"""Runs a graph's programs: one CUDA graph a step, recorded when a step of its size first comes."""

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from itertools import accumulate, chain
from typing import Any

import numpy as np
from attrs import frozen

from magnitude.api import Bytes, Capabilities, Choice, Floats, Graph, Value, round_up

from ..gpu import (
    BATCH_BYTES,
    MAX_SPANS,
    REPORT,
    SAMPLED,
    Exchange,
    ExpertCache,
    GpuExecutor,
    GpuSampling,
    GpuStep,
    Outcomes,
    Programs,
    segments,
)
from .driver import Call, Gpu, Handle
from .library import Library
from .outcomes import CHOOSING, stage_outcomes
from .pages import Pool
from .program import Program
from .sampling import REPORTED, SamplingKernels, sampling_sizes
from .source import Launch, Source
from .triton_ops.op import TritonSource
from .weights import Weight


@frozen
class CudaModel:
    """A GPU with a model's weights on it."""

    gpu: Gpu
    library: Library
    weights: Mapping[Weight, int]
    threads: int
    expert_cache: ExpertCache | None = None


def fixed_sizes(programs: Programs[Program]) -> dict[Hashable, int]:
    """The bytes of everything that an executor allocates on the GPU, apart from pages."""
    sizes: dict[Hashable, int] = {
        "batch": BATCH_BYTES,
        "workspace": programs.workspace_bytes,
        SAMPLED: 4 * MAX_SPANS,
        **(sampling_sizes(logits) if (logits := programs.outputs.get("logits")) else {}),
    }
    return {key: round_up(size, 256) for key, size in (*sizes.items(), *programs.all_kept.items())}


class CudaExecutor(GpuExecutor[Program]):
    capabilities = Capabilities(
        inputs=True, draft_graphs=True, sampling=True, overlap=True, expert_offloading=True
    )
    chooses_outcomes = True

    def __init__(
        self,
        graph: Graph,
        programs: Programs[Program],
        model: CudaModel,
        choices: Mapping[Source, Choice],
    ) -> None:
        self._model = model
        gpu = model.gpu
        self._gpu, self._library, self._programs = gpu, model.library, programs
        logits = graph.outputs.get("logits")
        self._sampling = SamplingKernels(logits) if logits else None
        self._recorded: dict[Hashable, list[tuple[Handle, Exchange | None]]] = {}
        self.choose(choices)

        with ExitStack() as resources:

            def on_host(size: int) -> Bytes:
                resources.callback(gpu.free_host, memory := gpu.allocate_host(size))
                return memory

            sizes = fixed_sizes(programs)
            resources.callback(gpu.free, whole := gpu.allocate(sum(sizes.values())))
            self._addresses: dict[Hashable, int] = {}
            self._addresses |= model.weights.items()
            self._addresses |= model.expert_cache.places.items() if model.expert_cache else ()
            self._addresses |= zip(sizes, accumulate(sizes.values(), initial=whole), strict=False)
            pools: list[Pool] = []
            for group in programs.groups:
                resources.callback((pool := Pool(gpu, group, pools)).close)
                pools.append(pool)
                self._addresses |= {state: pool.address + at for state, at in group.offsets.items()}
            self._outputs = {
                value: on_host(each.kept[value]).view(np.float32).reshape(-1, value.width)
                for each in filter(None, (programs, programs.draft))
                for value in each.outputs.values()
            }
            self._batches, self._descriptions = on_host(4 * BATCH_BYTES).reshape(2, 2, -1)
            self._reported = on_host(2 * REPORT.itemsize).reshape(2, -1)
            resources.callback(_discard, gpu, self._recorded)
            super().__init__(graph, programs, pools, resources, model.expert_cache)

    def choose(self, choices: Mapping[Source, Choice]) -> None:
        _discard(self._gpu, self._recorded)
        launches = {program: program.launches(choices) for program in self._programs.all}
        sampling = self._sampling.all if self._sampling else ()
        everything = chain(*launches.values(), sampling, [CHOOSING] if self._programs.draft else ())
        self._library.load((each.source for each in everything), self._model.threads)
        self.launches = launches

    def peak_device_bytes(self) -> int:
        return self._gpu.peak_bytes

    def close(self) -> None:
        self._outputs = {}
        super().close()

    def launch(self, step: GpuStep[Program]) -> None:
        gpu = self._gpu
        if step.outcomes:
            self._choose_among(step.outcomes)
        else:
            self.upload_step(step)
        for key in step.recordings:
            if key not in self._recorded:
                parts = [(self.calls(p, self.launches[p], rows), p.cuts) for p, rows in key]
                self._recorded[key] = [(gpu.record(calls), end) for calls, end in segments(parts)]
            for graph, end in self._recorded[key]:
                gpu.replay(graph)
                self.exchange(end, step)
        for value, count in step.downloads.items():
            if count:
                gpu.download(self.downloaded(value, count), self._addresses[value])

    def launch_sampling(self, sampling: GpuSampling) -> None:
        assert self._sampling
        self._upload(self._descriptions, sampling.description)
        key = sampling.recording, self.turn
        if key not in self._recorded:
            calls = self.calls(None, self._sampling.needed_for(sampling), sampling.outputs)
            self._recorded[key] = [(self._gpu.record(calls), None)]
        self._gpu.replay(self._recorded[key][0][0])

    def mark(self) -> Callable[[], None]:
        return partial(self._gpu.wait, self._gpu.mark())

    def report(self, turn: int) -> Bytes:
        report: Bytes = self._reported[turn]
        return report

    def downloaded(self, output: Value, rows: int) -> Floats:
        return self._outputs[output][:rows]

    def upload_step(self, step: GpuStep[Program]) -> None:
        self.upload_batch(step.batch)
        for value, rows in step.inputs.items():
            self._gpu.upload(self._addresses[value], rows)

    def upload_batch(self, batch: memoryview) -> None:
        self._upload(self._batches, batch)

    def _choose_among(self, outcomes: Outcomes) -> None:
        parts: dict[Hashable, Sequence[memoryview]] = {"batch": outcomes.batches}
        for value, each in outcomes.inputs.items():
            parts[value] = [rows.data.cast("B") for rows in each]
        staging = self._batches[self.turn]
        self._gpu.enter()
        for place, own in parts.items():
            launch, staging = stage_outcomes(staging, outcomes.drafted, own, self._addresses[place])
            self._gpu.launch(*self.calls(None, [launch], 1))

    def _upload(self, stagings: Bytes, words: memoryview) -> None:
        staging = stagings[self.turn, : len(words)]
        staging.data[:] = words
        self._gpu.enter()
        self._gpu.upload(self._addresses["batch"], staging)

    def address_of(self, program: Program | None, place: Hashable) -> int:
        if program and place in program.workspace[1]:
            return self._addresses["workspace"] + program.workspace[1][place]
        if isinstance(place, int):
            return place
        if place == REPORTED:
            return int(self._reported[self.turn].ctypes.data)
        return self._addresses[place]

    def calls(self, program: Program | None, launches: Iterable[Launch], rows: int) -> list[Call]:
        calls: list[Call] = []
        for launch in launches:
            if isinstance(launch.source, TritonSource):
                pointers = [self.address_of(program, each) for each in launch.addresses]
                calls.append(self._library[launch.source].call(pointers, rows))
                continue
            first_blocks = list(accumulate((blocks(rows) for blocks in launch.sections), initial=0))
            addresses = (self.address_of(program, each) for each in ("batch", *launch.addresses))
            words = [*addresses, *first_blocks]
            calls.append((self._library[launch.source], launch.source, first_blocks[-1], words))
        return calls


def _discard(gpu: Gpu, recorded: dict[Any, list[tuple[Handle, Exchange | None]]]) -> None:
    """Runs before any memory is freed, and so waits for the steps that may still use it."""
    gpu.enter()
    gpu.synchronize()
    while recorded:
        for graph, _ in recorded.popitem()[1]:
            gpu.discard(graph)
