"""A model's layers, divided among several devices."""

from collections import Counter
from collections.abc import Sequence
from functools import cache, partial
from math import ceil

from attrs import evolve, frozen

from magnitude.errors import InsufficientMemoryError, OptionError
from magnitude.graph.graph import Graph, bytes_read
from magnitude.graph.partition import Layers
from magnitude.graph.state import Retention
from magnitude.interfaces.backend import Footprint, KVFormat
from magnitude.kvcache.state import sequence_bytes
from magnitude.loader.memory_budget import SHORTEST_CONTEXT, Fit, check_context, needed_bytes
from magnitude.loader.options import EngineOptions
from magnitude.loader.placement.layout import Room, lay_out, speeds
from magnitude.loader.placement.members import Member
from magnitude.loader.placement.pipeline_executor import PipelineWeights, Stage
from magnitude.loader.placement.site import Placement
from magnitude.utils.log import size_text


@frozen
class _Share:
    member: Member
    layers: range
    footprint: Footprint

    @property
    def room(self) -> int:
        """For pages."""
        return self.member.limit - self.footprint.weights - self.footprint.workspace


class SeveralDevices:
    def __init__(self, backend: str, members: Sequence[Member], in_order: bool = False) -> None:
        """Unless `in_order`, the fastest device comes last: it gets the head, which is read at
        every step, and the slowest gets the embedding, which is only looked up."""
        self.backend, self._members, self._in_order = backend, members, in_order
        self.name = " + ".join(member.name for member in members)
        self.threads = max(member.threads for member in members)
        self.limits = [member.limit for member in members]
        self.limit = sum(self.limits)
        self.kv_formats = [
            kv for kv in members[-1].kv_formats if all(kv in m.kv_formats for m in members)
        ]

    def has_room(self, graph: Graph, kv: KVFormat, context: int) -> bool:
        # Other machines have built the same graph, and cannot be told to drop its drafter.
        return self._in_order or bool(self._divide(Layers(graph), kv, context))

    def place(self, graph: Graph, kv: KVFormat, options: EngineOptions) -> Placement:
        check_context(options, graph.context)
        model = Layers(graph)
        self._check_counts(model)
        if not (found := self._divide(model, kv, options.context)):
            raise self._refusal(model, kv, options.context)
        shares, context = found
        segments = [
            Stage(
                s.member.label,
                model.stage(s.layers),
                partial(s.member.load, model, s.layers),
                s.room,
            )
            for s in shares
        ]

        @cache
        def footprints(format: KVFormat) -> list[Footprint]:
            return [
                s.footprint if format == kv else s.member.footprint(model, s.layers, format)
                for s in shares
            ]

        def fit(format: KVFormat) -> Fit:
            parts = footprints(format)
            whole = _together(parts)
            sure = _sure_bytes(parts, [share.room for share in shares])
            return Fit(context, max(sure, sequence_bytes(whole.pages, context, whole.max_rows)))

        authors = [share.member.author for share in shares]
        parts = (f"layers {s.layers.start + 1}-{s.layers.stop} on {s.member.label}" for s in shares)
        joined = partial(PipelineWeights, [*graph.state_groups], segments)
        return Placement(
            footprint=lambda format: _together(footprints(format)),
            fit=fit,
            # A device that has every layer keeps its own executor, which may run ahead.
            load=joined if len(segments) > 1 else segments[0].load,
            authors=authors if all(authors) else None,
            settings={"layout": ", ".join(parts)},
            alone=True,
        )

    def granting(self, options: EngineOptions, context: int, total: int) -> EngineOptions:
        return evolve(options, context=context, limits=self.limits)

    def measure_bandwidth(self) -> float:
        return max(member.bandwidth() for member in self._members)

    def _divide(
        self, model: Layers, kv: KVFormat, context: int | None
    ) -> tuple[list[_Share], int] | None:
        """The shares in the order of their layers, and the context that they all hold."""
        members = list(self._members)
        if not self._in_order:
            paces = dict(zip(members, speeds([m.bandwidth() for m in members]), strict=True))
            members.sort(key=paces.__getitem__)
        rooms = {member: self._room(model, member, kv) for member in members}
        read = [bytes_read(model.values(layer)) for layer in range(model.count)]
        starts = model.starts()
        while layout := lay_out([*rooms.values()], read, starts, model.graph.context, context):
            shares = [
                _Share(member, layers, member.footprint(model, layers, kv))
                for member, layers in zip(members, layout.layers, strict=True)
                if layers
            ]
            excess = [needed_bytes(s.footprint, layout.context) - s.member.limit for s in shares]
            if max(excess) <= 0:
                return shares, layout.context
            # Layers are sized from the whole model's footprint, and a segment's own may be more.
            for share, over in zip(shares, excess, strict=True):
                if over > 0:
                    room = rooms[share.member]
                    sizes = room.layer_bytes(layout.context)
                    planned = sum(sizes[layer] for layer in share.layers)
                    rooms[share.member] = evolve(room, bytes=planned - over)
        return None

    def _room(self, model: Layers, member: Member, kv: KVFormat) -> Room:
        needs, graph = member.needs(model, kv), model.graph
        states = (state for group in graph.state_groups.values() for state in group)
        page_bytes = dict(zip(states, needs.states, strict=True))
        packing = needs.weights / sum(tensor.nbytes for tensor in graph.tensors)
        layers = []
        for layer in range(model.count):
            ops = [value.op for value in model.values(layer)]
            weights = sum(tensor.nbytes for tensor in {t for op in ops for t in op.tensors})
            own = {op.written_state for op in ops}
            layers.append((weights, [(s.retention, page_bytes[s]) for s in own if s]))

        def layer_bytes(tokens: int) -> list[int]:
            rows = needs.max_rows
            return [ceil(packing * w) + sequence_bytes(pages, tokens, rows) for w, pages in layers]

        handing = 2 * 4 * needs.max_rows * max(map(model.input_width, model.starts()))
        return Room(
            bytes=member.limit - needs.workspace - handing,
            bandwidth=member.bandwidth(),
            layer_bytes=layer_bytes,
            least=int(self._in_order) if member.layers is None else member.layers,
            most=member.layers,
        )

    def _check_counts(self, model: Layers) -> None:
        """Tells counts that no amount of memory could satisfy from those that do not fit."""
        members = self._members
        given = sum(member.layers or 0 for member in members)
        if given > model.count or (
            given < model.count and all(m.layers is not None for m in members)
        ):
            raise OptionError(f"devices shares out {given} layers, but the model has {model.count}")
        if self._in_order and len(members) > len(model.starts()):
            raise OptionError(f"the model can be split over up to {len(model.starts())} machines")

    def _refusal(self, model: Layers, kv: KVFormat, context: int | None) -> Exception:
        limits = ", ".join(f"{size_text(m.limit)} on {m.label}" for m in self._members)
        counted = any(member.layers is not None for member in self._members)
        if counted and len(starts := model.starts()) < model.count:
            after = ", ".join(map(str, starts[1:])) or "none"
            return OptionError(
                f"those numbers of layers do not fit in {limits}, or part layers that share a "
                f"cache; this model can be split after these layers: {after}"
            )
        if context and (shorter := self._divide(model, kv, None)):
            advice = f"--context {shorter[1]} would fit"
        elif counted:
            advice = "try other numbers of layers, or leave them out"
        elif model.graph.with_offloading().offloaded:
            advice = "without --devices, its experts can be streamed within --memory"
        else:
            advice = "try a smaller quantization"
        weights = self._members[-1].needs(model, kv).weights
        tokens = context or min(SHORTEST_CONTEXT, model.graph.context)
        return InsufficientMemoryError(
            f"not enough memory: {size_text(weights)} of weights, {tokens} tokens of context and "
            f"each device's workspace do not fit in {limits}; {advice}"
        )


def _together(parts: Sequence[Footprint]) -> Footprint:
    pages = Counter[Retention]()
    for part in parts:
        pages.update(dict(part.pages))
    return Footprint(
        weights=sum(part.weights for part in parts),
        workspace=sum(part.workspace for part in parts),
        pages=[*pages.items()],
        max_rows=min(part.max_rows for part in parts),
    )


def _sure_bytes(parts: Sequence[Footprint], rooms: Sequence[int]) -> int:
    """How much state fits before the first device is full, whatever kinds of page it is in."""
    whole = dict(_together(parts).pages)
    bounds = (
        room * whole[kind] // size
        for part, room in zip(parts, rooms, strict=True)
        for kind, size in part.pages
    )
    return min(bounds, default=0)
