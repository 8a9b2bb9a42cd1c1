"""Runs a graph's programs, from commands recorded when a step of their size first comes."""

import weakref
from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import ExitStack
from typing import Any

import numpy as np
from attrs import frozen

from magnitude.api import Choice, Floats, Graph, RowSampling, Span, Value
from magnitude.api import gpu as planning

from .commands import Commands, Spot
from .driver import Gpu
from .library import Library
from .lowering.task import CHOSEN
from .pages import Pool
from .program import Program, Waves, dispatches
from .recording import Call, record, submit
from .sampling import SUMMARIES, SUMMARIES_BYTES, sampling_waves
from .source import BATCH, DIRECT_ADDRESSES, Launch, Number, Source
from .weights import Weight

BATCH_BYTES = planning.BATCH_BYTES
_CHOSEN_BYTES = 4 * planning.MAX_SPANS
_WORKSPACE, _TABLES = "workspace", "the addresses that do not fit in push constants"
_SHORTEST_DEPTH = 4096
bucket = planning.bucket
Programs = planning.Programs[Program]


@frozen
class Machine:
    """A GPU with a model's weights on it."""

    gpu: Gpu
    library: Library
    weights: Mapping[Weight, Spot]
    threads: int


def fixed_sizes(programs: Programs) -> dict[Hashable, int]:
    """All that an executor allocates on the GPU, apart from pages."""
    sizes: dict[Hashable, int] = {
        BATCH: BATCH_BYTES,
        CHOSEN: _CHOSEN_BYTES,
        SUMMARIES: SUMMARIES_BYTES,
        _TABLES: sum(8 * len(launch.addresses) for _, launch in _overflowing(programs)),
        _WORKSPACE: programs.workspace_bytes,
    }
    return sizes | dict(programs.all_kept.items())


def _overflowing(programs: Programs) -> list[tuple[Program, Launch]]:
    launches = ((each, d.launch) for each in programs.all for d in dispatches(each.waves))
    return [each for each in launches if len(each[1].addresses) > DIRECT_ADDRESSES]


