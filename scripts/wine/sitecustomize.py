"""Wine claims to make symbolic links, and makes none. Windows refuses them to most users."""

import errno
import os

_PRIVILEGE_NOT_HELD = 1314


def _refuse(*arguments: object, **options: object) -> None:
    raise OSError(errno.EINVAL, "Symbolic links need a privilege", None, _PRIVILEGE_NOT_HELD)


os.symlink = _refuse
