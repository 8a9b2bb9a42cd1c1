"""Brings stored experts onto the GPU, into a layer's slots or the overflow."""

from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from itertools import accumulate

import numpy as np
from attrs import frozen

from magnitude.api import Bytes, Experts, Graph, Tensor, ceil_div, round_up

from .bus import At, Copy, ExpertBus, Wait
from .store import ExpertStore

PIECE_BYTES = 32 << 20
"""One piece is repacked while the next is on its way."""
MatrixBytes = Callable[[Tensor], int]
"""Gives the size of one of a tensor's matrices, in the layout of a backend's kernels."""


@frozen
class ExpertSizes:
    """What offloading takes of a GPU's memory."""

    graph: Graph
    matrix_bytes: MatrixBytes

    @property
    def layers(self) -> list[Experts]:
        return [*dict.fromkeys(self.graph.offloaded.values())]

    def packed(self, experts: Experts) -> int:
        return round_up(sum(map(self.matrix_bytes, experts.tensors)), 256)

    def stored(self, experts: Experts) -> int:
        return round_up(experts.stored_bytes, 256)

    @property
    def tables(self) -> list[int]:
        return [round_up(8 * each.count, 256) for each in self.layers for _ in each.tensors]

    @property
    def passing(self) -> int:
        """An expert that has no slot arrives as it is stored, and is repacked into the overflow."""
        return max(map(self.stored, self.layers)) + max(map(self.packed, self.layers))

    @property
    def without_slots(self) -> int:
        if not self.layers:
            return 0
        return (max(each.count for each in self.layers) + 2) * self.passing + sum(self.tables)

    @property
    def slot(self) -> int:
        """With each slot, one expert fewer passes through."""
        sizes = [*map(self.packed, self.layers)]
        return max(sum(sizes) - self.passing, *sizes) if sizes else 0


class Uploader:
    """It owns the experts' memory on the GPU. For each tensor, that has a table of its matrices'
    addresses, which repacking keeps up to date."""

    def __init__(
        self,
        sizes: ExpertSizes,
        slots: int,
        store: ExpertStore,
        bus: ExpertBus,
        resources: ExitStack,
    ) -> None:
        self._bus, self._store, self._sizes, layers = bus, store, sizes, sizes.layers
        self.room = max(max(each.count for each in layers) - slots, 1)
        """The most experts that one call of `bring` takes."""
        stored, packed = (max(map(size, layers)) for size in (sizes.stored, sizes.packed))
        self._piece = piece = min(max(PIECE_BYTES // stored, 1), self.room)
        pieces = range(ceil_div(self.room, piece))
        self._stagings = [bus.pin(piece * stored, resources) for _ in range(2)]
        self._moves_at, moves = bus.pin(16 * self.room, resources, for_kernels=True)
        self._moves = moves.view(np.uint64)
        wanted: dict[Hashable, int] = {"tables": sum(sizes.tables), "blank": packed}
        wanted |= {("arriving", i): min(piece, self.room - i * piece) * stored for i in pieces}
        wanted |= {("overflow", i): packed for i in range(self.room)}
        for each in layers:
            wanted |= {(each, slot): sizes.packed(each) for slot in range(min(slots, each.count))}
        self._at = at = bus.allocate(wanted, resources)
        bus.write(at["blank"], np.zeros(packed, np.uint8))
        tensors, starts = (
            (t for each in layers for t in each.tensors),
            [0, *accumulate(sizes.tables)],
        )
        self.tables = {t: at["tables"] + start for t, start in zip(tensors, starts, strict=False)}
        self._repacked: dict[int, Wait] = {}
        resources.callback(self._settle)

    def bring(
        self,
        experts: Experts,
        numbers: Sequence[int],
        slot_of: Mapping[int, int],
        beside_work: bool = False,
    ) -> None:
        """Queues what makes these experts usable. Those without a slot go to the overflow. Unless
        this is `beside_work`, all queued work has ended. The store has provided them."""
        if not beside_work:
            self._settle()
        elif not self._repacked:  # A repack that left no mark may still be queued.
            self._bus.mark()()
        tables = [self.tables[tensor] for tensor in experts.tensors]

        def repack(index: int, count: int, copies: Sequence[Copy] = ()) -> None:
            moves = self._moves_at + 16 * index * self._piece
            self._bus.repack(experts, count, copies, self._at["arriving", index], moves, tables)

        if len(numbers) <= self._piece and not beside_work:
            return repack(0, len(numbers), self._prepare(experts, 0, numbers, slot_of))
        under_way: list[tuple[int, int, Wait]] = []

        def finish_oldest() -> None:
            index, count, uploaded = under_way.pop(0)
            uploaded()
            repack(index, count)
            self._repacked[index] = self._bus.mark()

        for index, first in enumerate(range(0, len(numbers), self._piece)):
            own = numbers[first : first + self._piece]
            if index in self._repacked:
                self._repacked.pop(index)()
            copies = self._prepare(experts, index, own, slot_of)
            under_way.append((index, len(own), self._bus.upload_aside(copies)))
            if len(under_way) == len(self._stagings):
                finish_oldest()
        while under_way:
            finish_oldest()

    def reset_tables(self, slots: Mapping[Experts, Mapping[int, int]]) -> None:
        """Experts without a slot become zeros, in place of whatever the overflow holds by now."""
        tables: list[Bytes] = []
        for experts, slot_of in slots.items():
            places = (
                (experts, slot_of[e]) if e in slot_of else "blank" for e in range(experts.count)
            )
            addresses = np.zeros(round_up(experts.count, 32), np.uint64)
            addresses[: experts.count] = [self._bus.address(self._at[place]) for place in places]
            offsets = accumulate(map(self._sizes.matrix_bytes, experts.tensors[:-1]), initial=0)
            tables += ((addresses + np.uint64(offset)).view(np.uint8) for offset in offsets)
        self._bus.write(self._at["tables"], np.concatenate(tables))

    def _prepare(
        self, experts: Experts, index: int, numbers: Sequence[int], slot_of: Mapping[int, int]
    ) -> list[Copy]:
        """Describes a piece to the repacking kernel, and gives the copies that upload it."""
        first, size, moves = index * self._piece, experts.stored_bytes, list[int]()
        for place, number in enumerate(numbers, first):
            key = (experts, slot_of[number]) if number in slot_of else ("overflow", place)
            moves += number, self._bus.address(self._at[key])
        self._moves[2 * first : 2 * first + len(moves)] = moves
        target: At = self._at["arriving", index]
        if (pinned := self._store.pinned.get(experts)) is not None:
            runs = _runs(numbers)
            return [(target + at * size, pinned + n * size, count * size) for at, n, count in runs]
        staging, memory = self._stagings[index % len(self._stagings)]
        self._store.gather(experts, numbers, memory)
        return [(target, staging, len(numbers) * size)]

    def _settle(self) -> None:
        while self._repacked:
            self._repacked.popitem()[1]()


def _runs(numbers: Sequence[int]) -> Iterator[tuple[int, int, int]]:
    """Each run of consecutive numbers: where it starts, its first number, and its length."""
    start = 0
    for end in range(1, len(numbers) + 1):
        if end == len(numbers) or numbers[end] != numbers[end - 1] + 1:
            yield start, numbers[start], end - start
            start = end
