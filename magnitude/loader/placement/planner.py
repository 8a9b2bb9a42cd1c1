"""Chooses among a model's placements, or says why it has none.

The planner knows only numbers. So loading carries out the very placement that `magnitude models`
shows.
"""

from collections.abc import Iterator

from attrs import frozen

from magnitude.errors import InsufficientMemoryError, OptionError
from magnitude.loader.memory_budget import SHORTEST_CONTEXT, USEFUL_CONTEXT
from magnitude.loader.placement.costs import ModelCosts
from magnitude.loader.placement.devices import D
from magnitude.loader.placement.layouts import (
    LAYOUTS,
    Offloaded,
    Placement,
    Site,
    Whole,
)
from magnitude.utils.log import size_text


@frozen
class Planner(Site[D]):
    def has_room(self, model: ModelCosts[D], context: int | None) -> bool:
        """Whether the model holds a useful context without spilling. `--draft auto` gives up a
        drafter with which it does not."""
        tokens = min(context or USEFUL_CONTEXT, model.context)
        return any(self._fitting(model, tokens, spills=False))

    def max_context(self, model: ModelCosts[D]) -> int:
        """The longest `--context` that the model loads with, or 0."""
        longest = 0
        for kind in LAYOUTS:
            if longest < model.context:
                longest = max(longest, kind.max_context(self, model))
        return longest

    def find(self, model: ModelCosts[D], context: int | None) -> Placement[D] | None:
        """The fastest of the placements that come nearest to a useful context. One that does not
        spill needs no price, so most models load without any speed being measured."""
        wanted, found = min(context or USEFUL_CONTEXT, model.context), []
        for placement in self._fitting(model, context, spills=False):
            if placement.holds() >= wanted:
                return placement
            found.append(placement)
        found += self._fitting(model, context, spills=True)
        tokens = min(max((each.holds() for each in found), default=0), wanted)
        found = [each for each in found if each.holds() >= tokens]
        if len(found) > 1:
            work = model.work(self.kv)
            paces = [pace for each in found if (pace := each.pace(work, tokens))]
            if len(paces) == len(found):
                return found[paces.index(min(paces, key=lambda pace: pace.turn))]
        return next(iter(found), None)

    def place(self, model: ModelCosts[D], context: int | None) -> Placement[D]:
        """Like `find`, but raises an error that says why there is none."""
        if context and context > model.context:
            raise OptionError(
                f"context is {context}, but this model allows at most {model.context}"
            )
        if placement := self.find(model, context):
            return placement
        if self.devices.pipelined or self.devices.opened_spares():
            raise self._refusal(model, context)
        budget = Offloaded.device(self, model)
        offloaded = Offloaded.on(budget, self, model, context) if budget else None
        placement = offloaded or Whole.on(self.devices.budgets[0], self, model, context)
        try:
            placement.fit(self.kv)
        except InsufficientMemoryError as error:
            if budget or not (advice := self._from_disk(model)):
                raise
            raise InsufficientMemoryError(f"{error}; {advice}") from None
        return placement

    def explain(self, placement: Placement[D]) -> str | None:
        """The line that `serve` and `models` show. A whole model on the usual device needs none."""
        return ", ".join(placement.describe().values()) or None

    def _fitting(
        self, model: ModelCosts[D], context: int | None, spills: bool
    ) -> Iterator[Placement[D]]:
        least = context or min(SHORTEST_CONTEXT, model.context)
        for kind in (kind for kind in LAYOUTS if kind.spills == spills):
            yield from (each for each in kind.offers(self, model, context) if each.holds() >= least)

    def _from_disk(self, model: ModelCosts[D]) -> str | None:
        other = self.devices.offloading_backend() if model.experts else None
        return other and f"--backend {other} can read its experts from the disk"

    def _refusal(self, model: ModelCosts[D], context: int | None) -> Exception:
        budgets, count = [*self.devices.budgets, *self.devices.opened_spares()], model.layer_count
        starts = model.boundaries.starts if self.devices.pipelined else ()
        given = [budget.layers for budget in budgets if budget.layers is not None]
        if sum(given) > count or (sum(given) < count and len(given) == len(budgets)):
            return OptionError(f"devices shares out {sum(given)} layers, but the model has {count}")
        if self.devices.distributed and len(budgets) > len(starts):
            return OptionError(f"the model can be split over up to {len(starts)} machines")
        limits = ", ".join(f"{size_text(budget.limit)} on {budget.label}" for budget in budgets)
        if given and len(starts) < count:
            after = ", ".join(map(str, starts[1:])) or "none"
            return OptionError(
                f"those numbers of layers do not fit in {limits}, or part layers that share a "
                f"cache; this model can be split after these layers: {after}"
            )
        if context and (longest := self.max_context(model)) > 1:
            advice = f"--context {longest} would fit"
        elif given:
            advice = "try other numbers of layers, or leave them out"
        elif model.experts and self.devices.pipelined:
            advice = "without --devices, its experts can be offloaded within --memory"
        else:
            advice = self._from_disk(model) or "try a smaller quantization"
        weights = model.footprint(budgets[-1].device, self.kv).weights
        tokens = context or min(SHORTEST_CONTEXT, model.context)
        return InsufficientMemoryError(
            f"not enough memory: {size_text(weights)} of weights, {tokens} tokens of context and "
            f"each device's workspace do not fit in {limits}; {advice}"
        )
