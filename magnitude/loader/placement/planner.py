"""Decides where a model goes: whole on one device, with experts offloaded, or in pipeline stages.

The planner knows only numbers. Loading takes them from a graph on opened devices and carries the
placement out. `magnitude models` takes them from a catalog's shape and prices the same placement.
"""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Generic

from attrs import evolve, frozen

from magnitude.errors import InsufficientMemoryError, OptionError
from magnitude.graph.state import Retention
from magnitude.interfaces.backend import Footprint, KVFormat
from magnitude.kvcache.state import sequence_bytes
from magnitude.loader.memory_budget import (
    DEFAULT_SHARE,
    SHORTEST_CONTEXT,
    USEFUL_CONTEXT,
    Fit,
    expert_slots,
    fit,
    longest_context,
    needed_bytes,
)
from magnitude.loader.placement.devices import D, DeviceBudget, DeviceSet
from magnitude.loader.placement.layer_split import LayerBudget, last_that, lay_out, speeds
from magnitude.utils.log import size_text


@frozen
class Boundaries:
    """Where a model may be cut into pipeline stages, and what that moves."""

    starts: Sequence[int]
    """The layers that a stage can start at."""
    read: Sequence[int]
    """How much of each layer's weights a decode step reads."""
    width: int
    """The most floats that one stage passes to the next for a token."""


class ModelCosts(ABC, Generic[D]):
    """What a model takes on a device."""

    context: int
    """The longest context that the model allows."""
    layer_count: int
    experts: int
    """The experts in a layer, or 0 if none can be offloaded."""
    expert_bytes: int

    @abstractmethod
    def footprint(self, device: D, kv: KVFormat, layers: range | None = None) -> Footprint:
        """The footprint of the whole model, or of the stage that has these layers."""

    @abstractmethod
    def offloaded(self, device: D, kv: KVFormat) -> tuple[Footprint, int]:
        """The footprint with no expert cached, and the bytes of one slot in every layer."""

    @abstractmethod
    def layer_bytes(self, device: D, kv: KVFormat) -> Callable[[int], Sequence[int]]:
        """Gives each layer's weights and state, for a context of so many tokens."""

    @property
    @abstractmethod
    def boundaries(self) -> Boundaries: ...


@frozen
class PlannedStage(Generic[D]):
    budget: DeviceBudget[D]
    layers: range
    footprint: Footprint
    """What the stage takes with the planner's cache format."""

    @property
    def state_bytes(self) -> int:
        """The bytes that are left for pages."""
        return self.budget.limit - self.footprint.weights - self.footprint.workspace


@frozen
class Placement(Generic[D]):
    model: ModelCosts[D]
    stages: Sequence[PlannedStage[D]]
    """The stages in the order of their layers. A model on one device is one stage."""
    context: int | None
    """The context that it was planned for. None leaves that to `Planner.fit`."""
    slots: int | None = None
    """The experts of each layer that stay on the device, if the others are offloaded."""
    exceeds_host: bool = False
    """Whether the computer's memory seems too small for the offloaded experts."""

    def footprints(self, kv: KVFormat) -> list[Footprint]:
        """Each stage's footprint with any cache format."""
        if self.slots is None:
            return [self.model.footprint(s.budget.device, kv, s.layers) for s in self.stages]
        return [_with_slots(*self.model.offloaded(self.stages[0].budget.device, kv), self.slots)]

    def footprint(self, kv: KVFormat) -> Footprint:
        """The footprint over all devices."""
        parts, pages = self.footprints(kv), Counter[Retention]()
        for part in parts:
            pages.update(dict(part.pages))
        return Footprint(
            weights=sum(part.weights for part in parts),
            workspace=sum(part.workspace for part in parts),
            pages=[*pages.items()],
            max_rows=min(part.max_rows for part in parts),
        )


