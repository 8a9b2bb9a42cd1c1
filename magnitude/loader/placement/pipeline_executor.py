"""Several devices' executors, run in turn as one."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from typing import cast

from attrs import frozen

from magnitude.errors import InsufficientMemoryError
from magnitude.graph.graph import HANDED
from magnitude.graph.state import Retention
from magnitude.interfaces.backend import DeviceWeights, KVFormat
from magnitude.interfaces.executor import (
    DraftingPlan,
    Executor,
    PagePool,
    PausingPlan,
    SegmentPlan,
    Span,
)
from magnitude.interfaces.tuner import Choice, Tunable
from magnitude.weights.formats import Floats


@frozen
class Segment:
    label: str
    load: Callable[[], DeviceWeights]
    room: int
    """The bytes that its pages may take."""


class Segments:
    """Their weights, as one `DeviceWeights`."""

    def __init__(self, retentions: Sequence[Retention], segments: Sequence[Segment]) -> None:
        self._retentions = retentions
        self._loaded: list[tuple[Segment, DeviceWeights]] = []
        with ExitStack() as loaded:
            for segment in segments:
                loaded.callback((resident := segment.load()).close)
                self._loaded.append((segment, resident))
            self.close = loaded.pop_all().close

    def tunables(self, kv: KVFormat, memory: int) -> Sequence[Tunable]:
        offered = (resident.tunables(kv, min(memory, s.room)) for s, resident in self._loaded)
        return [*{tunable.key: tunable for each in offered for tunable in each}.values()]

    def compile(self, kv: KVFormat, choices: Mapping[str, Choice]) -> Executor:
        with ExitStack() as made:
            parts = []
            for segment, resident in self._loaded:
                made.callback((executor := resident.compile(kv, choices)).close)
                parts.append(_Part(segment, cast(SegmentPlan, executor), self._retentions))
            return PipelineExecutor(parts, self._retentions, made.pop_all().close)


class _Part:
    def __init__(self, segment: Segment, executor: SegmentPlan, whole: Sequence[Retention]) -> None:
        self.label, self.room, self.executor = segment.label, segment.room, executor
        self._groups = [whole.index(pool.retention) for pool in executor.pools]

    def own(self, spans: Sequence[Span], last: bool) -> list[Span]:
        return [
            Span(
                s.tokens,
                s.start,
                s.outputs * last,
                [s.tables[g] for g in self._groups],
                s.speculative,
            )
            for s in spans
        ]


class PipelineExecutor:
    def __init__(
        self, parts: Sequence[_Part], retentions: Sequence[Retention], close: Callable[[], None]
    ) -> None:
        self._parts, self.close = parts, close
        self.pools = [_JoinedPool(retention, parts) for retention in retentions]
        self.max_rows = min(part.executor.max_rows for part in parts)
        self.max_outputs = min(part.executor.max_outputs for part in parts)

    @property
    def peak_device_bytes(self) -> int | None:
        return sum(getattr(p.executor, "peak_device_bytes", 0) or 0 for p in self._parts) or None

    def pause_with(self, pause: Callable[[], None]) -> None:
        for part in self._parts:
            if isinstance(part.executor, PausingPlan):
                part.executor.pause_with(pause)

    def run(self, spans: Sequence[Span]) -> Mapping[str, Floats]:
        outputs: Mapping[str, Floats] = {}
        for part in self._parts:
            if outputs:
                part.executor.feed(outputs[HANDED])
            outputs = part.executor.run(part.own(spans, last=part is self._parts[-1]))
        return outputs

    def draft(self, spans: Sequence[Span]) -> Mapping[str, Floats]:
        last = self._parts[-1]
        return cast(DraftingPlan, last.executor).draft(last.own(spans, last=True))


class _JoinedPool:
    """A page is the page of that number on each device whose layers have such state."""

    def __init__(self, retention: Retention, parts: Sequence[_Part]) -> None:
        self.retention = retention
        self._pools: list[tuple[_Part, PagePool]] = [
            (part, pool)
            for part in parts
            for pool in part.executor.pools
            if pool.retention == retention
        ]
        self.page_bytes = sum(pool.page_bytes for _, pool in self._pools)

    @property
    def free_bytes(self) -> int:
        """Until the first of its devices is full."""
        return min(part.room * self.page_bytes // pool.page_bytes for part, pool in self._pools)

    def commit(self, page: int) -> None:
        with ExitStack() as committed:
            for part, pool in self._pools:
                # Devices hold each kind of state in other proportions, so one may fill first.
                if pool.page_bytes > part.room:
                    raise InsufficientMemoryError(f"the cache's memory on {part.label} is full")
                pool.commit(page)
                part.room -= pool.page_bytes
                committed.callback(_release, part, pool, page)
            committed.pop_all()

    def release(self, page: int) -> None:
        for part, pool in self._pools:
            _release(part, pool, page)

    def copy(self, source: int, target: int) -> None:
        for _, pool in self._pools:
            pool.copy(source, target)

    def read(self, page: int) -> bytes:
        return b"".join(pool.read(page) for _, pool in self._pools)

    def write(self, page: int, data: bytes) -> None:
        for _, pool in self._pools:
            pool.write(page, data[: pool.page_bytes])
            data = data[pool.page_bytes :]


def _release(part: _Part, pool: PagePool, page: int) -> None:
    pool.release(page)
    part.room += pool.page_bytes
