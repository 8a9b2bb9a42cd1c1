"""The host's part in a step with offloaded experts."""

from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager

import numpy as np

from magnitude.api import (
    Bytes,
    ExpertArrays,
    Experts,
    ExpertWorker,
    Floats,
    MagnitudeError,
    notice,
    open_cpu,
)

from .bus import At, ExpertBus
from .exchange import (
    HOST_INDICES,
    HOST_OUTPUT,
    HOST_ROWS,
    SENT_INDICES,
    SENT_SOURCE,
    Exchange,
    Merge,
)
from .policy import Cost, Locality, Slots
from .store import ExpertStore
from .timing import Timer
from .uploads import ExpertSizes, Uploader


class ExpertCache:
    """A model's executors share it. `resources` frees it."""

    def __init__(
        self,
        sizes: ExpertSizes,
        slots: int,
        max_rows: int,
        bus: ExpertBus,
        threads: int,
        resources: ExitStack,
    ) -> None:
        self._bus, layers = bus, sizes.layers
        self.needed = self.missed = 0
        self.places: dict[str, At] = {}
        """The host memory that `Send` and `Merge` name."""

        def shared(name: str, words: int) -> Bytes:
            self.places[name], memory = resources.enter_context(bus.pinned(4 * words, True))
            return memory

        def rows(memory: Bytes, width: int) -> Floats:
            return memory.view(np.float32)[: HOST_ROWS * width].reshape(HOST_ROWS, width)

        outputs = {experts: experts.output.width for experts in layers if experts.output}
        picks = max(experts.indices.width for experts in layers)
        self._sent = shared(SENT_INDICES, max_rows * picks).view(np.int32)
        source = shared(SENT_SOURCE, HOST_ROWS * max(each.source.width for each in layers))
        indices = shared(HOST_INDICES, HOST_ROWS * picks)
        output = shared(HOST_OUTPUT, HOST_ROWS * max(outputs.values(), default=1))
        self._indices = indices.view(np.float32)
        source[:] = 0
        # Windows pins less once the GPU's own memory is taken, so this comes first.
        self.store = store = ExpertStore(layers, bus, threads, resources)
        self._uploader = Uploader(sizes, slots, store, bus, resources)
        self.tables = self._uploader.tables
        arrays = {
            experts: ExpertArrays(
                stored=store.rows[experts],
                source=rows(source, experts.source.width),
                indices=rows(indices, experts.indices.width),
                output=rows(output, width),
            )
            for experts, width in outputs.items()
        }
        self._worker: ExpertWorker | None = None
        try:
            self._worker = open_cpu(threads).expert_worker(arrays)
        except MagnitudeError as error:
            notice(f"Every missed expert is uploaded, since the CPU cannot compute any: {error}")
        resources.callback(self._finish)
        locality = Locality()
        self._slots = {each: Slots(each.count, min(slots, each.count), locality) for each in layers}
        self._unlearned: tuple[Slots, list[int], int] | None = None
        for experts, own in self._slots.items():
            for first in range(0, len(own.slot_of), room := self._uploader.room):
                store.provide(experts, numbers := [*own.slot_of][first : first + room])
                self._uploader.bring(experts, numbers, own.slot_of)
                bus.mark()()
        self.costs = self._measure([*outputs] if self._worker else [])
        """For each layer that the CPU can share in: what uploading takes, and what computing."""
        self.reset()

    def exchange(self, point: Exchange, rows: int) -> None:
        """Comes between launching the segment that ends at `point`, and the next."""
        if isinstance(point, Merge):
            return self._finish()
        experts, slots = point.experts, self._slots[point.experts]
        sent, slot_of = self._bus.mark(), slots.slot_of
        try:
            self._finish()  # A step that failed may have left it running.
            if self._unlearned:  # This waited until now, when it delays nothing.
                self._unlearned[0].learn(*self._unlearned[1:])
                self._unlearned = None
            if rows > HOST_ROWS:
                absent = [number for number in range(experts.count) if number not in slot_of]
                self.store.provide(experts, absent)
                self._uploader.bring(experts, absent, slot_of, beside_work=True)
        finally:
            sent()
        chosen: list[int] = self._sent[: rows * experts.indices.width].tolist()
        uses = Counter(chosen)
        missing = [number for number in uses if number not in slot_of]
        if rows <= HOST_ROWS:
            self.store.provide(experts, missing)
            uploads, computed = missing, list[int]()
            if missing and experts in self.costs:
                uploads, computed = slots.divide(missing, uses, *self.costs[experts])
            self._compute(experts, chosen, {*computed})
            if uploads:
                slots.admit(uploads, uses)
                self._uploader.bring(experts, sorted(uploads), slot_of)
        self._unlearned = slots, chosen, rows
        self.needed, self.missed = self.needed + len(uses), self.missed + len(missing)

    @contextmanager
    def without_cpu(self) -> Iterator[None]:
        """Every miss is uploaded, so that all results are the GPU's own."""
        costs, self.costs = self.costs, {}
        try:
            yield
        finally:
            self.costs = costs

    def reset(self) -> None:
        """Lets kernels run without the host, as they do in tuning. Each miss then gives zeros."""
        self._bus.mark()()
        self._finish()
        self._indices[:] = -1
        self._uploader.reset_tables({each: own.slot_of for each, own in self._slots.items()})

    def _compute(self, experts: Experts, chosen: Sequence[int], own: Collection[int]) -> None:
        self._indices[: len(chosen)] = [number if number in own else -1 for number in chosen]
        if own and self._worker:
            self._worker.start(experts, len(chosen) // experts.indices.width, len(own))

    def _finish(self) -> None:
        if self._worker:
            self._worker.finish()

    def _measure(self, layers: Sequence[Experts]) -> dict[Experts, tuple[Cost, Cost]]:
        """Times one of each kind of layer: its formats decide the CPU's speed, and pinning the
        bus's."""
        kinds: dict[object, tuple[Cost, Cost]] = {}
        costs = {}
        for experts in layers:
            kind = experts in self.store.pinned, *((t.format, t.shape) for t in experts.tensors)
            if kind not in kinds:
                kinds[kind] = self._costs_of(experts)
            costs[experts] = kinds[kind]
        return costs

    def _costs_of(self, experts: Experts) -> tuple[Cost, Cost]:
        width, timer = experts.indices.width, Timer(experts, self.store)

        def upload(numbers: Sequence[int], rows: int) -> None:
            self._uploader.bring(experts, numbers, {})
            self._bus.mark()()

        def compute(numbers: Sequence[int], rows: int) -> None:
            self._compute(experts, rows * [*numbers, *[-1] * (width - len(numbers))], {*numbers})
            self._finish()

        return timer.cost(upload, min(width, self._uploader.room)), timer.cost(compute, width, True)
