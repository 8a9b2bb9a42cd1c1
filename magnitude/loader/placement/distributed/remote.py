"""Rank 0's stand-ins for another machine's device, weights, executor and pools."""

import atexit
import threading
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cache

from attrs import astuple, evolve

from magnitude.errors import InsufficientMemoryError, MagnitudeError, OptionError
from magnitude.graph.graph import STAGE_OUTPUT, Graph
from magnitude.graph.partition import Layers
from magnitude.graph.state import Retention
from magnitude.interfaces.backend import Footprint, KVFormat
from magnitude.interfaces.executor import Capabilities, Executor, PagePool, Span
from magnitude.interfaces.registry import Registry
from magnitude.interfaces.tuner import Choice, Tunable
from magnitude.loader.options import EngineOptions
from magnitude.loader.placement.distributed.link import NOTHING, Link, LostError, Message, join
from magnitude.loader.placement.distributed.messages import (
    counts,
    sample,
    signature,
    write_inputs,
    write_spans,
)
from magnitude.loader.placement.members import Needs, own_member
from magnitude.loader.placement.several import SeveralDevices
from magnitude.weights.formats import Bytes, Floats

_SIZES = "weights", "workspace", "max_rows"


def open_machines(registry: Registry, options: EngineOptions) -> SeveralDevices:
    if join()[0]:
        raise OptionError("only `magnitude serve` runs on the ranks after the first")
    if options.limits:
        options = evolve(options, memory=options.limits[-1])
    backend, own = own_member(registry, options, "machine 0")
    return SeveralDevices(backend, [*reversed(_machines()), own], in_order=True)


@cache
def _machines() -> list["Machine"]:
    return [Machine(Link(rank)) for rank in range(1, join()[1])]


class Machine:
    """A `Member`. Any thread may use it."""

    layers = author = None

    def __init__(self, link: Link) -> None:
        self.label = f"machine {link.rank}"
        self._link, self._lock, self.reading = link, threading.Lock(), link.reading
        atexit.register(self._leave)
        said, _ = self.ask("describe")
        with self.reading():
            self.name = str(said["name"])
            self.threads, self.limit, self._bandwidth = counts(
                [said["threads"], said["limit"], said["bandwidth"]]
            )
            self.kv_formats = [KVFormat(*each) for each in said["kv_formats"]]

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
            raise kind(f"{self.label}: {problem}")
        return reply

    def bandwidth(self) -> float:
        return self._bandwidth

    def needs(self, model: Layers, kv: KVFormat) -> Needs:
        said, _ = self.ask("needs", kind=signature(model.graph), kv=astuple(kv))
        with self.reading():
            weights, workspace, rows = counts([said[name] for name in _SIZES])
            states = counts(said["states"], sum(map(len, model.graph.state_groups.values())))
        return Needs(weights, workspace, rows, states)

    def footprint(self, model: Layers, layers: range, kv: KVFormat) -> Footprint:
        said, _ = self.ask("footprint", start=layers.start, stop=layers.stop, kv=astuple(kv))
        groups = model.stage(layers).state_groups
        with self.reading():
            weights, workspace, rows = counts([said[name] for name in _SIZES])
            pages = list(zip(groups, counts(said["pages"]), strict=True))
        return Footprint(weights, workspace, pages, rows)

    def load(self, model: Layers, layers: range) -> "_Weights":
        segment = model.stage(layers)
        self.ask("load", weights=sample(segment), start=layers.start, stop=layers.stop)
        return _Weights(self, segment)

    def _leave(self) -> None:
        with suppress(LostError):
            if self._lock.acquire(timeout=1):
                self._link.send({"verb": "leave"})


class _Weights:
    def __init__(self, machine: Machine, graph: Graph) -> None:
        self._machine, self._graph = machine, graph

    def tunables(self, kv: KVFormat, memory: int) -> Sequence[Tunable]:
        """None: each machine tunes its own kernels, and keeps the results."""
        self._machine.ask("tune", kv=astuple(kv), memory=memory)
        return ()

    def compile(self, kv: KVFormat, choices: Mapping[str, Choice]) -> Executor:
        return _Executor(self._machine, self._graph, kv)

    def close(self) -> None:
        with suppress(LostError):
            self._machine.ask("unload")


class _Executor(Executor):
    capabilities = Capabilities(inputs=True)

    def __init__(self, machine: Machine, graph: Graph, kv: KVFormat) -> None:
        said, _ = machine.ask("compile", kv=astuple(kv))
        self._machine, self._graph, self._width = machine, graph, graph.outputs[STAGE_OUTPUT].width
        self._changes: list[tuple[int, str, Sequence[int]]] = []
        with machine.reading():
            self._number, self.max_rows, self.max_outputs = counts(
                [said["executor"], said["max_rows"], said["max_outputs"]]
            )
            groups = enumerate(zip(graph.state_groups, counts(said["pages"]), strict=True))
            self.pools = [_Pool(self._changes, index, *group) for index, group in groups]

    def run(self, spans: Sequence[Span]) -> Mapping[str, Floats]:
        inputs = write_inputs(self._graph, spans)
        changes = self._changes.copy()
        self._changes.clear()
        step = {"executor": self._number, "changes": changes, "spans": write_spans(spans)}
        _, data = self._machine.ask("run", inputs, **step)
        rows = sum(len(span.tokens) for span in spans)
        with self._machine.reading():
            return {STAGE_OUTPUT: data.view("<f4").reshape(rows, self._width)}

    def close(self) -> None:
        with suppress(LostError):
            self._machine.ask("close", executor=self._number)


class _Pool(PagePool):
    """Its changes travel with the next step, so that a page costs no round trip."""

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
