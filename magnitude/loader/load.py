"""From a model's name to an executor: open, build the graph, check memory, load, tune, compile."""

import os
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from functools import partial

from magnitude.catalog.resolve import open_checkpoint
from magnitude.chat.model_info import chat_tokenizer, starts_chats_with_bos, stop_tokens
from magnitude.checkpoint.base import Checkpoint
from magnitude.checkpoint.tokenizer import Tokenizer
from magnitude.checkpoint.weights import is_quantized
from magnitude.engine.model import LoadedModel
from magnitude.errors import CheckpointError, InsufficientMemoryError
from magnitude.interfaces.registry import Registry, installed
from magnitude.interfaces.tuner import Tunable, Tuned
from magnitude.loader import selection
from magnitude.loader.chat_template import read_template, with_template
from magnitude.loader.drafters import join
from magnitude.loader.model_spec import ModelSpec, notice_no_room, vet_drafter
from magnitude.loader.options import EngineOptions
from magnitude.loader.placement.opening import open_site
from magnitude.loader.state_identity import state_identity
from magnitude.loader.tuning.gain import TuneReport, compare
from magnitude.loader.tuning.kernels import allowed_seconds, stored_choices, tune_kernels
from magnitude.loader.tuning.kv_auto import choose_format
from magnitude.utils.log import log, notice, size_text

Model = str | os.PathLike[str]
_CACHE_CHECK_SHARE = 0.25


@contextmanager
def _memory_errors() -> Iterator[None]:
    """`fit` cannot foresee an address-space limit, or what other programs take meanwhile."""
    try:
        yield
    except MemoryError as error:
        raise InsufficientMemoryError(
            "not enough memory: the system refused more while the model was loading"
        ) from error


@_memory_errors()
def load_model(
    model: Model | Checkpoint,
    options: EngineOptions,
    registry: Registry | None = None,
    tune: bool = True,
    draft_scores: bool = False,
) -> LoadedModel:
    seconds = allowed_seconds() if tune else 0
    loader = _Loader(model, options, registry or installed(), seconds, draft_scores)
    stored = stored_choices(loader.kernels)
    if untuned := [kernel for kernel in loader.kernels if kernel.key not in stored]:
        loader.tune(untuned)
        stored = stored_choices(loader.kernels)
    # Nothing returned may refer to the loader, whose tunables would keep the weights alive.
    resident, checkpoint, tokenizer = loader.resident, loader.checkpoint, loader.tokenizer
    executor = resident.compile(loader.kv, stored)

    def close() -> None:
        executor.close()
        resident.close()

    settings, drafted = loader.settings, loader.drafted
    sources = [checkpoint, *([drafted.source.checkpoint] if drafted.source else [])]
    placement, identity = loader.placement, None
    if placement.authors:
        authors = filter(None, (loader.architecture.build, *placement.authors, drafted.build))
        identity = partial(state_identity, sources, settings, list(authors))
    log.info(
        "Loaded %s: %s on %s, %s threads, %s cache, context %d, draft %s.",
        *(checkpoint.name, size_text(placement.footprint(loader.kv).weights), settings["device"]),
        *(settings["threads"], settings["kv"], loader.fit.context, settings["draft"]),
    )
    return LoadedModel(
        name=checkpoint.name,
        executor=executor,
        vocabulary=loader.graph.outputs["logits"].width,
        context=loader.fit.context,
        state_budget=loader.fit.state_budget,
        tokenizer=tokenizer,
        chat_template=checkpoint.chat_template,
        stop_tokens=loader.stop_tokens(),
        sampling=checkpoint.sampling or loader.architecture.sampling,
        settings=settings,
        active_weight_bytes=loader.graph.active_weight_bytes,
        measure_bandwidth=loader.site.measure_bandwidth,
        close=close,
        suppressed_tokens=loader.suppressed_tokens,
        identity=identity,
        architecture=loader.architecture,
        drafting=drafted.drafting,
        tool_template=checkpoint.tool_template,
        chat_bos=starts_chats_with_bos(checkpoint, tokenizer),
    )


@_memory_errors()
def tune_model(model: Model, options: EngineOptions, seconds: float | None = None) -> TuneReport:
    """Tune every kernel again, whatever is stored."""
    loader = _Loader(model, options, installed(), seconds or allowed_seconds())
    with closing(loader.resident) as resident:
        results = loader.tune(loader.kernels)
        elapsed = time.monotonic() - loader.measuring_since
        if not results:
            return TuneReport((), (), elapsed)
        with (
            closing(resident.compile(loader.kv, {})) as default,
            closing(resident.compile(loader.kv, stored_choices(loader.kernels))) as tuned,
        ):
            return TuneReport(results, compare(default, tuned, loader.graph.token_limit), elapsed)


