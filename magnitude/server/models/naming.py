"""Which of a catalog's models a request's name means, and which one a served model is."""

import re
from collections.abc import Mapping

from magnitude.catalog.entry import CatalogEntry
from magnitude.catalog.graph_shape import shape_of
from magnitude.catalog.resolve import open_checkpoint
from magnitude.catalog.shape import Shape
from magnitude.checkpoint import layout
from magnitude.errors import MagnitudeError
from magnitude.interfaces.registry import installed
from magnitude.loader.memory_estimate import MemoryEstimate
from magnitude.loader.model_spec import ModelSpec
from magnitude.loader.options import EngineOptions


def meant_by(name: str, entries: Mapping[str, CatalogEntry]) -> set[str]:
    """The ids that a name spells in full, or by a repository or a file, whatever owner or variant
    it adds. Vendors' names give none."""
    bare = _bare(name)
    # Ollama puts a model's size where the catalog puts its variant.
    for spelling in (bare, _bare(name.replace(":", "-", 1))):
        if spelling in entries:
            return {spelling}
    return {id for id, entry in entries.items() if bare in _spellings(entry)}


def served_as(
    estimate: MemoryEstimate, entries: Mapping[str, CatalogEntry], alone: bool
) -> set[str]:
    """The ids that a model may be a copy of. Its name decides. People rename their files, so
    failing that, its dimensions do, but only if it is served `alone`: a fine-tune has them too."""
    name = estimate.name.lower()
    within = {id for id in entries if re.search(rf"(?<![a-z0-9]){re.escape(id)}(?![a-z0-9])", name)}
    named = meant_by(name, entries) or within
    return _of_the_same_size(estimate, entries) if alone and not named else named


def _bare(name: str) -> str:
    last = name.strip().lower().partition(":")[0].rpartition("/")[2]
    return layout.model_stem(last) if last.endswith(".gguf") else last


def _spellings(entry: CatalogEntry) -> set[str]:
    names = [entry.original, *(n for v in entry.variants.values() for n in (v.repo, v.file))]
    return {_bare(name) for name in names if name}


def _of_the_same_size(estimate: MemoryEstimate, entries: Mapping[str, CatalogEntry]) -> set[str]:
    if not estimate.files:
        return set()
    try:
        spec = ModelSpec(
            open_checkpoint(estimate.files[0]), EngineOptions(draft="none"), installed()
        )
    except MagnitudeError:  # Its files have gone since, so only its name is left.
        return set()
    own = _dimensions(shape_of(spec.target))
    return {id for id, entry in entries.items() if entry.shape and _dimensions(entry.shape) == own}


def _dimensions(shape: Shape) -> tuple[int, int, int]:
    return shape.vocabulary, shape.width, shape.layers
