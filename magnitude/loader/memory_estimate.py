"""What a model will take and grant once it is loaded, known from its headers."""

from collections.abc import Callable
from pathlib import Path

from attrs import evolve, frozen

from magnitude.checkpoint.base import Checkpoint
from magnitude.engine.model import LoadedModel
from magnitude.errors import OptionError
from magnitude.interfaces.drafter import TextDrafter
from magnitude.interfaces.registry import installed
from magnitude.loader import selection
from magnitude.loader.chat_template import read_template, with_template
from magnitude.loader.load import load_model
from magnitude.loader.memory_budget import needed_bytes
from magnitude.loader.model_spec import ModelSpec, vet_drafter
from magnitude.loader.options import TORCHRUN, EngineOptions
from magnitude.loader.placement.opening import open_site
from magnitude.utils.log import notice


@frozen(kw_only=True, eq=False)
class MemoryEstimate:
    name: str
    context: int
    fixed_bytes: int
    """Weights and workspace."""
    context_bytes: int
    """The state of one sequence of `context` tokens."""
    load: Callable[[], LoadedModel]
    """Reads the files that were surveyed, so it downloads nothing."""
    files: tuple[Path, ...] = ()
    alone: bool = False
    """Whether it needs its devices to itself, and keeps the budget that it loads with."""

    @property
    def least_bytes(self) -> int:
        return self.fixed_bytes + self.context_bytes


class MemoryEstimator:
    """Fits each model, on its own, to the memory that was free when this was made."""

    def __init__(self, options: EngineOptions) -> None:
        self._registry = installed()
        selection.recipe(self._registry, options.quantize)  # A wrong name fails before a download.
        # The file is read once, so that a model that loads again keeps its template.
        self._template = read_template(options.chat_template)
        options = evolve(options, chat_template=None)
        self._site = open_site(self._registry, options)
        if options.devices == "auto":  # Its notices are given once.
            options = evolve(options, backend=self._site.backend)
        self.options = self._first_options = options
        texts = (d.name for d in self._registry.drafters if isinstance(d, TextDrafter))
        if options.draft not in ("none", *texts):
            self.options = evolve(self.options, draft="auto")
        self._kv = selection.largest_kv_format(self._site, options.kv)
        self.budget, self.limits = self._site.limit, self._site.limits

    def estimate(self, checkpoint: Checkpoint, *, first: bool = False) -> MemoryEstimate:
        """A chat template, or a drafter with weights of its own, suits one model. So only the
        `first` gets them."""
        if self.options.devices == TORCHRUN and not first:
            raise OptionError("the other machines hold only the model that they were started with")
        options = self._first_options if first else self.options
        checkpoint = with_template(checkpoint, self._template if first else None)
        checkpoint = vet_drafter(checkpoint, options, self._registry, self._site)
        spec = ModelSpec(checkpoint, options, self._registry)
        graph = spec.within(self._site).graph
        placement = self._site.place(graph, self._kv, options)
        context = placement.fit(self._kv).context
        footprint = placement.footprint(self._kv)
        fixed = footprint.weights + footprint.workspace
        state = needed_bytes(footprint, context) - fixed
        granted = self._site.granting(options, context, fixed + state)
        longest = graph.context

        def load() -> LoadedModel:
            if self._template and not first:
                notice(
                    f"--chat-template is for the first MODEL, so {checkpoint.name} keeps its own."
                )
            if not options.context and context < longest:
                notice(f"Memory holds {context} of the {longest} tokens of {checkpoint.name}.")
            return load_model(checkpoint, granted, self._registry)

        return MemoryEstimate(
            name=checkpoint.name,
            context=context,
            fixed_bytes=fixed,
            context_bytes=state,
            load=load,
            files=checkpoint.files,
            alone=placement.alone,
        )
