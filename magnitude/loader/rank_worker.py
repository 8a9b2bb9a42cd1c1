"""A worker, as every rank but 0 is: it runs a pipeline stage of its own copy of the model."""

import signal
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import ExitStack
from typing import Any

import numpy as np
from attrs import asdict, astuple

from magnitude.catalog.resolve import open_checkpoint
from magnitude.errors import InsufficientMemoryError, MagnitudeError, OptionError
from magnitude.graph.graph import STAGE_OUTPUT
from magnitude.graph.partition import Layers
from magnitude.interfaces.backend import DeviceWeights, KVFormat
from magnitude.interfaces.executor import Executor, Span
from magnitude.interfaces.registry import installed
from magnitude.interfaces.tuner import Choice
from magnitude.loader.model_spec import ModelSpec
from magnitude.loader.options import EngineOptions
from magnitude.loader.placement.devices import open_numbered, rank_budget
from magnitude.loader.placement.distributed import messages
from magnitude.loader.placement.distributed.link import (
    NOTHING,
    SILENCE_SECONDS,
    Message,
    RankLink,
    join,
)
from magnitude.loader.tuning.kernels import (
    allowed_seconds,
    starting_from,
    stored_choices,
    tune_kernels,
)
from magnitude.loader.tuning.self_check import safe_choices
from magnitude.utils.log import log
from magnitude.weights.formats import Bytes


def work_unless_first(models: Sequence[str], options: EngineOptions) -> bool:
    """Returns False at once on rank 0, and on the others True when rank 0 has left."""
    if len(models) != 1:
        raise OptionError("--devices torchrun serves exactly one MODEL")
    # Python's own handler would not run until all have joined, or the next message has come.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    if not join()[0]:
        return False
    link, worker = RankLink(0), RankWorker(models[0], options)
    with ThreadPoolExecutor(1) as thread:
        while (request := link.receive(patient=True))[0].get("verb") != "leave":
            answer = thread.submit(worker.answer, *request)
            while not wait([answer], SILENCE_SECONDS / 5).done:
                link.send({"busy": True})
            link.send(*answer.result())
    return True


