"""What `--save` changed, kept so that it can be undone. This is no cache: it cannot be rebuilt."""

import json
import os
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import filelock
import platformdirs
from attrs import asdict, field, frozen
from attrs.validators import deep_iterable, instance_of, min_len, optional

from magnitude.connect import files
from magnitude.errors import MagnitudeError
from magnitude.utils import storage

VERSION = 1


@frozen
class Written:
    key: Sequence[str] = field(validator=deep_iterable(instance_of(str), min_len(1)))
    value: Any


@frozen(kw_only=True)
class Saved:
    """One file."""

    path: str = field(validator=instance_of(str))
    original: str | None = field(validator=optional(instance_of(str)))
    """The text without Magnitude's settings. None if there was no file."""
    mode: int | None = field(validator=optional(instance_of(int)))
    """The permissions before they were narrowed for a key, if they were."""
    digest: str = field(validator=instance_of(str))
    """SHA-256 of the text as last saved. While that matches, `original` can simply be put back."""
    written: Sequence[Written]
    """By earlier saves too, since the last may have been interrupted."""


class Record:
    """One agent's."""

    def __init__(self, agent: str) -> None:
        self._agent = agent
        moved = os.environ.get("MAGNITUDE_HOME")
        home = storage.home() if moved else platformdirs.user_state_path("magnitude", False)
        self._folder = home / "connect"
        self._path = self._folder / f"{agent}.json"

    @contextmanager
    def locked(self) -> Iterator[None]:
        self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        with filelock.FileLock(self._folder / f"{self._agent}.lock"):
            yield

    def read(self) -> list[Saved]:
        if not self._path.exists():
            return []
        try:
            record = json.loads(self._path.read_bytes())
            if record["version"] != VERSION:
                raise MagnitudeError(f"{self._path} is from another version of Magnitude")
            return [
                Saved(**entry | {"written": [Written(**each) for each in entry["written"]]})
                for entry in record["files"]
            ]
        except (ValueError, LookupError, TypeError, RecursionError):
            raise MagnitudeError(
                f"{self._path} is damaged: delete it, and restore from {self._folder / 'backups'}"
            ) from None

    def write(self, saved: Sequence[Saved]) -> None:
        if saved:
            record = {"version": VERSION, "files": [asdict(entry) for entry in saved]}
            files.write(self._path, json.dumps(record, indent=1))
        else:
            self._path.unlink(missing_ok=True)

    def back_up(self, path: Path, text: str) -> Path:
        """Not beside the file, where a copy with the user's keys could get into a repository."""
        name = f"{self._agent}-{time.strftime('%Y%m%d-%H%M%S')}-{storage.digest(text)[:8]}"
        backup = self._folder / "backups" / f"{name}-{path.name}"
        files.write(backup, text)
        return backup
