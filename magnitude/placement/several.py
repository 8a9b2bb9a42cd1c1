"""A model's layers, divided among several devices."""

from collections.abc import Sequence
from functools import partial
from math import ceil

from attrs import evolve

from magnitude.backend import Footprint, KVFormat
from magnitude.engine.state import sequence_bytes
from magnitude.errors import InsufficientMemoryError, OptionError
from magnitude.fit import SHORTEST_CONTEXT, Fit, check_context, longest_context
from magnitude.graph.cutting import Layers
from magnitude.graph.graph import Graph, bytes_read
from magnitude.options import EngineOptions
from magnitude.placement.layout import Layout, Room, lay_out, speeds
from magnitude.placement.members import Member
from magnitude.placement.segments import Segment, Segments
from magnitude.placement.site import Placement
from magnitude.report import size_text

_MARGIN = 1.005
"""Layers are sized from the whole model's footprint, and a segment's own may be a little more."""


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
        return self._in_order or bool(self._lay_out(Layers(graph), kv, context)[1])

    def place(self, graph: Graph, kv: KVFormat, options: EngineOptions) -> Placement:
        check_context(options, graph.context)
        model = Layers(graph)
        self._check_counts(model)
        members, layout = self._lay_out(model, kv, options.context)
        if not layout:
            raise self._refusal(model, kv, options.context)
        shares = [share for share in zip(members, layout.layers, strict=True) if share[1]]
        footprints = [member.footprint(model, layers, kv) for member, layers in shares]
        context, segments = layout.context, []
        for (member, layers), footprint in zip(shares, footprints, strict=True):
            context = longest_context(footprint, context, member.limit)
            room = member.limit - footprint.weights - footprint.workspace
            segments.append(Segment(member.label, partial(member.load, model, layers), room))
        if context < (options.context or min(SHORTEST_CONTEXT, graph.context)):
            raise self._refusal(model, kv, options.context)
        authors = [member.author for member, _ in shares]
        parts = (f"layers {r.start + 1}-{r.stop} on {member.label}" for member, r in shares)
        return Placement(
            footprint=lambda format: Footprint(
                sum(each.weights for each in footprints),
                sum(each.workspace for each in footprints),
                [page for each in footprints for page in each.pages],
                min(each.max_rows for each in footprints),
            ),
            fit=lambda format: Fit(context, sum(segment.room for segment in segments)),
            load=lambda: Segments([*graph.state_groups], segments),
            authors=authors if all(authors) else None,
            settings={"layout": ", ".join(parts)},
        )

    def granting(self, options: EngineOptions, context: int, total: int) -> EngineOptions:
        return evolve(options, context=context)

    def measure_bandwidth(self) -> float:
        return max(member.bandwidth() for member in self._members)

    def _lay_out(
        self, model: Layers, kv: KVFormat, context: int | None
    ) -> tuple[list[Member], Layout | None]:
        members = list(self._members)
        if not self._in_order:
            paces = dict(zip(members, speeds([m.bandwidth() for m in members]), strict=True))
            members.sort(key=paces.__getitem__)
        rooms = [self._room(model, member, kv) for member in members]
        read = [bytes_read(model.values(layer)) for layer in range(model.count)]
        return members, lay_out(rooms, read, model.starts(), model.graph.context, context)

    def _room(self, model: Layers, member: Member, kv: KVFormat) -> Room:
        needs, graph = member.needs(model, kv), model.graph
        states = (state for group in graph.state_groups.values() for state in group)
        page_bytes = dict(zip(states, needs.states, strict=True))
        packing = _MARGIN * needs.weights / sum(tensor.nbytes for tensor in graph.tensors)
        layers = []
        for layer in range(model.count):
            ops = [value.op for value in model.values(layer)]
            weights = sum(tensor.nbytes for tensor in {t for op in ops for t in op.tensors})
            own = {op.written_state for op in ops}
            layers.append((weights, [(s.retention, page_bytes[s]) for s in own if s]))

        def layer_bytes(tokens: int) -> list[int]:
            rows = needs.max_rows
            return [ceil(packing * w) + sequence_bytes(pages, tokens, rows) for w, pages in layers]

        handing = 2 * 4 * needs.max_rows * max(map(model.width, model.starts()))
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
        shorter = self._lay_out(model, kv, None)[1] if context else None
        advice = (
            f"--context {shorter.context} would fit" if shorter else "try a smaller quantization"
        )
        weights = self._members[-1].needs(model, kv).weights
        tokens = context or min(SHORTEST_CONTEXT, model.graph.context)
        return InsufficientMemoryError(
            f"not enough memory: {size_text(weights)} of weights, {tokens} tokens of context and "
            f"each device's workspace do not fit in {limits}; {advice}"
        )
