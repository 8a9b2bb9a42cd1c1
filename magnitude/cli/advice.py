"""Advice before a download: which model to take, or that one will not fit."""

import os
import sys

from attrs import evolve

from magnitude.assessment.models import assess, is_downloaded
from magnitude.assessment.recommending import recommend
from magnitude.assessment.results import Estimate
from magnitude.catalog.entry import AssignedDrafter
from magnitude.catalog.lookup import Catalog
from magnitude.catalog.pulling import pull
from magnitude.options import MACHINES, EngineOptions
from magnitude.report import notice, size_text


def warn_if_too_large(model: str, options: EngineOptions) -> None:
    """Only a warning: memory may be freed meanwhile, or the cache shared with a larger computer."""
    listed = None if os.path.lexists(os.path.expanduser(model)) else Catalog().find(model)
    if not listed or options.devices == MACHINES or is_downloaded(listed.variant()):
        return
    found = assess(options, measure=False)
    name = f"{listed.id}:{listed.asked or next(iter(listed.entry.variants))}"
    estimate = next(each for each in found.models if each.model == name)
    if "devices" in estimate.needs:
        notice(f"{name} fits only if it is split over devices: add {estimate.flags}.")
    elif estimate.longest_context == 0 and estimate.memory_bytes:
        notice(
            f"{name} will not load now: it needs about {size_text(estimate.memory_bytes)}, and "
            f"{found.device} has {size_text(found.usable_bytes)} usable. Ctrl-C stops the "
            "download, and `magnitude models` shows what fits."
        )


def first_model(options: EngineOptions) -> tuple[list[str], EngineOptions]:
    """For `serve` with none named: the model, if any, and the options to load it with. It downloads
    nothing unless someone at a terminal agrees."""
    found = assess(options)
    best = next((each for each in found.models if each.model == found.recommended), None)
    if best is None:
        notice(f"Starting without a model. {found.reason}")
        return [], options
    at_hand = [each for each in found.models if each.downloaded and each.score is not None]
    if ready := best if best.downloaded else recommend(at_hand, found.benchmark)[0]:
        better = "" if ready is best else f"; `magnitude models` recommends {best.model}"
        notice(f"No model was named, so serving {_named(ready)}{better}.")
        drafter = _absent_drafter(ready, options)
        if drafter and not _agrees(f"its drafter {drafter.repo} ({_size(drafter.bytes)})"):
            notice(f"Not drafting. `magnitude serve {_named(ready)}` downloads its drafter.")
            options = evolve(options, draft="none")
        return [ready.model], ready.loaded_with(options)
    notice(f"Recommended for {found.device}: {_named(best)}. {found.reason}")
    if _agrees(_offer(best, options)):
        pull(best.model, options.draft)
        return [best.model], best.loaded_with(options)
    notice(
        f"Starting without a model. `magnitude serve {_named(best)}` downloads it, "
        "and `magnitude models` lists others."
    )
    return [], options


def _named(estimate: Estimate) -> str:
    return f"{estimate.model} {estimate.flags}".strip()


def _absent_drafter(estimate: Estimate, options: EngineOptions) -> AssignedDrafter | None:
    """The one that loading would download."""
    listed = Catalog().find(estimate.model) if options.draft == "auto" else None
    drafter = listed.entry.drafter if listed else None
    return drafter if drafter and not is_downloaded(drafter) else None


def _offer(estimate: Estimate, options: EngineOptions) -> str:
    drafter = _absent_drafter(estimate, options)
    licence = f", licence {estimate.license}" if estimate.license else ""
    more = " and its drafter (size unknown)" if drafter and not drafter.bytes else ""
    return f"{estimate.model} ({_size(estimate.download_bytes)}{licence}){more}"


def _size(count: int | None) -> str:
    return size_text(count) if count else "size unknown"


def _agrees(download: str) -> bool:
    if not (sys.stdin and sys.stderr and sys.stdin.isatty() and sys.stderr.isatty()):
        return False
    print(f"Download {download}? [y/N] ", end="", file=sys.stderr, flush=True)
    return sys.stdin.buffer.readline().strip().lower() in (b"y", b"yes")
