"""Where loading would put a model (see `magnitude.placement`), known from its shape alone."""

from bisect import bisect_right
from collections.abc import Callable, Sequence
from functools import partial
from itertools import accumulate
from typing import Protocol

from attrs import evolve, frozen

from magnitude.catalog.shape import Shape
from magnitude.estimates.seats import Seat
from magnitude.interfaces.backend import Footprint, KVFormat
from magnitude.kvcache.state import sequence_bytes
from magnitude.loader.memory_budget import (
    DEFAULT_SHARE,
    USEFUL_CONTEXT,
    longest_context,
    needed_bytes,
)
from magnitude.loader.placement.layout import Room, lay_out, speeds
from magnitude.loader.placement.one import expert_slots


@frozen(kw_only=True)
class Load:
    """A variant, with any drafter that loads beside it."""

    shape: Shape
    together: Shape
    """With the drafter's state and workspace."""
    weights: int
    expert_bytes: int
    """How much of `weights` is in routed experts."""
    drafter_bytes: int = 0
    context: int
    """The model's own limit."""


@frozen
class Part:
    seat: Seat
    footprint: Footprint
    layers: int


@frozen
class Placed:
    parts: Sequence[Part]
    """The last has the head."""
    slots: int | None = None
    """The experts of each layer that are in memory, if they are streamed."""

    def longest(self, load: Load, agents: int) -> int:
        return min(
            longest_context(part.footprint, load.context, part.seat.limit, agents)
            for part in self.parts
        )


class Site(Protocol):
    def has_room(self, load: Load, context: int) -> bool:
        """Whether its drafter is kept."""

    def widest(self, load: Load) -> int:
        """The longest `--context` that it loads with, or 0."""

    def place(self, load: Load, context: int | None) -> Placed | None:
        """`context` is the option. The result may still be too large."""

    def whole(self, load: Load) -> Footprint:
        """As if one device held all of it."""


