"""Finding a model in the Hugging Face cache without the network, or its slow-loading client."""

import os
import re
from pathlib import Path

from magnitude.checkpoint import layout
from magnitude.checkpoint.files import read_json, read_text
from magnitude.checkpoint.hub.record import Record
from magnitude.checkpoint.hub.variants import candidates, matching
from magnitude.checkpoint.safetensors.reader import current_entry, weight_names
from magnitude.errors import CheckpointError


def cache_root() -> Path:
    """Where `huggingface_hub` keeps repositories, by its own rules."""
    variable = os.environ.get
    home = variable("HF_HOME") or os.path.join(
        variable("XDG_CACHE_HOME") or "~/.cache", "huggingface"
    )
    root = (
        variable("HF_HUB_CACHE") or variable("HUGGINGFACE_HUB_CACHE") or os.path.join(home, "hub")
    )
    return Path(os.path.expandvars(os.path.expanduser(root))).absolute()


def repo_folder(repo: str) -> Path:
    return cache_root() / f"models--{repo.replace('/', '--')}"


def cached_entry(repo: str, quant: str | None) -> Path | None:
    """The file to open, if all the weights are there. A model that Magnitude downloaded is still
    found once the repository has a newer revision."""
    folder = repo_folder(repo)
    commits = dict.fromkeys([main_commit(folder), *Record(folder).settled()])
    snapshots = (folder / "snapshots" / commit for commit in commits if commit)
    found = [entry for snapshot in snapshots if (entry := _entry_in(snapshot, repo, quant))]
    return min(found, key=lacks_settings, default=None)


def main_commit(folder: Path) -> str | None:
    try:
        commit = read_text(folder / "refs" / "main").strip()
    except CheckpointError:
        return None
    return commit if re.fullmatch("[0-9a-f]+", commit) else None


def _entry_in(snapshot: Path, repo: str, quant: str | None) -> Path | None:
    names = {p.relative_to(snapshot).as_posix() for p in snapshot.rglob("*") if os.path.isfile(p)}
    if quant is None and layout.CONFIG in names:
        entry = layout.safetensors_entry(names, repo)
        if entry:
            path = current_entry(snapshot / entry, names)
            return path if names.issuperset(weight_names(path)) else None
    whole = [m for m in candidates(names, quant) if names.issuperset(layout.shard_names(m))]
    found = matching(whole, quant)
    return snapshot / found[0] if len(found) == 1 else None


def blob_of(path: Path) -> Path | None:
    """The file that a snapshot's link leads to, which is named by its checksum."""
    return Path(os.path.normpath(path.parent / path.readlink())) if path.is_symlink() else None


def lacks_settings(entry: Path) -> bool:
    """Whether another program may have fetched the weights but not all that goes with them."""
    if entry.suffix.lower() == ".gguf":
        return False
    snapshot = entry.parent
    try:
        # Recent clients keep the repository's list of files.
        offered = read_json(snapshot.parents[1] / "trees" / f"{snapshot.name}.json").get("files")
    except CheckpointError:
        offered = None
    if not isinstance(offered, dict):
        if snapshot.name in Record(snapshot.parents[1]).settled():
            return False
        offered = dict.fromkeys(("tokenizer.json", "tokenizer_config.json"))
    return any(name in offered and not os.path.isfile(snapshot / name) for name in layout.SETTINGS)
