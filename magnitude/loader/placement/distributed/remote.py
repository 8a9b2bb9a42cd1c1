"""Rank 0's stand-ins for a worker's device, weights, executor and pools."""

import atexit
import threading
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cache

from attrs import astuple

from magnitude.errors import InsufficientMemoryError, MagnitudeError, OptionError
from magnitude.graph.graph import STAGE_OUTPUT, Graph
from magnitude.graph.state import Retention, State
from magnitude.interfaces.backend import Device, Footprint, KVFormat
from magnitude.interfaces.executor import Capabilities, Executor, PagePool, Span
from magnitude.interfaces.registry import Registry
from magnitude.interfaces.tuner import Choice, Tunable
from magnitude.loader.options import EngineOptions
from magnitude.loader.placement.devices import (
    DeviceBudget,
    DeviceSet,
    open_numbered,
    rank_budget,
    rank_devices,
)
from magnitude.loader.placement.distributed import messages
from magnitude.loader.placement.distributed.link import NOTHING, LostError, Message, RankLink, join
from magnitude.loader.placement.distributed.messages import counts
from magnitude.weights.formats import Bytes, Floats


def open_ranks(registry: Registry, options: EngineOptions) -> DeviceSet[Device]:
    if join()[0]:
        raise OptionError("only `magnitude serve` runs on the ranks after the first")
    return rank_devices([rank_budget(registry, options, open_numbered), *_workers()])


@cache
def _workers() -> list[DeviceBudget[Device]]:
    return [RemoteDevice(RankLink(rank)).connect() for rank in range(1, join()[1])]


class RemoteDevice(Device):
    """A worker's device. The worker has its own copy of the model, so a graph is sent as the
    numbers of its layers. Any thread may use it."""

    def __init__(self, link: RankLink) -> None:
        self._link, self._lock, self.reading = link, threading.Lock(), link.reading

    def connect(self) -> DeviceBudget[Device]:
        """Has the worker open its device and its model. This comes before any other call."""
        atexit.register(self._leave)
        said, _ = self.ask("describe")
        with self.reading():
            self.name, self.capabilities = str(said["name"]), Capabilities(**said["capabilities"])
            self.kv_formats = [KVFormat(*each) for each in said["kv_formats"]]
            self.threads, self._limit, self._bandwidth = counts(
                [said["threads"], said["limit"], said["bandwidth"]]
            )
            return messages.read_budget(said, self, self._link.rank)

    def ask(self, verb: str, data: Bytes = NOTHING, **arguments: object) -> tuple[Message, Bytes]:
        with self._lock:
            try:
                self._link.send({"verb": verb, **arguments}, data)
                while "busy" in (reply := self._link.receive())[0]:
                    pass
            except BaseException:  # After Ctrl-C, the next request would get this one's answer.
                self._link.give_up("a request to it was interrupted")
                raise
        if problem := reply[0].get("error"):
            kind = InsufficientMemoryError if reply[0].get("memory") else MagnitudeError
            raise kind(f"machine {self._link.rank}: {problem}")
        return reply

    def available_memory(self) -> int:
        return self._limit

    def measure_bandwidth(self) -> float:
        return self._bandwidth

    def footprint(self, graph: Graph, kv: KVFormat) -> Footprint:
        said, _ = self.ask(
            "footprint", kind=messages.signature(graph), layers=_ends(graph), kv=astuple(kv)
        )
        with self.reading():
            weights, workspace, rows = counts(
                [said["weights"], said["workspace"], said["max_rows"]]
            )
            pages = list(zip(graph.state_groups, counts(said["pages"]), strict=True))
        return Footprint(weights, workspace, pages, rows)

    def state_bytes(self, state: State, kv: KVFormat) -> int:
        said, _ = self.ask("state_bytes", state=repr(state), kv=astuple(kv))
        with self.reading():
            return counts([said["bytes"]])[0]

    def load(self, graph: Graph) -> "_RemoteWeights":
        self.ask("load", weights=messages.sample(graph), layers=_ends(graph))
        return _RemoteWeights(self, graph)

    def _leave(self) -> None:
        with suppress(LostError):
            if self._lock.acquire(timeout=1):
                self._link.send({"verb": "leave"})


def _ends(graph: Graph) -> tuple[int, int] | None:
    """The first layer of a pipeline stage, and the one after its last. None means a whole model."""
    return (layers.start, layers.stop) if (layers := graph.stage_layers) else None


class _RemoteWeights:
    def __init__(self, device: RemoteDevice, graph: Graph) -> None:
        self._device, self._graph = device, graph

    def tunables(self, kv: KVFormat, memory: int) -> Sequence[Tunable]:
        """There are none here: each worker tunes its own kernels, and keeps the results."""
        self._device.ask("tune", kv=astuple(kv), memory=memory)
        return ()

    def compile(self, kv: KVFormat, choices: Mapping[str, Choice]) -> Executor:
        return _RemoteExecutor(self._device, self._graph, kv)

    def close(self) -> None:
        with suppress(LostError):
            self._device.ask("unload")


class _RemoteExecutor(Executor):
    capabilities = Capabilities(inputs=True)

    def __init__(self, device: RemoteDevice, graph: Graph, kv: KVFormat) -> None:
        said, _ = device.ask("compile", kv=astuple(kv))
        self._device, self._graph, self._width = device, graph, graph.outputs[STAGE_OUTPUT].width
        self._changes: list[tuple[int, str, Sequence[int]]] = []
        with device.reading():
            self._number, self.max_rows, self.max_outputs = counts(
                [said["executor"], said["max_rows"], said["max_outputs"]]
            )
            groups = enumerate(zip(graph.state_groups, counts(said["pages"]), strict=True))
            self.pools = [_RemotePool(self._changes, index, *group) for index, group in groups]

    def run(self, spans: Sequence[Span]) -> Mapping[str, Floats]:
        inputs = messages.write_inputs(self._graph, spans)
        changes = self._changes.copy()
        self._changes.clear()
        step = {"executor": self._number, "changes": changes, "spans": messages.write_spans(spans)}
        _, data = self._device.ask("run", inputs, **step)
        rows = sum(len(span.tokens) for span in spans)
        with self._device.reading():
            return {STAGE_OUTPUT: data.view("<f4").reshape(rows, self._width)}

    def close(self) -> None:
        with suppress(LostError):
            self._device.ask("close", executor=self._number)


class _RemotePool(PagePool):
    """A worker's pool. Changes travel with the next step, so a page costs no round trip."""

    def __init__(
        self, changes: list[tuple[int, str, Sequence[int]]], index: int, kind: Retention, size: int
    ) -> None:
        self.retention, self.page_bytes = kind, size
        self._changes, self._index = changes, index

    def commit(self, page: int) -> None:
        self._changes.append((self._index, "commit", [page]))

    def release(self, page: int) -> None:
        self._changes.append((self._index, "release", [page]))

    def copy(self, source: int, target: int) -> None:
        self._changes.append((self._index, "copy", [source, target]))

    def read(self, page: int) -> bytes:
        raise MagnitudeError("pages on another machine are not stored")

    def write(self, page: int, data: bytes) -> None:
        raise MagnitudeError("pages on another machine are not stored")
