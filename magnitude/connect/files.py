"""Reads and writes files that belong to the user."""

import os
import stat
import tempfile
from contextlib import suppress
from pathlib import Path

from magnitude.errors import MagnitudeError
from magnitude.utils.storage import replace_file

MAX_BYTES = 1 << 20
PRIVATE = 0o600


def read(path: Path) -> str | None:
    """The text exactly as stored, or None if there is no such file."""
    try:
        found = path.stat()
        if not stat.S_ISREG(found.st_mode):
            raise MagnitudeError(f"{path} is not a regular file")
        if found.st_size > MAX_BYTES:
            raise MagnitudeError(f"{path} is over {MAX_BYTES >> 20} MiB, too large for settings")
        text = path.read_bytes().decode()
    except FileNotFoundError:
        return None
    except OSError as error:
        raise MagnitudeError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        text = None
    if text is None or "\0" in text:
        raise MagnitudeError(f"{path} is not saved as UTF-8, which agents need")
    return text


def mode(path: Path) -> int | None:
    return stat.S_IMODE(path.stat().st_mode) if path.exists() else None


def check_writable(path: Path) -> None:
    """Replacing a file would succeed even where its owner has made it read-only."""
    permissions = mode(path)
    if permissions is not None and not (permissions & stat.S_IWUSR and os.access(path, os.W_OK)):
        raise MagnitudeError(f"{path} is read-only")


def write(path: Path, text: str, permissions: int = PRIVATE) -> None:
    """Replaces a file atomically. A symbolic link stays a link, and a file keeps its owner."""
    real, scratch = Path(os.path.realpath(path)), None
    try:
        real.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        descriptor, scratch = tempfile.mkstemp(dir=real.parent, prefix=f".{real.name}.")
        with open(descriptor, "wb") as file:
            file.write(text.encode())
            file.flush()
            os.fsync(descriptor)
        if hasattr(os, "chown") and real.exists():
            with suppress(PermissionError):
                os.chown(scratch, real.stat().st_uid, real.stat().st_gid)
        os.chmod(scratch, permissions)
        replace_file(Path(scratch), real)
    except OSError as error:
        raise MagnitudeError(f"cannot write {path}: {error.strerror}") from None
    finally:
        if scratch:
            Path(scratch).unlink(missing_ok=True)
