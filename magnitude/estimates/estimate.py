"""The memory and speed of one variant on some devices."""

from bisect import bisect_left
from collections.abc import Iterator, Sequence

from attrs import evolve

from magnitude.catalog.entry import AssignedDrafter, CatalogEntry, Variant
from magnitude.catalog.shape import Shape
from magnitude.estimates.placing import Load, OneDevice, Placed, SeveralDevices, Site
from magnitude.estimates.rates import Work
from magnitude.estimates.results import Estimate
from magnitude.estimates.seats import Seat, splits
from magnitude.interfaces.registry import installed
from magnitude.loader import selection
from magnitude.loader.memory_budget import USEFUL_CONTEXT, needed_bytes
from magnitude.loader.options import TORCHRUN, EngineOptions
from magnitude.utils.system import available_memory

PROGRAM_BYTES = 60_000_000
TOKENIZER_BYTES_A_TOKEN = 700
"""Both lie in the share of the computer's memory that loading leaves alone."""
DISK_BYTES_S = 2e9
"""Assumed, for experts that the system's file cache cannot hold: an ordinary NVMe drive."""


class Estimator:
    def __init__(
        self, seats: Sequence[Seat], options: EngineOptions, agents: int = 1, measure: bool = True
    ) -> None:
        """Without `measure`, only stored speeds are used."""
        self._options, self._agents, self._measure = options, agents, measure
        self._first, self._host_bytes = seats[0], available_memory()
        for seat in seats:  # A wrong name fails before the measuring.
            self._kv = selection.kv_format(seat.profile, options.kv)
        largest = selection.largest_kv_format(seats[-1].profile, options.kv)
        self._splits = splits(options)
        self._site: Site = (
            SeveralDevices(seats, largest, measure, options.devices == TORCHRUN)
            if self._splits
            else OneDevice(seats[0], largest, self._host_bytes)
        )

    def complete(self, estimate: Estimate, entry: CatalogEntry, variant: Variant) -> Estimate:
        """With its figures, if the entry has the facts for them."""
        loads = list(_loads(entry, variant, self._options.draft == "auto"))
        if not loads or (self._splits and not loads[0].shape.layers):
            return estimate
        context, agents = estimate.context, self._agents
        tried = [(asked, *self._placed(loads, asked)) for asked in self._contexts(loads, context)]
        holds = [placed.longest(load, agents) if placed else 0 for _, load, placed in tried]
        estimate = evolve(estimate, fits=max(holds) >= context, longest_context=max(holds))
        asked, load, placed = next(
            (each for each, held in zip(tried, holds, strict=True) if held >= context), tried[0]
        )
        if self._options.draft == "auto" and (entry.drafter or entry.head):
            unknown = entry.drafter and not _drafter_bytes(entry.drafter, load.shape)
            fate = "fits" if load is loads[0] else "too large"
            estimate = evolve(estimate, drafter="unknown size" if unknown else fate)
        program = PROGRAM_BYTES + TOKENIZER_BYTES_A_TOKEN * load.shape.vocabulary
        if not (estimate.fits and placed):
            whole = needed_bytes(self._site.whole(load), context, agents)
            return evolve(estimate, memory_bytes=whole + program * self._first.profile.on_host)

        needs: dict[str, str | int] = {}
        if asked and asked != self._options.context:
            needs["context"] = asked
        if self._options.devices == TORCHRUN and load is not loads[0]:
            needs["draft"] = "none"  # Machines cannot give a drafter up by themselves.
        parts, slots = placed.parts, placed.slots
        memory = sum(needed_bytes(part.footprint, context, agents) for part in parts)
        estimate = evolve(
            estimate,
            placement="split" if len(parts) > 1 else "whole" if slots is None else "streamed",
            layers=[(part.seat.label, part.layers) for part in parts] if len(parts) > 1 else None,
            hit_rate=None if slots is None else min(slots / load.shape.experts, 1),
            needs=needs,
            memory_bytes=memory + program * any(part.seat.profile.on_host for part in parts),
        )
        return self._timed(estimate, variant, load, placed)

    def _contexts(self, loads: Sequence[Load], context: int) -> list[int | None]:
        """The values of `--context` to try. Loading keeps room for one conversation of that length,
        and may give the rest to a drafter, experts or layers; so several agents may need more."""
        alone, given = loads[-1], self._options.context
        widest, whole = self._site.widest(alone), self._site.whole(alone)
        wanted = needed_bytes(whole, context, self._agents)
        enough = bisect_left(range(widest), wanted, key=lambda n: needed_bytes(whole, n))
        others = (max(enough, context), widest) if widest >= context else (widest,)
        return [*dict.fromkeys([given and min(given, alone.context), *filter(None, others)])]

    def _placed(self, loads: Sequence[Load], asked: int | None) -> tuple[Load, Placed | None]:
        """As `--draft auto` does, a drafter that leaves too little memory is given up."""
        context = min(asked or USEFUL_CONTEXT, loads[0].context)
        load = next((each for each in loads if self._site.has_room(each, context)), loads[-1])
        return load, self._site.place(load, asked)

    def _timed(self, estimate: Estimate, variant: Variant, load: Load, placed: Placed) -> Estimate:
        shape, depth, agents = load.shape, estimate.context, self._agents
        if not (shape.step_parameters and shape.token_multiplies):
            return estimate
        evenly = load.weights * shape.step_parameters / shape.parameters
        step_bytes = variant.step_bytes or evenly
        work = Work(shape=shape, weight_bytes=load.weights, step_bytes=step_bytes, kv=self._kv)
        rows = min(part.footprint.max_rows for part in placed.parts)
        decode = prefill = head = 0.0
        for part in placed.parts:
            if (rates := part.seat.profile.rates(self._measure)) is None:
                return estimate
            share, head = (
                part.layers / shape.layers if shape.layers else 1,
                rates.head_seconds(work),
            )
            decode += share * (rates.decode_seconds(work, depth, agents) - head)
            prefill += share * rates.prefill_seconds(work, depth, rows)
        decode += head
        if estimate.hit_rate is not None:
            if (seconds := self._fetch_seconds(load)) is None:
                return estimate
            missing = (1 - estimate.hit_rate) * load.expert_bytes * seconds
            decode += missing * work.expert_share(agents)
            prefill += missing * work.expert_share(rows) / rows
        return evolve(estimate, decode_tok_s=1 / decode, prefill_tok_s=1 / prefill)

    def _fetch_seconds(self, load: Load) -> float | None:
        """For a byte of experts."""
        seat = self._first
        seconds = seat.profile.fetch_seconds(self._measure)
        if seconds is None or seat.profile.kind != "cpu":
            return seconds
        cached = min(max(self._host_bytes - seat.limit, 0) / load.expert_bytes, 1)
        return seconds + (1 - cached) / DISK_BYTES_S


