"""From what the user typed to a checkpoint."""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from magnitude.checkpoint import layout
from magnitude.checkpoint.base import Checkpoint
from magnitude.checkpoint.files import DataFile, os_errors
from magnitude.checkpoint.gguf import open_gguf
from magnitude.checkpoint.hub import fetch, peek
from magnitude.checkpoint.safetensors import current_entry, open_safetensors, weight_names
from magnitude.errors import CheckpointError

if TYPE_CHECKING:
    from magnitude.catalog.lookup import Listed

_SUFFIXES = (".gguf", ".safetensors", ".json")
_CATALOG_ID = re.compile(r"[\w.-]+(:[\w.+-]*)?", re.ASCII)
_HUB_ID = re.compile(r"(\w[\w.-]*/\w[\w.-]*)(?::([\w./+-]+))?", re.ASCII)
_HUB_ADDRESS = re.compile(
    r"(?:https?://)?(?:huggingface|hf)\.co/([\w.-]+/[\w.-]+)"
    r"(?::([\w.+-]+)|/(?:blob|resolve)/main/([\w./+-]+\.gguf))?"
)
_FORMS = (
    "A model is a catalog id (see magnitude models), a hub repository as owner/name[:quant], a "
    "GGUF file or a safetensors folder."
)


class HubModel(NamedTuple):
    repo: str
    quant: str | None


def open_checkpoint(model: str | os.PathLike[str], download: bool = True) -> Checkpoint:
    """Open a GGUF file, a folder, a hub repository `owner/name[:quant]` or a catalog's
    `id[:variant]`. A path comes first.

    Without `download`, weights that are not in the cache are read from the hub as needed.
    """
    text = os.fspath(model)
    if not text.strip():
        raise CheckpointError(f"no model was named. {_FORMS}")
    if not text.isprintable() and not os.path.lexists(text):
        raise CheckpointError(f"no such file or folder: {text!r}")
    path = Path(os.path.expanduser(text))
    if os.path.lexists(path):
        with os_errors(path):  # the current folder may have been deleted
            path = path.absolute()
        return _open_path(path)
    if not isinstance(model, str):
        raise _absent(text)
    found = find_remote(text)
    if isinstance(found, HubModel):
        return open_hub(found, text, download)
    return found.open(download)


def find_remote(text: str) -> "HubModel | Listed":
    """What a name that is no existing path stands for."""
    from magnitude.catalog.lookup import Catalog  # Catalogs are built on checkpoints.

    if model := hub_model(text):
        return model
    if not _CATALOG_ID.fullmatch(text) or text.lower().endswith(_SUFFIXES):
        raise _absent(text)
    catalog = Catalog()
    listed = catalog.find(text)
    catalog.report_mistakes()
    if listed:
        return listed
    if similar := catalog.similar(text):
        raise CheckpointError(f"no such model: {text}. Did you mean {' or '.join(similar)}?")
    raise _absent(text)


def hub_model(text: str) -> HubModel | None:
    match = _HUB_ID.fullmatch(text)
    if match and (match[2] or not text.lower().endswith(_SUFFIXES)):
        return HubModel(match[1], match[2])
    return None


def open_hub(model: HubModel, name: str, download: bool = True) -> Checkpoint:
    entry, remote = (fetch(*model), {}) if download else peek(*model)
    return open_entry(entry, name, remote)


def _absent(text: str) -> CheckpointError:
    path = Path(os.path.expanduser(text))
    return CheckpointError(f"no such file or folder: {text}. {_advice(text, path)}")


def _open_path(path: Path) -> Checkpoint:
    if os.path.isdir(path):
        entry = _entry_of(path)
    elif _is_safetensors(path):
        entry = _entry_including(path)
    elif path.name in layout.SETTINGS:
        entry = _entry_of(path.parent)
    else:
        entry = path
    name = entry.parent.resolve().name if _is_safetensors(entry) else layout.model_stem(entry.name)
    # A file's name need not be Unicode, but a model's goes into JSON.
    return open_entry(entry, name.encode(errors="replace").decode(), {})


def open_entry(entry: Path, name: str, remote: Mapping[Path, DataFile]) -> Checkpoint:
    return (open_safetensors if _is_safetensors(entry) else open_gguf)(entry, name, remote)


def _is_safetensors(path: Path) -> bool:
    return path.name.lower().endswith((".safetensors", ".safetensors.index.json"))


def _entry_of(folder: Path) -> Path:
    with os_errors(folder):
        names = os.listdir(folder)
    models = layout.gguf_models(names)
    if layout.CONFIG in names or not models:
        entry = layout.safetensors_entry(names, folder)
        if entry:
            return current_entry(folder / entry, names)
    if len(models) > 1:
        raise CheckpointError(f"{folder} holds several models; name one: {layout.listing(models)}")
    if not models:
        raise layout.no_model(names, folder)
    return folder / models[0]


def _entry_including(file: Path) -> Path:
    """A shard stands for its whole set, but never for other weights in the same folder."""
    index = file.with_name(layout.INDEX)
    if file == index:
        with os_errors(file.parent):
            return current_entry(index, os.listdir(file.parent))
    return index if os.path.exists(index) and file.name in weight_names(index) else file


def _advice(text: str, path: Path) -> str:
    from difflib import get_close_matches

    if address := _HUB_ADDRESS.match(text):
        name = ":".join(filter(None, address.groups()))
        return f"Name a hub repository without its address: {name}"
    try:
        similar = get_close_matches(path.name, os.listdir(path.parent), n=1, cutoff=0.8)
    except OSError:
        return _FORMS
    return f"Did you mean {path.with_name(similar[0])}?" if similar else _FORMS
