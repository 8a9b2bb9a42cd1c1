"""`connect --save` and `--undo`: changes an agent's settings files, and changes them back.

Every new text is worked out before the first is written, so a broken file stops the whole change.
The record is written before the files and dropped after them, so an interrupted run can be undone.
"""

import hashlib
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
from magnitude.connect.agent import Change
from magnitude.connect.documents import ABSENT, Key, dotted, parse, present
from magnitude.errors import MagnitudeError
from magnitude.utils import storage

VERSION = 1


@frozen
class Written:
    key: Sequence[str] = field(validator=deep_iterable(instance_of(str), min_len(1)))
    value: Any


@frozen(kw_only=True)
class Saved:
    """What was saved in one settings file."""

    path: str = field(validator=instance_of(str))
    original: str | None = field(validator=optional(instance_of(str)))
    """The text without Magnitude's settings. None if there was no file."""
    mode: int | None = field(validator=optional(instance_of(int)))
    """The permissions before they were narrowed for a key, if they were."""
    digest: str = field(validator=instance_of(str))
    """SHA-256 of the text as last saved. While that matches, `original` can simply be put back."""
    written: Sequence[Written]
    """The values written, by earlier saves too, since the last may have been interrupted."""


class UndoRecord:
    """What `--save` changed for one agent. This is no cache: it cannot be rebuilt."""

    def __init__(self, agent: str) -> None:
        self._agent = agent
        self._folder = storage.home(platformdirs.user_state_path) / "connect"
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
        """Copies a file elsewhere: beside it, the user's keys could get into a repository."""
        name = f"{self._agent}-{time.strftime('%Y%m%d-%H%M%S')}-{storage.digest(text)[:8]}"
        backup = self._folder / "backups" / f"{name}-{path.name}"
        files.write(backup, text)
        return backup


@frozen
class _Rewrite:
    path: Path
    old: str | None
    new: str | None
    mode: int | None
    """The new permissions, or None to keep them."""
    kept: Sequence[Key] = ()


def save(agent: str, changes: Sequence[Change]) -> Iterator[str]:
    """Yields a line about each step, once it is done."""
    record = UndoRecord(agent)
    with record.locked():
        known = {saved.path: saved for saved in record.read()}
        rewrites = []
        for change in changes:
            rewrite, known[str(change.path)] = _applied(change, known.get(str(change.path)))
            rewrites.append(rewrite)
        _check_writable(rewrites)
        record.write(list(known.values()))
        for rewrite in rewrites:
            yield _carry_out(rewrite, record)


def undo(agent: str) -> Iterator[str]:
    record = UndoRecord(agent)
    with record.locked():
        rewrites = [_reverted(saved, files.read(Path(saved.path))) for saved in record.read()]
        if not rewrites:
            raise MagnitudeError(f"nothing to undo: no settings were saved for {agent}")
        _check_writable(rewrites)
        for rewrite in rewrites:
            yield _carry_out(rewrite, record)
            for key in rewrite.kept:
                yield f"Kept {dotted(key)}, which has been changed since it was saved"
        record.write([])


def _applied(change: Change, earlier: Saved | None) -> tuple[_Rewrite, Saved]:
    old = files.read(change.path)
    document = parse(change.path, old or "")
    for key, value in change.settings.items():
        for length in range(1, len(key)):
            if isinstance(document.get(key[:length]), list):
                raise MagnitudeError(f"{dotted(key[:length])} in {change.path} must not be a list")
        document.merge(key, value)
    for key, value in change.required.items():
        if document.get(key) is ABSENT:
            document.set(key, value)

    mode = files.mode(change.path)
    before = _reverted(earlier, old) if earlier else _Rewrite(change.path, old, old, None)
    exposed = change.secret and mode is not None and mode & 0o077
    written = list(earlier.written if earlier else ())
    for key, value in change.settings.items():
        if (entry := Written(list(key), present(value))) not in written:
            written.append(entry)
    saved = Saved(
        path=str(change.path),
        original=before.new,
        mode=mode if exposed else before.mode,
        digest=_digest(document.text),
        written=written,
    )
    return _Rewrite(change.path, old, document.text, files.PRIVATE if exposed else None), saved


def _reverted(saved: Saved, text: str | None) -> _Rewrite:
    path = Path(saved.path)
    if text is None:
        return _Rewrite(path, None, None, None)
    if _digest(text) == saved.digest:
        return _Rewrite(path, text, saved.original, saved.mode)
    document, original = parse(path, text), parse(path, saved.original or "")
    kept = []
    for key in dict.fromkeys(tuple(entry.key) for entry in saved.written):
        now = document.get(key)
        if any(tuple(entry.key) == key and _holds(now, entry.value) for entry in saved.written):
            document.set(key, original.get(key))
        elif now is not ABSENT and now != original.get(key):
            kept.append(key)
        while (key := key[:-1]) and document.get(key) in ({}, ABSENT):
            if not isinstance(original.get(key), dict):
                document.set(key, original.get(key))
    unneeded = saved.original is None and document.text.strip() in ("", "{}")
    # The permissions stay narrow: the user may have added keys of their own since.
    return _Rewrite(path, text, None if unneeded else document.text, None, kept)


def _holds(found: Any, written: Any) -> bool:
    """Agents add entries of their own to a table."""
    if isinstance(found, dict) and isinstance(written, dict):
        return all(_holds(found.get(name, ABSENT), entry) for name, entry in written.items())
    return bool(found == written)


def _check_writable(rewrites: Sequence[_Rewrite]) -> None:
    for rewrite in rewrites:
        if rewrite.new != rewrite.old:
            files.check_writable(rewrite.path)


def _carry_out(rewrite: _Rewrite, record: UndoRecord) -> str:
    path = rewrite.path
    if rewrite.new == rewrite.old and rewrite.mode is None:
        return f"Nothing to change in {path}"
    backup = rewrite.old is not None and record.back_up(path, rewrite.old)
    if files.read(path) != rewrite.old:
        raise MagnitudeError(f"another program changed {path} just now: try again")
    if rewrite.new is None:
        os.unlink(os.path.realpath(path))
        return f"Removed {path} (backup: {backup})"
    files.write(path, rewrite.new, rewrite.mode or files.mode(path) or files.PRIVATE)
    return f"Changed {path} (backup: {backup})" if backup else f"Created {path}"


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()
