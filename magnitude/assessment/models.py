"""Every variant in the catalogs, as it would run on this computer."""

from magnitude import choosing
from magnitude.assessment.estimate import Estimator
from magnitude.assessment.profile import Profile
from magnitude.assessment.recommending import common_benchmark, recommend
from magnitude.assessment.results import Assessment, Estimate
from magnitude.catalog.entry import Entry, Variant
from magnitude.catalog.lookup import Catalog
from magnitude.checkpoint.hub_cache import cached_entry
from magnitude.errors import CheckpointError, InsufficientMemoryError, OptionError
from magnitude.fit import USEFUL_CONTEXT, memory_limit
from magnitude.options import EngineOptions
from magnitude.registry import installed
from magnitude.report import notice

MAX_AGENTS = 32
"""The fewest sequences that any built-in backend allows a step."""


def assess(
    options: EngineOptions,
    context: int | None = None,
    agents: int = 1,
    usable: int | None = None,
    measure: bool = True,
) -> Assessment:
    """`usable` replaces what is free now. Without `measure`, only stored speeds are used."""
    context = EngineOptions(context=options.context if context is None else context).context
    if isinstance(agents, bool) or not isinstance(agents, int) or not 1 <= agents <= MAX_AGENTS:
        raise OptionError(f"agents must be a whole number from 1 to {MAX_AGENTS}: {agents!r}")
    _, profile = choosing.first_backend(installed(), options, lambda b: Profile(b, options.threads))
    choosing.kv_format(profile, options.kv)  # A wrong name fails before the measuring.
    usable = memory_limit(options, profile.available_memory()) if usable is None else usable
    try:
        rates = profile.rates(measure)
    except InsufficientMemoryError as error:
        notice(f"No speeds can be estimated: {error}")
        rates = None
    estimator = Estimator(
        profile=profile, rates=rates, options=options, usable=usable, agents=agents
    )
    catalog = Catalog()
    catalog.report_mistakes()
    benchmark = common_benchmark(catalog.entries.values())
    estimates = [
        estimator.complete(
            listed(f"{id}:{name}", entry, variant, context, benchmark), entry, variant
        )
        for id, entry in catalog.entries.items()
        for name, variant in entry.variants.items()
    ]
    best, reason = recommend(estimates, benchmark)
    return Assessment(
        device=profile.name,
        backend=profile.backend.name,
        usable_bytes=usable,
        context=context or USEFUL_CONTEXT,
        agents=agents,
        benchmark=benchmark,
        models=estimates,
        recommended=best.model if best else None,
        reason=reason,
    )


def listed(
    model: str, entry: Entry, variant: Variant, context: int | None, benchmark: str | None = None
) -> Estimate:
    """What is known without a device."""
    drafter = entry.drafter.bytes if entry.drafter else None
    return Estimate(
        model=model,
        name=entry.name or model.partition(":")[0],
        license=entry.license,
        checked=entry.checked is not None,
        score=next((score.value for score in entry.scores if score.benchmark == benchmark), None),
        downloaded=_is_downloaded(variant),
        download_bytes=variant.bytes and variant.bytes + (drafter or 0),
        context=context or min(USEFUL_CONTEXT, entry.context or USEFUL_CONTEXT),
    )


def _is_downloaded(variant: Variant) -> bool:
    try:
        return cached_entry(*variant.on_hub) is not None
    except CheckpointError:  # such as a damaged index of shards
        return False