def _loads(entry: CatalogEntry, variant: Variant, drafting: bool) -> Iterator[Load]:
    """As `--draft auto` tries them, ending with the model alone. None if facts are missing."""
    shape, weights = entry.shape, _weight_bytes(entry, variant)
    if not (shape and weights and entry.context):
        return
    evenly = weights * shape.expert_parameters // shape.parameters
    alone = Load(
        shape=shape,
        together=shape,
        weights=weights,
        expert_bytes=min(variant.expert_bytes or evenly, weights),
        context=entry.context,
    )
    if drafting and entry.drafter and (more := _drafter_bytes(entry.drafter, shape)):
        yield evolve(alone, together=entry.drafter.shape or shape, drafter_bytes=more)
    if drafting and entry.head:
        more = weights * max(entry.head.parameters - shape.parameters, 0) // shape.parameters
        yield evolve(alone, together=entry.head, drafter_bytes=more)
    yield alone


def _weight_bytes(entry: CatalogEntry, variant: Variant) -> int | None:
    if not (entry.shape and entry.shape.parameters):
        return None
    if variant.weight_bytes or not variant.bytes:
        return variant.weight_bytes
    stored = max(entry.shape.parameters, entry.head.parameters if entry.head else 0)
    return variant.bytes * entry.shape.parameters // stored


def _drafter_bytes(drafter: AssignedDrafter, target: Shape) -> int | None:
    if drafter.weight_bytes or not drafter.shape or drafter.file:
        return drafter.weight_bytes or drafter.bytes
    # Safetensors, which are quantized on load.
    recipe = selection.recipe(installed(), "auto")
    encoder = recipe.choose(1024, False) if recipe else None
    size = encoder.format.block_bytes / encoder.format.block if encoder else 2
    return round(max(drafter.shape.parameters - target.parameters, 0) * size)
