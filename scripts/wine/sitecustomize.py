"""Has Python answer as on a Windows that lacks what Wine lacks."""

import _socket
import errno
import os

_PRIVILEGE_NOT_HELD = 1314


def _refuse(*arguments: object, **options: object) -> None:
    raise OSError(errno.EINVAL, "Symbolic links need a privilege", None, _PRIVILEGE_NOT_HELD)


# Wine claims to make symbolic links, and makes none. Windows refuses them to most users.
os.symlink = _refuse
# Anthropic's client sets these options wherever they have names.
del _socket.TCP_KEEPCNT, _socket.TCP_KEEPIDLE, _socket.TCP_KEEPINTVL
