"""Where Magnitude keeps files, and how it writes them."""

import hashlib
import json
import os
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any

import platformdirs

from magnitude.errors import MagnitudeError
from magnitude.utils.log import notice

_BUSY_PAUSES = (0.01, 0.03, 0.1, 0.3, 1, 2, 4) if sys.platform == "win32" else ()


def home(usual: Callable[..., Path] = platformdirs.user_cache_path) -> Path:
    """MAGNITUDE_HOME, or else the system's `usual` place for a kind of files."""
    chosen = os.environ.get("MAGNITUDE_HOME")
    if chosen:
        return Path(os.path.expanduser(chosen)).absolute()
    return usual("magnitude", appauthor=False)


def cache_path(folder: str, name: str) -> Path:
    """Where a rebuildable file goes. Its folder is made only when the file is saved."""
    return home() / folder / name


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


def replace_file(source: Path, target: Path) -> None:
    """Windows refuses while another program has either file open, as a virus scanner does for a
    moment after each write."""
    for pause in _BUSY_PAUSES:
        with suppress(PermissionError):
            return os.replace(source, target)
        time.sleep(pause)
    os.replace(source, target)


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a scratch path that becomes `path` in one step if the block succeeds."""
    try:
        with tempfile.TemporaryDirectory(dir=path.parent, prefix=".partial-") as folder:
            scratch = Path(folder) / path.name
            yield scratch
            replace_file(scratch, path)
    except OSError as error:
        raise _unwritable(path, error) from error


def save_cached(path: Path, data: bytes) -> None:
    """Stores what can be made again. A full or read-only disk costs only a notice."""
    try:
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with replacing(path) as scratch:
            scratch.write_bytes(data)
    except (MagnitudeError, OSError) as error:
        cause = error.__cause__ or error
        _notice_unsaved(path.parent, getattr(cause, "strerror", None) or str(cause))


def write_record(path: Path, version: int, data: dict[str, Any]) -> None:
    with replacing(path) as scratch:
        scratch.write_bytes(_record(version, data))


def cache_record(path: Path, version: int, data: dict[str, Any]) -> None:
    """Like `write_record`, for a record that can be made again."""
    save_cached(path, _record(version, data))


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


def _record(version: int, data: dict[str, Any]) -> bytes:
    return json.dumps({"version": version, "data": data}, indent=1).encode()


@cache
def _notice_unsaved(folder: Path, reason: str) -> None:
    notice(
        f"Cannot write in {folder}, so the next start repeats some work: {reason}. "
        "MAGNITUDE_HOME chooses another folder."
    )


def _unwritable(path: Path, error: OSError) -> MagnitudeError:
    return MagnitudeError(
        f"cannot write {path}: {error.strerror or error}. MAGNITUDE_HOME chooses another folder."
    )
