"""From what the user typed to a checkpoint."""

import os
import re
from collections.abc import Mapping
from pathlib import Path

from magnitude.checkpoint import layout
from magnitude.checkpoint.base import Checkpoint
from magnitude.checkpoint.files import DataFile, os_errors
from magnitude.checkpoint.gguf import open_gguf
from magnitude.checkpoint.hub import fetch, peek
from magnitude.checkpoint.safetensors import open_safetensors, weight_names
from magnitude.errors import CheckpointError

_HUB_ID = re.compile(r"(\w[\w.-]*/\w[\w.-]*)(?::([\w./+-]+))?", re.ASCII)
_HUB_ADDRESS = re.compile(
    r"(?:https?://)?(?:huggingface|hf)\.co/([\w.-]+/[\w.-]+)"
    r"(?::([\w.+-]+)|/(?:blob|resolve)/main/([\w./+-]+\.gguf))?"
)
_FORMS = "A model is a GGUF file, a safetensors folder, or a hub repository as owner/name[:quant]."


def open_checkpoint(model: str | os.PathLike[str], download: bool = True) -> Checkpoint:
    """Open a GGUF file, a folder, or a hub repository `owner/name[:quant]`. A path comes first.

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
    match = _HUB_ID.fullmatch(text) if isinstance(model, str) else None
    if match and (match[2] or not text.lower().endswith((".gguf", ".safetensors", ".json"))):
        entry, remote = (fetch(match[1], match[2]), {}) if download else peek(match[1], match[2])
        return _open_entry(entry, text, remote)
    raise CheckpointError(f"no such file or folder: {text}. {_advice(text, path)}")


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
    return _open_entry(entry, name.encode(errors="replace").decode(), {})


def _open_entry(entry: Path, name: str, remote: Mapping[Path, DataFile]) -> Checkpoint:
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
            return folder / entry
    if len(models) > 1:
        raise CheckpointError(f"{folder} holds several models; name one: {layout.listing(models)}")
    if not models:
        raise layout.no_model(names, folder)
    return folder / models[0]


def _entry_including(file: Path) -> Path:
    """A shard stands for its whole set, but never for other weights in the same folder."""
    index = file.with_name(layout.INDEX)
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
