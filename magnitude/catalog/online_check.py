"""Compares a catalog's files with the hub's."""

from collections.abc import Iterator
from difflib import get_close_matches

from magnitude.catalog.entry import WeightFiles
from magnitude.catalog.file import CatalogFile
from magnitude.catalog.yaml_reader import Mistake, Place
from magnitude.checkpoint.hub.download import locate
from magnitude.checkpoint.hub.repository import Repository
from magnitude.errors import CheckpointError


def online_mistakes(file: CatalogFile) -> Iterator[Mistake]:
    repositories: dict[str, Repository | str] = {}
    for place, files in _all_files(file):
        if files.repo not in repositories:
            try:
                repositories[files.repo] = Repository(files.repo)
            except CheckpointError as error:
                repositories[files.repo] = str(error)
        remote = repositories[files.repo]
        if problem := ("repo", remote) if isinstance(remote, str) else _compare(files, remote):
            key, cause = problem
            yield Mistake(file.lines[*place, key], (*place, key), cause)


def _all_files(file: CatalogFile) -> Iterator[tuple[Place, WeightFiles]]:
    for id, entry in file.entries.items():
        for name, variant in entry.variants.items() if entry else ():
            yield ("models", id, "variants", name), variant
        if entry and entry.drafter:
            yield ("models", id, "drafter"), entry.drafter


def _compare(files: WeightFiles, remote: Repository) -> tuple[str, str] | None:
    """The key at fault, and why."""
    if files.file and files.file not in remote.sizes:
        similar = get_close_matches(files.file, remote.sizes, n=1)
        advice = f"; did you mean {similar[0]}?" if similar else ""
        return "file", f"{files.repo} has no such file{advice}"
    try:
        _, weights = locate(remote, files.file)
        size = sum(map(remote.size, weights))
    except CheckpointError as error:
        return "file" if files.file else "repo", str(error)
    if not files.file and weights[0].lower().endswith(".gguf"):
        return "repo", f"{files.repo} has no safetensors, so add a file, such as {weights[0]}"
    if files.bytes and files.bytes != size:
        return "bytes", f"is {files.bytes}, but the hub has {size}"
    return None