class OneDevice:
    def __init__(self, seat: Seat, kv: KVFormat, host_bytes: int) -> None:
        self._seat, self._kv, self._host_bytes = seat, kv, host_bytes

    def whole(self, load: Load) -> Footprint:
        return _footprint(self._seat, load, self._kv)

    def has_room(self, load: Load, context: int) -> bool:
        return needed_bytes(self.whole(load), context) <= self._seat.limit

    def widest(self, load: Load) -> int:
        return longest_context(self._bare(load) or self.whole(load), load.context, self._seat.limit)

    def place(self, load: Load, context: int | None) -> Placed:
        seat, whole, bare = self._seat, self.whole(load), self._bare(load)
        if bare and not self.has_room(load, min(context or USEFUL_CONTEXT, load.context)):
            slot = max(load.expert_bytes // load.shape.experts, 1)
            slots = expert_slots(whole, bare, slot, load.context, context, seat.limit)
            if slots is not None:
                filled = evolve(bare, weights=bare.weights + slots * slot)
                return Placed([Part(seat, filled, load.shape.layers)], slots)
        return Placed([Part(seat, whole, load.shape.layers)])

    def _bare(self, load: Load) -> Footprint | None:
        """With no slot. The processor fetches experts from their file, and a GPU from a copy."""
        profile, shape = self._seat.profile, load.shape
        if not (load.expert_bytes and shape.experts and shape.expert_layers and profile.streams):
            return None
        if profile.kind != "cpu" and load.expert_bytes > DEFAULT_SHARE * self._host_bytes:
            return None
        whole, overflow = self.whole(load), load.expert_bytes // shape.expert_layers
        return evolve(whole, weights=whole.weights - load.expert_bytes + overflow)


class SeveralDevices:
    """Layers are taken to be alike, apart from the embedding, the head and the drafter."""

    def __init__(self, seats: Sequence[Seat], kv: KVFormat, measure: bool, in_order: bool) -> None:
        """`in_order` is as for machines, each of which takes a layer or more."""
        # Until it is measured, memory that is a GPU's own is taken to be the faster.
        known = [seat.profile.bandwidth(measure) for seat in seats]
        guessed = [1.0 if seat.profile.on_host else 10.0 for seat in seats]
        paces = speeds([each for each in known if each] if all(known) else guessed)
        pairs = list(zip(seats, paces, strict=True))
        self._seats = pairs if in_order else sorted(pairs, key=lambda pair: pair[1])
        self._kv, self._least = kv, int(in_order)

    def whole(self, load: Load) -> Footprint:
        return _footprint(self._seats[-1][0], load, self._kv)

    def has_room(self, load: Load, context: int) -> bool:
        return _packs(self._rooms(load), _starts(load.shape), context)

    def widest(self, load: Load) -> int:
        packs = partial(_packs, self._rooms(load), _starts(load.shape))
        return bisect_right(range(1, load.context + 1), False, key=lambda n: not packs(n))

    def place(self, load: Load, context: int | None) -> Placed | None:
        shape = load.shape
        context = context or min(USEFUL_CONTEXT, self.widest(load))
        if not (context and self.has_room(load, context)):
            return None
        head = shape.vocabulary * shape.width
        read = _spread(shape.step_parameters - head, shape.layers, 0, head)
        layout = lay_out(self._rooms(load), read, _starts(shape), load.context, context)
        if layout is None:
            return None
        shares = zip(self._seats, layout.layers, strict=True)
        return Placed([self._part(load, seat, layers) for (seat, _), layers in shares if layers])

    def _rooms(self, load: Load) -> list[Room]:
        weights, rooms = _layer_weights(load), []
        for seat, pace in self._seats:
            whole = _footprint(seat, load, self._kv)
            room = Room(
                bytes=seat.limit - whole.workspace - _handed_bytes(load.shape, whole),
                bandwidth=pace,
                layer_bytes=_layer_bytes(weights, whole),
                least=seat.layers or self._least,
                most=seat.layers,
            )
            rooms.append(room)
        return rooms

    def _part(self, load: Load, seat: Seat, layers: range) -> Part:
        count, together = load.shape.layers, load.together
        if len(layers) == count:
            return Part(seat, _footprint(seat, load, self._kv), count)
        own = together if layers.stop == count else evolve(together, output_workspace=0)
        found = seat.profile.footprint(own, sum(_layer_weights(load)[i] for i in layers), self._kv)
        pages = [(kind, size * len(layers) // count) for kind, size in found.pages]
        workspace = found.workspace + _handed_bytes(load.shape, found)
        return Part(seat, evolve(found, pages=pages, workspace=workspace), len(layers))


def _footprint(seat: Seat, load: Load, kv: KVFormat) -> Footprint:
    return seat.profile.footprint(load.together, load.weights + load.drafter_bytes, kv)


def _handed_bytes(shape: Shape, footprint: Footprint) -> int:
    """A step's rows in float32, as they arrive and as they leave."""
    return 2 * 4 * footprint.max_rows * shape.width


def _starts(shape: Shape) -> range:
    return range(max(shape.layers - shape.joined_layers, 0) + 1)


def _spread(total: int, count: int, first: int, last: int) -> list[int]:
    sizes = [max(total, 0) // count] * count
    sizes[0] += first
    sizes[-1] += last
    return sizes


def _layer_weights(load: Load) -> list[int]:
    """A head that is also the embedding is needed at both ends."""
    shape = load.shape
    head, idle = (
        shape.vocabulary * shape.width,
        shape.expert_parameters - shape.step_expert_parameters,
    )
    body, first, last = (
        count * load.weights // shape.parameters
        for count in (shape.step_parameters + idle - head, shape.embedding_parameters, head)
    )
    return _spread(body, shape.layers, first, last + load.drafter_bytes)


def _layer_bytes(weights: Sequence[int], whole: Footprint) -> Callable[[int], list[int]]:
    def layer_bytes(tokens: int) -> list[int]:
        state = -(-sequence_bytes(whole.pages, tokens, whole.max_rows) // len(weights))
        return [size + state for size in weights]

    return layer_bytes


def _packs(rooms: Sequence[Room], starts: range, tokens: int) -> bool:
    """Whether any layout exists. Filling each room in turn tells that far sooner than `lay_out`."""
    start = count = 0
    for index, room in enumerate(rooms):
        sizes = [*accumulate(room.layer_bytes(tokens), initial=0)]
        count = len(sizes) - 1
        end = min(
            max(bisect_right(sizes, sizes[start] + room.bytes) - 1, start),
            count - sum(later.least for later in rooms[index + 1 :]),
            count if room.most is None else start + room.most,
        )
        end = end if end == count else min(end, starts[-1])
        if end - start < room.least:
            return False
        start = end
    return start == count
