"""The memory and speed of one variant, in the placement that loading would choose."""

from bisect import bisect_left
from collections.abc import Sequence
from functools import cached_property

from attrs import evolve, frozen

from magnitude.catalog.entry import CatalogEntry, Variant
from magnitude.estimates.profile import DeviceProfile
from magnitude.estimates.rates import Work
from magnitude.estimates.results import Estimate
from magnitude.estimates.shape_costs import ShapeCosts, candidates, drafter_bytes
from magnitude.interfaces.backend import Footprint
from magnitude.loader import selection
from magnitude.loader.memory_budget import longest_context, needed_bytes
from magnitude.loader.options import EngineOptions
from magnitude.loader.placement.devices import DeviceSet
from magnitude.loader.placement.planner import Placement, Planner

PROGRAM_BYTES = 60_000_000
TOKENIZER_BYTES_A_TOKEN = 700
"""The process's and its tokenizer's memory lie in the share of the computer's memory that loading
leaves alone."""
DISK_BYTES_S = 2e9
"""The assumed speed of experts that the file cache cannot hold: an ordinary NVMe drive's."""


@frozen
class _Attempt:
    """What loading would do with one value of `--context`."""

    asked: int | None
    model: ShapeCosts
    placement: Placement[DeviceProfile] | None
    holds: int
    """The longest context that each agent could then have."""