class RankWorker:
    """Answers each of rank 0's verbs with its `on_` method. It opens nothing before the first
    request, so that rank 0 hears of a download or a failure."""

    def __init__(self, name: str, options: EngineOptions) -> None:
        self._name, self._options = name, options
        self._executors: dict[int, _CheckedExecutor] = {}
        self._loaded = ExitStack()
        self._weights: DeviceWeights
        self._choices: dict[str, Choice] = {}

    def answer(self, request: Message, data: Bytes) -> tuple[Message, Bytes]:
        try:
            verb = request.pop("verb", None)
            if verb == "run":
                return {}, self._run(data, **request)
            if not (handler := getattr(self, f"on_{verb}", None)):
                raise MagnitudeError(f"rank 0 asked for {verb!r:.40}: is it the same release?")
            return handler(**request) or {}, NOTHING
        except Exception as error:
            text = str(error) if isinstance(error, MagnitudeError) else repr(error)
            log.error("%s", text)
            return {"error": text, "memory": isinstance(error, InsufficientMemoryError)}, NOTHING

    def on_describe(self) -> Message:
        budget = rank_budget(installed(), self._options, open_numbered, join()[0])
        self._device = device = budget.device
        opened, draft_graphs = open_checkpoint(self._name), device.capabilities.draft_graphs
        self._spec = ModelSpec(opened, self._options, installed(), draft_graphs)
        self._model = Layers(self._spec.graph)
        return messages.write_budget(budget) | {
            "threads": device.threads,
            "bandwidth": round(device.measure_bandwidth()),
            "capabilities": asdict(device.capabilities),
            "kv_formats": [*map(astuple, device.kv_formats)],
        }

    def on_footprint(self, kind: str, layers: Sequence[int] | None, kv: Sequence[Any]) -> Message:
        graph = self._model.stage(range(*layers)) if layers else self._model.graph
        if kind != messages.signature(graph):
            raise MagnitudeError(
                "it has another model, release, --quantize or --draft than machine 0"
            )
        found = self._device.footprint(graph, KVFormat(*kv))
        return asdict(found, recurse=False) | {"pages": [size for _, size in found.pages]}

    def on_state_bytes(self, state: str, kv: Sequence[Any]) -> Message:
        states = {repr(s): s for group in self._model.graph.state_groups.values() for s in group}
        return {"bytes": self._device.state_bytes(states[state], KVFormat(*kv))}

    def on_load(self, weights: str, layers: Sequence[int]) -> None:
        self.on_unload()
        self._spec.encode_weights(self._device.threads)
        start, stop = layers
        self._stage = self._model.stage(range(start, stop))
        if weights != messages.sample(self._stage):
            raise MagnitudeError("it has another model's weights than machine 0")
        self._weights = self._device.load(self._stage)
        self._loaded.callback(self._weights.close)
        log.info("Running layers %d-%d on %s.", start + 1, stop, self._device.name)

    def on_tune(self, kv: Sequence[Any], memory: int) -> None:
        safe, tuner = safe_choices(self._weights, KVFormat(*kv)), installed().tuner
        kernels = starting_from(self._weights.tunables(KVFormat(*kv), memory), safe)
        if len(stored_choices(kernels)) < len(kernels) and tuner and allowed_seconds():
            self._weights.compile(KVFormat(*kv), safe).close()
            tune_kernels(kernels, tuner, allowed_seconds())
        self._choices = safe | stored_choices(kernels)

    def on_compile(self, kv: Sequence[Any]) -> Message:
        number = max(self._executors, default=0) + 1
        executor = self._weights.compile(KVFormat(*kv), self._choices)
        self._executors[number] = _CheckedExecutor(executor)
        limits = {"max_rows": executor.max_rows, "max_outputs": executor.max_outputs}
        return limits | {"executor": number, "pages": [pool.page_bytes for pool in executor.pools]}

    def _run(
        self, inputs: Bytes, executor: int, changes: Sequence[Any], spans: Sequence[Any]
    ) -> Bytes:
        return self._executors[executor].run(
            changes, messages.read_spans(self._stage, spans, inputs)
        )

    def on_close(self, executor: int) -> None:
        self._executors.pop(executor).executor.close()

    def on_unload(self) -> None:
        for number in [*self._executors]:
            self.on_close(number)
        self._loaded.close()
        self._choices = {}


class _CheckedExecutor:
    """An executor for rank 0's steps. Kernels take a page's number on trust, so those in
    messages are checked here."""

    def __init__(self, executor: Executor) -> None:
        self.executor = executor
        self._committed: list[set[int]] = [set() for _ in executor.pools]
        self._spoiled: Exception | None = None

    def run(self, changes: Sequence[Any], spans: Sequence[Span]) -> Bytes:
        try:
            for change in () if self._spoiled else changes:
                self._change(*change)
        except Exception as error:
            self._spoiled = error
        if self._spoiled:  # Rank 0 believes in pages that are not here.
            raise MagnitudeError(f"its cache failed ({self._spoiled}): start all machines again")
        for span in spans:
            for committed, table in zip(self._committed, span.tables, strict=True):
                if not committed.issuperset(table.pages):
                    raise ValueError("a step names a page that was never committed")
        return (
            np.ascontiguousarray(self.executor.run(spans)[STAGE_OUTPUT], "<f4")
            .view(np.uint8)
            .ravel()
        )

    def _change(self, index: int, verb: str, pages: Sequence[int]) -> None:
        pool, committed = self.executor.pools[index], self._committed[index]
        match verb, pages:
            # The lowest free page is always taken, so numbers never outrun their count.
            case "commit", [int(page)] if 0 <= page <= len(committed):
                pool.commit(page)
                committed.add(page)
            case "release", [int(page)] if page in committed:
                pool.release(page)
                committed.remove(page)
            case "copy", [int(source), int(target)] if committed >= {source, target}:
                pool.copy(source, target)
            case _:
                raise ValueError("an impossible change of pages was asked for")
