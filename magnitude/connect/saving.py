"""Changes an agent's settings files, and changes them back.

Every new text is worked out before the first is written, so a broken file stops the whole change.
The record is written before the files and dropped after them, so an interrupted run can be undone.
"""

import hashlib
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from attrs import frozen

from magnitude.connect import files
from magnitude.connect.agent import Change
from magnitude.connect.documents import ABSENT, Key, dotted, parse, present
from magnitude.connect.record import Record, Saved, Written
from magnitude.errors import MagnitudeError


@frozen
class _Rewrite:
    path: Path
    old: str | None
    new: str | None
    mode: int | None
    """None keeps the permissions."""
    kept: Sequence[Key] = ()


def save(agent: str, changes: Sequence[Change]) -> Iterator[str]:
    """Yields a line about each step, once it is done."""
    record = Record(agent)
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
    record = Record(agent)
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


def _carry_out(rewrite: _Rewrite, record: Record) -> str:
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