class Estimator:
    def __init__(
        self,
        devices: DeviceSet[DeviceProfile],
        options: EngineOptions,
        agents: int = 1,
        measure: bool = True,
    ) -> None:
        """Without `measure`, only stored speeds are used."""
        self._devices, self._options = devices, options
        self._agents, self._measure = agents, measure
        self._largest_kv = selection.largest_kv_format(devices, options.kv)

    def complete(self, estimate: Estimate, entry: CatalogEntry, variant: Variant) -> Estimate:
        """The estimate with its figures, if the entry has the facts for them."""
        devices, context, agents = self._devices, estimate.context, self._agents
        drafting = self._options.draft == "auto" and devices.draft_graphs
        models = [*candidates(entry, variant, drafting)]
        if not models or (devices.pipelined and not models[0].layer_count):
            return estimate
        attempts = [self._attempt(models, asked) for asked in self._contexts(models[-1], context)]
        longest = max(attempt.holds for attempt in attempts)
        estimate = evolve(estimate, fits=longest >= context, longest_context=longest)
        chosen = next((each for each in attempts if each.holds >= context), attempts[0])
        model, placement = chosen.model, chosen.placement
        if drafting and (entry.drafter or entry.head):
            unknown = entry.drafter and not drafter_bytes(entry.drafter, model.shape)
            fate = "fits" if model is models[0] else "too large"
            estimate = evolve(estimate, drafter="unknown size" if unknown else fate)
        program = PROGRAM_BYTES + TOKENIZER_BYTES_A_TOKEN * model.shape.vocabulary
        if not (estimate.fits and placement):
            whole = needed_bytes(self._whole(model), context, agents)
            return evolve(estimate, memory_bytes=whole + program * devices.budgets[0].on_host)

        needs: dict[str, str | int] = {}
        if chosen.asked and chosen.asked != self._options.context:
            needs["context"] = chosen.asked
        if devices.distributed and model is not models[0]:
            needs["draft"] = "none"  # Ranks cannot give a drafter up by themselves.
        stages, slots = placement.stages, placement.slots
        memory = sum(needed_bytes(stage.footprint, context, agents) for stage in stages)
        estimate = evolve(
            estimate,
            placement="split" if len(stages) > 1 else "whole" if slots is None else "streamed",
            layers=[(s.budget.label, len(s.layers)) for s in stages] if len(stages) > 1 else None,
            hit_rate=None if slots is None else min(slots / model.experts, 1),
            needs=needs,
            memory_bytes=memory + program * any(stage.budget.on_host for stage in stages),
        )
        evenly = model.weights * model.shape.step_parameters / model.shape.parameters
        work = Work(
            shape=model.shape,
            weight_bytes=model.weights,
            step_bytes=variant.step_bytes or evenly,
            kv=selection.kv_format(devices, self._options.kv, entry.sensitive_values),
        )
        return self._timed(estimate, work, placement)

    @cached_property
    def _planner(self) -> Planner[DeviceProfile]:
        budgets = self._devices.budgets if self._devices.pipelined else ()
        known = [budget.device.bandwidth(self._measure) or 0 for budget in budgets]
        # Until it is measured, memory that is a GPU's own is taken to be the faster.
        guessed = [1.0 if budget.on_host else 10.0 for budget in budgets]
        return Planner(self._devices, self._largest_kv, known if all(known) else guessed)

    def _whole(self, model: ShapeCosts) -> Footprint:
        """The footprint if the device that runs the last stage held the whole model."""
        return model.footprint(self._planner.in_stage_order()[-1].device, self._largest_kv)

    def _contexts(self, alone: ShapeCosts, context: int) -> list[int | None]:
        """The values of `--context` to try. Loading keeps room for one conversation of that length,
        and may give the rest to a drafter, experts or layers; so several agents may need more."""
        given, widest = self._options.context, self._planner.max_context(alone)
        whole = self._whole(alone)
        wanted = needed_bytes(whole, context, self._agents)
        enough = bisect_left(range(widest), wanted, key=lambda n: needed_bytes(whole, n))
        others = (max(enough, context), widest) if widest >= context else (widest,)
        return [*dict.fromkeys([given and min(given, alone.context), *filter(None, others)])]

    def _attempt(self, models: Sequence[ShapeCosts], asked: int | None) -> _Attempt:
        model = next((m for m in models[:-1] if self._planner.has_room(m, asked)), models[-1])
        placement = self._planner.find(model, asked)
        if placement is None or placement.exceeds_host:
            return _Attempt(asked, model, None, 0)
        holds = min(
            longest_context(stage.footprint, model.context, stage.budget.limit, self._agents)
            for stage in placement.stages
        )
        return _Attempt(asked, model, placement, holds)

    def _timed(
        self, estimate: Estimate, work: Work, placement: Placement[DeviceProfile]
    ) -> Estimate:
        shape, depth, agents = work.shape, estimate.context, self._agents
        if not (shape.step_parameters and shape.token_multiplies):
            return estimate
        rows = min(stage.footprint.max_rows for stage in placement.stages)
        decode = prefill = head = 0.0
        for stage in placement.stages:
            if (rates := stage.budget.device.rates(self._measure)) is None:
                return estimate
            share = len(stage.layers) / shape.layers if shape.layers else 1
            head = rates.head_seconds(work)
            decode += share * (rates.decode_seconds(work, depth, agents) - head)
            prefill += share * rates.prefill_seconds(work, depth, rows)
        decode += head
        if estimate.hit_rate is not None:
            expert_bytes = placement.model.expert_bytes
            if (seconds := self._fetch_seconds(expert_bytes)) is None:
                return estimate
            missing = (1 - estimate.hit_rate) * expert_bytes * seconds
            decode += missing * work.expert_share(agents)
            prefill += missing * work.expert_share(rows) / rows
        return evolve(estimate, decode_tok_s=1 / decode, prefill_tok_s=1 / prefill)

    def _fetch_seconds(self, expert_bytes: int) -> float | None:
        """The seconds to fetch one of so many bytes of offloaded experts."""
        (budget,) = self._devices.budgets
        seconds = budget.device.fetch_seconds(self._measure)
        if seconds is None or budget.kind != "cpu":
            return seconds
        cached = min(max(self._devices.host_bytes - budget.limit, 0) / expert_bytes, 1)
        return seconds + (1 - cached) / DISK_BYTES_S
