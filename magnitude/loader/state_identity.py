"""A name for everything that decides what a model's cache pages hold."""

import hashlib
import inspect
import json
import sys
from collections.abc import Mapping, Sequence
from functools import partial
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path

from magnitude.checkpoint.base import Checkpoint
from magnitude.graph.graph import Graph
from magnitude.utils import storage
from magnitude.weights.tensor import Tensor

_HARMLESS = ("threads", "draft", "experts")
"""A drafter that keeps state is among the checkpoints."""


def state_identity(
    checkpoints: Sequence[Checkpoint], settings: Mapping[str, str | int], authors: Sequence[object]
) -> str:
    """`authors` are the functions and classes of the plugins that build and run the graph. Their
    source counts, so that a corrected kernel or a new layout never meets pages of the old one."""
    unbound = [each.func if isinstance(each, partial) else each for each in authors]
    # Base classes count too, since the shared GPU runtime fuses and divides a device's kernels.
    bases = (base for each in unbound if isinstance(each, type) for base in each.__mro__)
    unbound += [base for base in bases if base.__module__ not in sys.stdlib_module_names]
    modules = map(inspect.getmodule, (Checkpoint, Tensor, Graph, *unbound))
    folders = {Path(module.__file__).parent for module in modules if module and module.__file__}
    return storage.digest(
        [(each.fingerprint, _separate_config(each)) for each in checkpoints],
        sorted((name, value) for name, value in settings.items() if name not in _HARMLESS),
        sorted(map(_source_digest, folders)),
        _release(),
    )


def _release() -> str:
    """Stands for the rest of the source, such as the quantizers'."""
    try:
        return version("magnitude-engine")
    except PackageNotFoundError:
        return ""


def _separate_config(checkpoint: Checkpoint) -> str:
    if checkpoint.container == "gguf":
        return ""  # It is inside the files that the fingerprint covers.
    return json.dumps(dict(checkpoint.config), sort_keys=True, default=repr)


def _source_digest(folder: Path) -> str:
    # A plugin of one module may lie among all other installed packages.
    files = folder.rglob("*") if (folder / "__init__.py").exists() else folder.glob("*.py")
    digest = hashlib.sha256()
    for path in sorted(files):
        if path.is_file() and path.suffix != ".pyc":
            digest.update(path.read_bytes())
    return digest.hexdigest()
