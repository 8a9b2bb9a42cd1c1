"""What a model will be once loaded, worked out before any weight is read."""

from attrs import evolve

from magnitude.checkpoint.base import Checkpoint
from magnitude.checkpoint.weights import WeightLoader
from magnitude.engine.model import SpeculativeConfig
from magnitude.interfaces.registry import Registry
from magnitude.loader import selection
from magnitude.loader.drafters import add_drafters
from magnitude.loader.memory_budget import USEFUL_CONTEXT
from magnitude.loader.options import EngineOptions
from magnitude.loader.placement.site import Site
from magnitude.utils.log import notice


class ModelSpec:
    """A model's graph, from its headers alone."""

    def __init__(self, opened: Checkpoint, options: EngineOptions, registry: Registry) -> None:
        self._opened, self._options, self._registry = opened, options, registry
        self.checkpoint = selection.adapted(registry, opened)
        self.architecture = selection.architecture(registry, self.checkpoint)
        self.recipe = selection.recipe_for(registry, options.quantize, self.checkpoint)
        self.weights = WeightLoader(self.checkpoint, registry.formats, self.recipe)
        self.target = self.architecture.build(self.checkpoint, self.weights)
        self.weights.check_all_taken(self.architecture.ignored_tensors)
        self.drafted = add_drafters(self.checkpoint, self.weights, self.target, options, registry)
        self.graph = self.drafted.graph

    def within(self, site: Site) -> "ModelSpec":
        """`--draft auto` gives up a drafter that leaves too little memory for a useful context."""
        options, source = self._options, self.drafted.source
        if options.draft != "auto" or source is None:
            return self
        context = min(options.context or USEFUL_CONTEXT, self.graph.context)
        if site.has_room(self.graph, selection.largest_kv_format(site, options.kv), context):
            return self
        if source.weights is not self.weights:  # The model may still have a head of its own.
            unassigned = evolve(self._opened, open_drafter=None)
            return ModelSpec(unassigned, options, self._registry).within(site)
        alone = ModelSpec(self._opened, evolve(options, draft="none"), self._registry)
        alone.drafted = evolve(
            alone.drafted, drafting=SpeculativeConfig(self.drafted.drafting.texts)
        )
        return alone

    def encode_weights(self, threads: int) -> None:
        for weights in dict.fromkeys([self.weights, self.drafted.weights or self.weights]):
            weights.encode(threads)


def vet_drafter(
    opened: Checkpoint, options: EngineOptions, registry: Registry, site: Site
) -> Checkpoint:
    """Without its assigned drafter, if that would be downloaded only to be given up."""
    peek, opened = opened.peek_drafter, evolve(opened, peek_drafter=None)
    if not (options.draft == "auto" and opened.open_drafter and peek and (drafter := peek())):
        return opened
    wished = ModelSpec(evolve(opened, open_drafter=lambda: drafter), options, registry)
    source = wished.drafted.source
    if source and source.weights is not wished.weights:  # Or a notice has said that it is unsuited.
        if wished.within(site) is wished:
            return opened
        notice_no_room(drafter.name)
    return evolve(opened, open_drafter=None)


def notice_no_room(drafter: str) -> None:
    notice(f"Not drafting with {drafter}: it would leave too little memory for the context.")
