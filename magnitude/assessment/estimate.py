"""The memory and speed of one variant on one device."""

from collections.abc import Iterator

from attrs import evolve, frozen

from magnitude import choosing
from magnitude.assessment.profile import Profile
from magnitude.assessment.rates import Rates, Work
from magnitude.assessment.results import Estimate
from magnitude.backend import Footprint
from magnitude.catalog.entry import AssignedDrafter, Entry, Variant
from magnitude.catalog.shape import Shape
from magnitude.fit import longest_context, needed_bytes
from magnitude.options import EngineOptions
from magnitude.registry import installed

PROGRAM_BYTES = 60_000_000
TOKENIZER_BYTES_A_TOKEN = 700
"""Both lie in the share of the computer's memory that loading leaves alone."""


@frozen(kw_only=True)
class Estimator:
    profile: Profile
    rates: Rates | None
    options: EngineOptions
    usable: int
    agents: int

    def complete(self, estimate: Estimate, entry: Entry, variant: Variant) -> Estimate:
        """With its figures, if the entry has the facts for them."""
        shape, weights = entry.shape, _weight_bytes(entry, variant)
        if not (shape and weights and entry.context):
            return estimate
        context = estimate.context
        footprint, drafter = self._loaded(entry, shape, weights, min(context, entry.context))
        longest = longest_context(footprint, entry.context, self.usable, self.agents)
        program = PROGRAM_BYTES + TOKENIZER_BYTES_A_TOKEN * shape.vocabulary
        estimate = evolve(
            estimate,
            fits=longest >= context,
            drafter=drafter,
            memory_bytes=needed_bytes(footprint, context, self.agents)
            + program * self.profile.on_host,
            longest_context=longest,
        )
        if not (estimate.fits and self.rates and shape.step_parameters):
            return estimate
        work = Work(
            shape=shape,
            weight_bytes=weights,
            step_bytes=variant.step_bytes or weights * shape.step_parameters / shape.parameters,
            kv=choosing.kv_format(self.profile, self.options.kv),
        )
        return evolve(
            estimate,
            decode_tok_s=1 / self.rates.decode_seconds(work, context, self.agents),
            prefill_tok_s=1 / self.rates.prefill_seconds(work, context, footprint.max_rows),
        )

    def _loaded(
        self, entry: Entry, shape: Shape, weights: int, context: int
    ) -> tuple[Footprint, str | None]:
        """What the engine would load, and what becomes of the drafter."""
        kv = choosing.largest_kv_format(self.profile, self.options.kv)
        alone = self.profile.footprint(shape, weights, kv)
        if self.options.draft != "auto" or not (entry.drafter or entry.head):
            return alone, None
        choices = list(_drafters(entry, shape, weights))
        unknown = entry.drafter and not _drafter_bytes(entry.drafter, shape)
        for index, (together, more) in enumerate(choices):
            footprint = self.profile.footprint(together, weights + more, kv)
            if needed_bytes(footprint, context) <= self.usable:
                return footprint, "unknown size" if unknown else "too large" if index else "fits"
        return alone, "unknown size" if unknown else "too large"


def _weight_bytes(entry: Entry, variant: Variant) -> int | None:
    if not (entry.shape and entry.shape.parameters):
        return None
    if variant.weight_bytes or not variant.bytes:
        return variant.weight_bytes
    stored = max(entry.shape.parameters, entry.head.parameters if entry.head else 0)
    return variant.bytes * entry.shape.parameters // stored


def _drafters(entry: Entry, shape: Shape, weights: int) -> Iterator[tuple[Shape, int]]:
    """As `--draft auto` tries them: the shape with each, and the bytes that it adds."""
    if entry.drafter and (more := _drafter_bytes(entry.drafter, shape)):
        yield entry.drafter.shape or shape, more
    if entry.head:
        yield (
            entry.head,
            weights * max(entry.head.parameters - shape.parameters, 0) // shape.parameters,
        )


def _drafter_bytes(drafter: AssignedDrafter, target: Shape) -> int | None:
    if drafter.weight_bytes or not drafter.shape or drafter.file:
        return drafter.weight_bytes or drafter.bytes
    # Safetensors, which are quantized on load.
    recipe = choosing.recipe(installed(), "auto")
    encoder = recipe.choose(1024, False) if recipe else None
    size = encoder.format.block_bytes / encoder.format.block if encoder else 2
    return round(max(drafter.shape.parameters - target.parameters, 0) * size)