class _Loader:
    """Brings a model as far as resident weights and a chosen cache format. Everything that can be
    refused from options or headers is refused before a weight is read."""

    def __init__(
        self,
        model: Model | Checkpoint,
        options: EngineOptions,
        registry: Registry,
        seconds: float,
        draft_scores: bool = False,
    ) -> None:
        self._options, self._tuner, self._seconds = options, registry.tuner, seconds
        selection.recipe(registry, options.quantize)  # A wrong name fails before a download.
        self.site = site = open_site(registry, options)
        self.kv = selection.kv_format(site, options.kv)
        template = read_template(options.chat_template)
        opened = model if isinstance(model, Checkpoint) else open_checkpoint(model)
        opened = with_template(opened, template)
        wished = ModelSpec(vet_drafter(opened, options, registry, site), options, registry)
        spec = wished.within(site)
        self.checkpoint, self.architecture = spec.checkpoint, spec.architecture
        self.graph, recipe = spec.graph, spec.weights.applied_recipe
        self.drafted = spec.drafted
        if draft_scores and self.drafted.draft:
            self.graph = join(spec.target, self.drafted.draft, scores=True)
        self.suppressed_tokens = self._suppressed_tokens()
        largest = selection.largest_kv_format(site, options.kv)
        self.placement = site.place(self.graph, largest, options)
        self.kv = largest if self.architecture.sensitive_values else self.kv
        self.fit = self.placement.fit(self.kv)
        if spec is not wished and (source := wished.drafted.source):
            which = "the model's own head" if source.weights is wished.weights else None
            notice_no_room(which or source.checkpoint.name)

        quantized = recipe.name if recipe else "none"
        if quantized != "none" and options.quantize == "auto":
            notice(
                f"Quantizing the weights to {quantized}; --quantize none keeps them as they are."
            )
        elif quantized == "none" and options.quantize not in ("auto", "none"):
            as_is = is_quantized(self.checkpoint, registry.formats)
            reason = "is already quantized" if as_is else "has no matrix that fits it"
            notice(f"--quantize {options.quantize} changes nothing: this model {reason}.")
        for arrangement in self.placement.settings.values():
            notice(f"Running with {arrangement}.")
        spec.encode_weights(site.threads)
        with ThreadPoolExecutor(1) as beside:
            tokenizer = beside.submit(chat_tokenizer, self.checkpoint, self.architecture)
            self.resident = self.placement.load()
        self.tokenizer = tokenizer.result()

        self.measuring_since = time.monotonic()
        if self.kv != largest and self.tokenizer:
            self._check_cache_format(self.tokenizer, (site.backend, quantized))
        if not options.context and self.fit.context < self.graph.context:
            notice(f"Memory holds {self.fit.context} of the model's {self.graph.context} tokens.")
        self.kernels = self.resident.tunables(self.kv, self.fit.state_budget)
        self.settings: dict[str, str | int] = {
            "backend": site.backend,
            "device": site.name,
            "kv": self.kv.name,
            "quantize": quantized,
            "draft": self.drafted.name,
            "threads": site.threads,
            **self.placement.settings,
        }

    def tune(self, kernels: Sequence[Tunable]) -> Sequence[Tuned]:
        left = self._seconds - (time.monotonic() - self.measuring_since)
        if not (self._tuner and kernels and self._seconds):
            return ()
        # On a slow computer, compiling for the cache check must not use up the tuner's time.
        own_share = self._seconds * (1 - _CACHE_CHECK_SHARE)
        return tune_kernels(kernels, self._tuner, max(left, own_share))

    def stop_tokens(self) -> frozenset[int]:
        stops = stop_tokens(self.checkpoint, self.architecture, self.tokenizer)
        return frozenset(token for token in stops if token < self.graph.outputs["logits"].width)

    def _suppressed_tokens(self) -> tuple[int, ...]:
        vocabulary = self.graph.outputs["logits"].width
        tokens = tuple(token for token in self.checkpoint.suppressed_tokens if token < vocabulary)
        if len(tokens) == vocabulary:
            raise CheckpointError(f"suppress_tokens of {self.checkpoint.name} lists every token")
        return tokens

    def _check_cache_format(self, tokenizer: Tokenizer, variant: object) -> None:
        def encode(text: str) -> list[int]:
            tokens = tokenizer.encode(text)[: self.graph.context]
            if not tokens or max(tokens) >= self.graph.token_limit:
                raise CheckpointError(f"the tokenizer of {self.checkpoint.name} does not fit it")
            return tokens

        start, self.kv = (
            self.kv,
            choose_format(
                self.site.kv_formats,
                lambda format: self.resident.compile(format, {}),
                encode,
                (self.checkpoint.fingerprint, variant),
                self._seconds * _CACHE_CHECK_SHARE,
            ),
        )
        if self.kv != start:
            self.fit = self.placement.fit(self.kv)
