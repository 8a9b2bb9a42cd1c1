"""Deletes what Magnitude downloaded of a model, and nothing that another program did."""

import os
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from pathlib import Path

from attrs import define, field

from magnitude.catalog.entry import Files
from magnitude.catalog.lookup import Catalog, Listed
from magnitude.catalog.resolve import find_remote
from magnitude.checkpoint import layout
from magnitude.checkpoint.hub.cache import blob_of, cache_root, main_commit, repo_folder
from magnitude.checkpoint.hub.record import Record
from magnitude.checkpoint.hub.variants import candidates, matching
from magnitude.checkpoint.opening import HubModel
from magnitude.errors import CheckpointError


@define
class Removal:
    freed_bytes: int = 0
    removed: list[str] = field(factory=list)
    """Each as owner/name/file."""
    kept: list[str] = field(factory=list)
    """Those that another program fetched, changed or still links to."""


def remove(model: str) -> Removal:
    if os.path.lexists(os.path.expanduser(model)):
        raise CheckpointError(
            f"{model} is a path. Only downloads are removed: name a catalog id or a repository."
        )
    found, removal = find_remote(model), Removal()
    if isinstance(found, HubModel):
        cached = _Cached(found.repo)
        cached.remove(_chosen(cached, found), removal)
    else:
        for files in _listed_files(found):
            _Cached(files.repo).remove(_belonging_to(files), removal)
    if not (removal.removed or removal.kept):
        raise CheckpointError(f"nothing of {model} is in {cache_root()}")
    return removal


def _listed_files(listed: Listed) -> Iterator[Files]:
    """The drafter goes with the last model that uses it."""
    variants = listed.entry.variants
    yield from [variants[listed.asked]] if listed.asked else variants.values()
    if not (drafter := listed.entry.drafter):
        return
    for entry in Catalog().entries.values():
        uses = entry.drafter is not None and entry.drafter.on_hub == drafter.on_hub
        for variant in entry.variants.values():
            if (uses or variant.on_hub == drafter.on_hub) and _has_weights(variant):
                return
    yield drafter


def _has_weights(files: Files) -> bool:
    names = filter(_belonging_to(files), _Cached(files.repo).names())
    return any(name.endswith((".gguf", ".safetensors")) for name in names)


def _belonging_to(files: Files) -> Callable[[str], bool]:
    if files.file:
        return layout.shard_names(files.file).__contains__
    return lambda name: not name.lower().endswith(".gguf")


def _chosen(cached: "_Cached", model: HubModel) -> Callable[[str], bool]:
    if model.quant is None:
        return lambda name: True
    models = candidates(cached.names(), model.quant)
    found = matching(models, model.quant)
    if models and len(found) != 1:
        problem = "several files match" if found else "no downloaded file matches"
        raise CheckpointError(
            f"{problem} {model.quant} in {model.repo}. Name one: {layout.listing(found or models)}"
        )
    return [shard for name in found for shard in layout.shard_names(name)].__contains__


class _Cached:
    """A repository's folder in the cache."""

    def __init__(self, repo: str) -> None:
        self._repo, self._folder = repo, repo_folder(repo)
        self._record = Record(self._folder)

    def names(self) -> Collection[str]:
        return {*self._whole().values(), *self._unfinished().values()}

    def remove(self, chosen: Callable[[str], bool], removal: Removal) -> None:
        record = self._record
        paths = {path: name for path, name in self._whole().items() if chosen(name)}
        contents = {path: blob_of(path) or path for path in paths}
        for path in paths:
            # A link of ours is all that lets another program find a file that it fetched.
            if record.owns(contents[path]) or not contents[path].exists():
                removal.freed_bytes += record.delete(path)
        in_use = {blob_of(path) for path in self._whole()}
        for content in set(contents.values()) - in_use:
            removal.freed_bytes += record.delete(content)
        kept = {name for path, name in paths.items() if os.path.lexists(path)}
        touched = set(paths.values())
        for path, name in self._unfinished().items():
            if chosen(name):
                removal.freed_bytes += path.lstat().st_size
                path.unlink()
                touched.add(name)
        removal.removed += [f"{self._repo}/{name}" for name in sorted(touched - kept)]
        removal.kept += [f"{self._repo}/{name}" for name in sorted(kept)]
        if touched - kept:
            self._tidy(touched - kept)

    def _tidy(self, removed: Collection[str]) -> None:
        record, snapshots = self._record, self._folder / "snapshots"
        for commit in record.settled():
            if layout.CONFIG in removed or not _files_in(snapshots / commit):
                record.unsettle(commit)
        if not _files_in(snapshots / (main_commit(self._folder) or "")):
            record.delete(self._folder / "refs" / "main")
        # While the repository has files, the hub's client expects its `snapshots` folder.
        emptied = self._folder if not _files_in(self._folder) else record.folder
        for top in (*snapshots.glob("*"), emptied):
            for folder, _, _ in os.walk(top, topdown=False):
                with suppress(OSError):  # not empty
                    os.rmdir(folder)

    def _whole(self) -> dict[Path, str]:
        return {
            path: path.relative_to(snapshot).as_posix()
            for snapshot in (self._folder / "snapshots").glob("*")
            for path in _files_in(snapshot)
        }

    def _unfinished(self) -> dict[Path, str]:
        root = self._record.unfinished
        return {path: path.parent.relative_to(root).as_posix() for path in _files_in(root)}


def _files_in(folder: Path) -> list[Path]:
    return [Path(parent, name) for parent, _, names in os.walk(folder) for name in names]
