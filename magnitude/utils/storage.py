"""Where Magnitude keeps files, and how it writes them."""

import hashlib
import json
import os
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import platformdirs

from magnitude.errors import MagnitudeError


def home(usual: Callable[..., Path] = platformdirs.user_cache_path) -> Path:
    """MAGNITUDE_HOME, or else the system's `usual` place for a kind of files."""
    chosen = os.environ.get("MAGNITUDE_HOME")
    if chosen:
        return Path(os.path.expanduser(chosen)).absolute()
    return usual("magnitude", appauthor=False)


def cache_folder(name: str) -> Path:
    """A folder of rebuildable files. Owner-only, since compiled kernels are loaded from it."""
    folder = home() / name
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    except OSError as error:
        raise _unwritable(folder, error) from error
    return folder


def digest(*parts: object) -> str:
    """A file name that changes whenever the `repr` of any part does."""
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:32]


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a scratch path that becomes `path` in one step if the block succeeds."""
    try:
        with tempfile.TemporaryDirectory(dir=path.parent, prefix=".partial-") as folder:
            scratch = Path(folder) / path.name
            yield scratch
            scratch.replace(path)
    except OSError as error:
        raise _unwritable(path, error) from error


def write_record(path: Path, version: int, data: dict[str, Any]) -> None:
    with replacing(path) as scratch:
        scratch.write_text(json.dumps({"version": version, "data": data}, indent=1), "utf-8")


def read_record(path: Path, version: int) -> dict[str, Any] | None:
    """What `write_record` stored; None if it is absent, damaged or of another version."""
    try:
        record = json.loads(path.read_text("utf-8"))
    except (OSError, ValueError, RecursionError):
        return None
    if not isinstance(record, dict) or record.get("version") != version:
        return None
    data = record.get("data")
    return data if isinstance(data, dict) else None


def _unwritable(path: Path, error: OSError) -> MagnitudeError:
    return MagnitudeError(
        f"cannot write {path}: {error.strerror or error}. MAGNITUDE_HOME chooses another folder."
    )
