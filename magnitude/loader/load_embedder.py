"""Fits an embedder or a reranker to one device, and loads it."""

from contextlib import ExitStack, closing

from magnitude.catalog.resolve import open_checkpoint
from magnitude.chat.model_info import chat_tokenizer
from magnitude.checkpoint.base import Checkpoint
from magnitude.checkpoint.pooling import declares_pooling
from magnitude.engine.embedding.model import STEP_INPUTS, LoadedEmbedder
from magnitude.engine.model import LoadedModel
from magnitude.errors import CheckpointError, InsufficientMemoryError, OptionError
from magnitude.interfaces.backend import Device
from magnitude.interfaces.registry import Registry, installed
from magnitude.kvcache.state import sequence_bytes
from magnitude.loader import selection
from magnitude.loader.chat_template import read_template
from magnitude.loader.embedder_spec import EmbedderSpec, is_embedder
from magnitude.loader.load import Model, load_model, memory_errors
from magnitude.loader.memory_budget import fit
from magnitude.loader.options import EngineOptions
from magnitude.loader.placement.devices import DeviceSet
from magnitude.loader.placement.loading import open_planner
from magnitude.loader.tuning.kernels import (
    allowed_seconds,
    starting_from,
    stored_choices,
    tune_kernels,
)
from magnitude.loader.tuning.self_check import safe_choices
from magnitude.utils.log import log, notice, size_text


def load_any(model: Model | Checkpoint, options: EngineOptions) -> LoadedModel | LoadedEmbedder:
    registry = installed()
    # Wrong options are refused before any download.
    planner = open_planner(registry, options)
    read_template(options.chat_template)
    opened = model if isinstance(model, Checkpoint) else open_checkpoint(model)
    if is_embedder(opened, registry):
        return EmbedderPlan(opened, options, registry, planner.devices).load()
    return load_model(opened, options, registry, planner=planner)


class EmbedderPlan:
    """The model runs whole on the first device. `--context` only ever shortens its own."""

    def __init__(
        self,
        opened: Checkpoint,
        options: EngineOptions,
        registry: Registry,
        devices: DeviceSet[Device],
    ) -> None:
        if devices.distributed:
            raise OptionError(f"{opened.name} cannot be split over machines: leave out --devices")
        self._registry, self._budget = registry, devices.budgets[0]
        self.spec = spec = EmbedderSpec(opened, options.quantize, registry)
        # A quantized cache would change the results, and little of it is held for long.
        self._kv = selection.kv_format(devices, "f16")
        budget, longest = self._budget, min(spec.target.context, options.context or 2**30)
        footprint = budget.device.footprint(spec.target, self._kv)
        rows, pages = footprint.max_rows, footprint.pages
        self.fixed_bytes = footprint.weights + footprint.workspace
        whole = longest if spec.architecture.encoder or options.context else None
        self.context = fit(footprint, longest, whole, budget.limit, budget.explicit).context
        # Each input of a full step may leave most of its last page empty.
        step = sequence_bytes(pages, rows, rows) + STEP_INPUTS * sequence_bytes(pages, 1, rows)
        self.state_bytes = max(sequence_bytes(pages, self.context, rows), step)
        if (needed := self.fixed_bytes + self.state_bytes) > budget.limit:
            raise InsufficientMemoryError(
                f"not enough memory: {opened.name} needs {size_text(needed)}, but there is room "
                f"for {size_text(budget.limit)}"
            )
        self._short = self.context < longest

    @memory_errors()
    def load(self, tune: bool = True) -> LoadedEmbedder:
        spec, device, kv = self.spec, self._budget.device, self._kv
        name, graph, recipe = spec.checkpoint.name, spec.target, spec.weights.applied_recipe
        if (tokenizer := chat_tokenizer(spec.checkpoint, spec.architecture)) is None:
            raise CheckpointError(f"{name} has no tokenizer")
        if spec.task == "embedding" and not declares_pooling(spec.checkpoint):
            notice(f"{name} declares no pooling, so the mean of its tokens is used.")
        if self._short:
            notice(f"Memory holds {self.context} of the {graph.context} tokens of {name}.")
        spec.weights.encode(device.threads)
        with ExitStack() as held:
            weights = held.enter_context(closing(device.load(graph)))
            # The check continues a sequence over several steps, which an encoder cannot do.
            safe = safe_choices(weights, kv, check=not spec.architecture.encoder)
            offered = starting_from(weights.tunables(kv, self.state_bytes), safe)
            kernels = [kernel for kernel in offered if kernel.workload not in ("decode", "verify")]
            tuner, seconds = self._registry.tuner, allowed_seconds() if tune else 0
            if tuner and seconds and len(stored_choices(kernels)) < len(kernels):
                weights.compile(kv, safe).close()  # This compiles the defaults side by side.
                tune_kernels(kernels, tuner, seconds, False)
            choices = safe | stored_choices(kernels)
            executor = held.enter_context(closing(weights.compile(kv, choices)))
            settings: dict[str, str | int] = {
                "backend": self._budget.backend,
                "device": device.name,
                "kv": kv.name,
                "quantize": recipe.name if recipe else "none",
                "draft": "none",
                "threads": device.threads,
            }
            log.info(
                "Loaded %s for %s: %s on %s, %s pooling, context %d.",
                *(name, spec.task, size_text(self.fixed_bytes), device.name),
                *(spec.pooling.mode, self.context),
            )
            return LoadedEmbedder(
                name=name,
                task=spec.task,
                executor=executor,
                width=next(iter(graph.outputs.values())).width,
                context=self.context,
                state_budget=self.state_bytes,
                token_limit=graph.token_limit,
                tokenizer=tokenizer,
                pooling=spec.pooling,
                takes_segments="segment" in graph.inputs,
                settings=settings,
                close=held.pop_all().close,
            )
