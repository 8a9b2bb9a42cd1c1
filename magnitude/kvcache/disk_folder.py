"""The folder of saved prefixes: which files in it are the cache's, and when they expire."""

import fnmatch
import os
import re
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from magnitude.utils import storage
from magnitude.utils.log import notice

FOLDER = "prefixes-v2"
OLD_FOLDER = "prefixes-v1"
"""The old format's files are deleted, since they hold the tokens of prompts."""
MAX_AGE_SECONDS = 14 * 24 * 3600
_OWN_NAME = re.compile(r"[0-9a-f-]{16,}\.(page|prefix|tokens|partial)")
"""The folder may be a link to one that holds other files, which must never be deleted."""
_OLD_NAME = re.compile(r".*\.tokens|[^-]*\.page")
"""Names tell the formats apart, since both folders may be links to the same place."""


class File(NamedTuple):
    used_ns: int
    size: int
    name: str


def location() -> Path:
    return storage.home() / FOLDER


def listing(folder: Path, pattern: str = "*") -> list[File]:
    """The cache's own files, the least recently used first. There can be tens of thousands, and
    streams wait for the GIL meanwhile, so it makes no `Path` for them."""
    found = []
    with suppress(OSError):
        start = os.path.join(folder, "")
        for name in filter(_OWN_NAME.fullmatch, fnmatch.filter(os.listdir(folder), pattern)):
            try:
                status = os.stat(start + name)
            except OSError:
                continue
            found.append(File(status.st_mtime_ns, status.st_size, name))
    return sorted(found)


def expire() -> None:
    """Delete every model's long unused files, and all those of the old format."""
    now, old = time.time_ns(), storage.home() / OLD_FOLDER
    try:
        for folder in (old, location()):
            for file in listing(folder):
                # A date in the future counts too, or a clock that was once wrong would keep a file.
                unused = abs(now - file.used_ns) > MAX_AGE_SECONDS * 10**9
                if unused or _OLD_NAME.fullmatch(file.name):
                    (folder / file.name).unlink(missing_ok=True)
        for file in listing(old, "*.partial"):
            (old / file.name).unlink(missing_ok=True)
    except OSError as error:
        notice(f"Old prefixes were not deleted: {error}")
    with suppress(OSError):  # It is absent, is a link, or holds someone else's files.
        old.rmdir()
