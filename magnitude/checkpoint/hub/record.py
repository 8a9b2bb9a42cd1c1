"""Which files of a cached repository Magnitude fetched, and so may delete.

This is no cache: it cannot be rebuilt. It lies in the repository's own folder, so that it moves and
goes with the files. Each file has a receipt of its own, which needs no lock. A receipt that is
damaged, or that no longer matches its file, claims nothing.
"""

import json
import os
from pathlib import Path


class Record:
    def __init__(self, repo_folder: Path) -> None:
        self._repo = repo_folder
        self.folder = repo_folder / "magnitude"
        self._receipts = self.folder / "fetched-v1"
        self._settled = self.folder / "settled-v1"
        self.unfinished = self.folder / "partial-v1"
        """NAME/ETAG holds the start of a file."""

    def place(self, scratch: Path, path: Path) -> None:
        """Move a finished file into the cache. The receipt comes first, in case of a crash."""
        receipt = self._receipt(path)
        for folder in (receipt.parent, path.parent):
            folder.mkdir(parents=True, exist_ok=True)
        receipt.write_bytes(_stamp(scratch))
        scratch.replace(path)

    def owns(self, path: Path) -> bool:
        try:
            return self._receipt(path).read_bytes() == _stamp(path)
        except (OSError, ValueError):  # ValueError: a link that leads out of the repository
            return False

    def delete(self, path: Path) -> int:
        """The bytes freed: none if the file is not Magnitude's."""
        if not self.owns(path):
            return 0
        size = 0 if path.is_symlink() else path.stat().st_size
        path.unlink()
        self._receipt(path).unlink()
        return size

    def settle(self, commit: str) -> None:
        """Note that a revision was downloaded, with all the settings that its weights need."""
        self._settled.mkdir(parents=True, exist_ok=True)
        (self._settled / commit).touch()

    def unsettle(self, commit: str) -> None:
        (self._settled / commit).unlink(missing_ok=True)

    def settled(self) -> list[str]:
        """Newest first."""
        try:
            marks = sorted(self._settled.iterdir(), key=os.path.getmtime, reverse=True)
        except OSError:
            return []
        return [mark.name for mark in marks]

    def _receipt(self, path: Path) -> Path:
        return self._receipts / path.relative_to(self._repo)


def _stamp(path: Path) -> bytes:
    status = path.lstat()
    return json.dumps({"size": status.st_size, "modified": status.st_mtime_ns}).encode()