@frozen
class Planner(Generic[D]):
    """Places models on a set of devices. In each method, `context` is the value of `--context`."""

    devices: DeviceSet[D]
    kv: KVFormat
    """The largest cache format that may be used."""
    bandwidths: Sequence[float] = ()
    """Each device's read bandwidth. Only pipeline stages need them."""

    def has_room(self, model: ModelCosts[D], context: int | None) -> bool:
        """Whether the model holds a useful context without offloading. `--draft auto` gives up a
        drafter with which it does not."""
        tokens = min(context or USEFUL_CONTEXT, model.context)
        if self.devices.pipelined:
            return self._in_stages(model, tokens) is not None
        (budget,) = self.devices.budgets
        return needed_bytes(model.footprint(budget.device, self.kv), tokens) <= budget.limit

    def max_context(self, model: ModelCosts[D]) -> int:
        """The longest `--context` that the model loads with, or 0."""
        if self.devices.pipelined:
            return last_that(lambda tokens: self.has_room(model, tokens), 1, model.context)
        (budget,) = self.devices.budgets
        least = model.footprint(budget.device, self.kv)
        if self._can_offload(model) and not self._exceeds_host(model):
            least, _ = model.offloaded(budget.device, self.kv)
        return longest_context(least, model.context, budget.limit)

    def find(self, model: ModelCosts[D], context: int | None) -> Placement[D] | None:
        """The fastest placement. On one device there always is one, which `fit` may refuse."""
        if self.devices.pipelined:
            return self._in_stages(model, context)
        return self._on_one_device(model, context)

    def place(self, model: ModelCosts[D], context: int | None) -> Placement[D]:
        """Like `find`, but raises an error that says why there is none."""
        if context and context > model.context:
            raise OptionError(
                f"context is {context}, but this model allows at most {model.context}"
            )
        if not (placement := self.find(model, context)):
            raise self._refusal(model, context)
        return placement

    def fit(self, placement: Placement[D], kv: KVFormat) -> Fit:
        """The context and the state budget, with a cache format that is at most the planner's."""
        model, context, whole = placement.model, placement.context, placement.footprint(kv)
        if self.devices.pipelined and context:
            # This much state fits before the first device is full, whatever kinds of page it is in.
            bounds = (
                stage.state_bytes * dict(whole.pages)[kind] // size
                for stage, part in zip(placement.stages, placement.footprints(kv), strict=True)
                for kind, size in part.pages
            )
            return Fit(context, max(min(bounds, default=0), _state_bytes(whole, context)))
        (budget,) = self.devices.budgets
        try:
            return fit(whole, model.context, context, budget.limit, budget.explicit)
        except InsufficientMemoryError as error:
            unable = model.experts and not self._can_offload(model)
            if not (unable and (other := self.devices.offloading_backend())):
                raise
            advice = f"{budget.backend} cannot offload experts, but --backend {other} can"
            raise InsufficientMemoryError(f"{error}; {advice}") from None

    def describe(self, placement: Placement[D]) -> dict[str, str]:
        """The placement for people, as a model's settings. A whole model on one device has none."""
        if placement.slots is not None:
            count = placement.model.experts
            return {"experts": f"{placement.slots} of each layer's {count} experts in memory"}
        stages = (
            f"layers {stage.layers.start + 1}-{stage.layers.stop} on {stage.budget.label}"
            for stage in placement.stages
        )
        return {"layout": ", ".join(stages)} if self.devices.pipelined else {}

    def in_stage_order(self) -> Sequence[DeviceBudget[D]]:
        """The fastest device comes last: it gets the head, which is read at every step, and the
        slowest gets the embedding, which is only looked up. Ranks keep their order."""
        if self.devices.distributed or not self.devices.pipelined:
            return self.devices.budgets
        paces = dict(zip(self.devices.budgets, speeds(self.bandwidths), strict=True))
        return sorted(paces, key=paces.__getitem__)

    def _on_one_device(self, model: ModelCosts[D], context: int | None) -> Placement[D]:
        (budget,) = self.devices.budgets
        layers, whole = range(model.layer_count), model.footprint(budget.device, self.kv)
        exceeds_host = self._exceeds_host(model)
        # A shorter context is better than a refusal. With neither, the device says why as it loads.
        enough = context or (SHORTEST_CONTEXT if exceeds_host else USEFUL_CONTEXT)
        if self._can_offload(model) and not self.has_room(model, enough):
            bare, slot = model.offloaded(budget.device, self.kv)
            slots = expert_slots(whole, bare, slot, model.context, context, budget.limit)
            if slots is not None:
                stage = PlannedStage(budget, layers, _with_slots(bare, slot, slots))
                return Placement(model, [stage], context, slots, exceeds_host)
        return Placement(model, [PlannedStage(budget, layers, whole)], context)

    def _can_offload(self, model: ModelCosts[D]) -> bool:
        return model.experts > 0 and self.devices.budgets[0].device.capabilities.expert_offloading

    def _exceeds_host(self, model: ModelCosts[D]) -> bool:
        """A CPU reads offloaded experts from their file, and a GPU from a copy in host memory."""
        is_gpu = self.devices.budgets[0].kind != "cpu"
        return is_gpu and model.expert_bytes > DEFAULT_SHARE * self.devices.host_bytes

    def _in_stages(self, model: ModelCosts[D], context: int | None) -> Placement[D] | None:
        cuts = model.boundaries
        offers = {budget: self._offer(model, budget) for budget in self.in_stage_order()}
        while layout := lay_out([*offers.values()], cuts.read, cuts.starts, model.context, context):
            stages = [
                PlannedStage(budget, layers, model.footprint(budget.device, self.kv, layers))
                for budget, layers in zip(offers, layout.layers, strict=True)
                if layers
            ]
            excess = [_state_bytes(s.footprint, layout.context) - s.state_bytes for s in stages]
            if max(excess) <= 0:
                return Placement(model, stages, layout.context)
            # Layers are sized from the whole model's footprint, and a stage's own may be more.
            for stage, over in zip(stages, excess, strict=True):
                if over > 0:
                    sizes = offers[stage.budget].layer_bytes(layout.context)
                    planned = sum(sizes[layer] for layer in stage.layers)
                    offers[stage.budget] = evolve(offers[stage.budget], bytes=planned - over)
        return None

    def _offer(self, model: ModelCosts[D], budget: DeviceBudget[D]) -> LayerBudget:
        whole = model.footprint(budget.device, self.kv)
        return LayerBudget(
            bytes=budget.limit - whole.workspace - stage_io_bytes(whole, model.boundaries.width),
            bandwidth=self.bandwidths[self.devices.budgets.index(budget)],
            layer_bytes=model.layer_bytes(budget.device, self.kv),
            least=int(self.devices.distributed) if budget.layers is None else budget.layers,
            most=budget.layers,
        )

    def _refusal(self, model: ModelCosts[D], context: int | None) -> Exception:
        budgets, count, starts = self.devices.budgets, model.layer_count, model.boundaries.starts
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
        if context and (shorter := self._in_stages(model, None)):
            advice = f"--context {shorter.context} would fit"
        elif given:
            advice = "try other numbers of layers, or leave them out"
        elif model.experts:
            advice = "without --devices, its experts can be offloaded within --memory"
        else:
            advice = "try a smaller quantization"
        weights = model.footprint(budgets[-1].device, self.kv).weights
        tokens = context or min(SHORTEST_CONTEXT, model.context)
        return InsufficientMemoryError(
            f"not enough memory: {size_text(weights)} of weights, {tokens} tokens of context and "
            f"each device's workspace do not fit in {limits}; {advice}"
        )


def stage_io_bytes(footprint: Footprint, width: int) -> int:
    """The bytes of a stage's input and output: a step's rows in float32, twice."""
    return 2 * 4 * footprint.max_rows * width


def _state_bytes(footprint: Footprint, tokens: int) -> int:
    return sequence_bytes(footprint.pages, tokens, footprint.max_rows)


def _with_slots(bare: Footprint, slot: int, slots: int) -> Footprint:
    return evolve(bare, weights=bare.weights + slots * slot)