class VulkanExecutor:
    max_outputs = planning.MAX_SPANS

    def __init__(
        self, graph: Graph, programs: Programs, machine: Machine, choices: Mapping[Source, Choice]
    ) -> None:
        self._programs, self._machine, self._fed = programs, machine, graph.fed
        self._gpu = gpu = machine.gpu
        self.max_rows = gpu.chip.max_rows
        logits = graph.outputs.get("logits")
        self._waves = {program: program.tuned(choices) for program in programs.all}
        self._sampling = sampling_waves(logits, gpu.chip) if logits else []
        everything = dispatches(*self._waves.values(), self._sampling)
        machine.library.load((each.launch.source for each in everything), machine.threads)
        self._recorded: dict[Hashable, list[Commands]] = {}

        with ExitStack() as resources:

            def on_host(nbytes: int) -> Spot:
                return Spot(resources.enter_context(gpu.borrowed(nbytes, mapped=True)))

            blocks, spots = gpu.allocate_all(fixed_sizes(programs))
            resources.callback(gpu.free, *blocks)
            self._spots: dict[Hashable, Spot] = spots | dict(machine.weights.items())
            self.pools: list[Pool] = []
            for group in programs.groups:
                resources.callback((pool := Pool(gpu, group, self.pools)).close)
                self.pools.append(pool)
            self._outputs = {
                value: on_host(each.kept[value])
                for each in filter(None, (programs, programs.draft))
                for value in each.outputs.values()
            }
            self._feeding = on_host(programs.kept[graph.fed]) if graph.fed else None
            self._batches = [on_host(BATCH_BYTES) for _ in range(2)]
            self._reported = [on_host(_CHOSEN_BYTES) for _ in range(2)]
            self._tables = self._write_tables()
            self._free = weakref.finalize(self, _free, gpu, self._recorded, resources.pop_all())
            self._free.atexit = False
        vocabulary = logits.width if logits else 0
        writer = planning.BatchWriter(self.pools, self.max_rows, graph.token_limit, vocabulary)
        self._steps = planning.Steps(writer)

    @property
    def peak_device_bytes(self) -> int:
        return self._gpu.peak_bytes

    def feed(self, rows: Floats) -> None:
        fed, staging = self._fed, self._feeding
        if not (fed and staging) or len(rows) > self.max_rows or rows.shape[1:] != (fed.width,):
            raise ValueError("those are not rows of this segment's input")
        self._check_open()
        self._gpu.wait()  # the last rows may still be on their way
        staging.memory.bytes.view(np.float32)[: rows.size] = rows.ravel()
        with self._gpu.once() as commands:
            commands.copy(staging, self._spots[fed], 4 * rows.size)

    def run(self, spans: Sequence[Span]) -> Mapping[str, Floats]:
        return self._run(self._programs, spans)

    def draft(self, spans: Sequence[Span]) -> Mapping[str, Floats]:
        if not self._programs.draft:
            raise ValueError("the executor's graph has no draft")
        return self._run(self._programs.draft, spans)

    def start(
        self, spans: Sequence[Span], draws: Sequence[RowSampling]
    ) -> Callable[[], Sequence[int]]:
        ticket = self._launch(self._programs, spans, draws)
        reported = self._reported[self._steps.turn].memory

        def wait() -> Sequence[int]:
            self._check_open()
            self._gpu.wait(ticket)
            tokens: list[int] = reported.bytes.view(np.int32)[: len(draws)].tolist()
            return tokens

        return self._steps.started(len(draws), wait)

    def close(self) -> None:
        self.pools = []
        self._free()

    def describe(
        self, body: Program, spans: Sequence[Span], draws: Sequence[RowSampling] | None
    ) -> Commands:
        """The commands that send a step's batch to the GPU."""
        self._check_open()
        batch = self._steps.describe(spans, body.divisions, draws)
        staging = self._batches[self._steps.turn]
        staging.memory.bytes.data[: len(batch)] = batch
        with self._gpu.recording() as commands:
            commands.copy(staging, self._spots[BATCH], len(batch))
        return commands

    def spot_of(self, program: Program, place: Any) -> Spot:
        offsets = program.workspace[1]
        return self._spots[_WORKSPACE] + offsets[place] if place in offsets else self._spots[place]

    def calls(self, program: Program, waves: Waves, rows: int, depth: int) -> list[Call]:
        calls = []
        for wave in waves:
            for index, dispatch in enumerate(wave):
                launch, work = (
                    dispatch.launch,
                    dispatch.job.work(rows, depth) if dispatch.job else 0,
                )
                direct = launch.addresses[:DIRECT_ADDRESSES]
                addresses = [self._address_of(program, place) for place in direct]
                addresses += [self._tables[launch]] if launch in self._tables else []
                pipeline = self._machine.library[launch.source]
                calls.append(Call(pipeline, addresses, range(launch.blocks(rows)), work, not index))
        return calls

    def _address_of(self, program: Program, place: Hashable) -> int:
        return place.value if isinstance(place, Number) else self.spot_of(program, place).address

    def _write_tables(self) -> dict[Launch, int]:
        tables, words = {}, list[int]()
        for program, launch in _overflowing(self._programs):
            tables[launch] = self._spots[_TABLES].address + 8 * len(words)
            words += (self._address_of(program, p) for p in launch.addresses[DIRECT_ADDRESSES:])
        if words:
            self._gpu.upload(self._spots[_TABLES], np.array(words, np.uint64).view(np.uint8))
        return tables

    def _check_open(self) -> None:
        if not self._free.alive:
            raise ValueError("the executor is closed")

    def _run(self, programs: Programs, spans: Sequence[Span]) -> dict[str, Floats]:
        self._gpu.wait(self._launch(programs, spans, None))

        # Copies, since mapped memory ends with the executor, and may be slow to read more than
        # once.
        def rows_of(value: Value) -> Floats:
            floats = self._outputs[value].memory.bytes.view(np.float32)
            return floats[: _floats_of(value, spans)].reshape(-1, value.width).copy()

        return {name: rows_of(value) for name, value in programs.outputs.items()}

    def _launch(
        self,
        programs: Programs,
        spans: Sequence[Span],
        draws: Sequence[RowSampling] | None,
    ) -> int:
        """Returns what to wait for. Without `draws`, the outputs themselves come back."""
        rows, count = bucket(sum(len(s.tokens) for s in spans)), sum(s.outputs for s in spans)
        body = programs.body(rows)
        before = self.describe(body, spans, draws)
        depth = bucket(max(_SHORTEST_DEPTH, *(span.start + len(span.tokens) for span in spans)))
        # A recording cannot be submitted again while it runs, so steps that overlap take turns.
        key = body, rows, bucket(count), depth, None if draws is None else self._steps.turn
        if key not in self._recorded:
            calls = self.calls(body, self._waves[body], rows, depth)
            if count:
                tail = programs.tail(count)
                waves = *self._waves[tail], *(self._sampling if draws else ())
                calls += self.calls(tail, waves, bucket(count), depth)
            self._recorded[key] = record(self._gpu, calls)
        with self._gpu.recording() as after:
            if draws:
                after.copy(self._spots[CHOSEN], self._reported[self._steps.turn], 4 * count)
            for value in set(programs.outputs.values()) if draws is None else ():
                if floats := _floats_of(value, spans):
                    after.copy(self._spots[value], self._outputs[value], 4 * floats)
        return submit(self._gpu, before, self._recorded[key], after)


def _floats_of(output: Value, spans: Sequence[Span]) -> int:
    return output.width * sum(s.outputs if output.selected else len(s.tokens) for s in spans)


def _free(gpu: Gpu, recorded: Mapping[Any, Sequence[Commands]], resources: ExitStack) -> None:
    with resources:
        for commands in recorded.values():
            gpu.discard(*commands)
