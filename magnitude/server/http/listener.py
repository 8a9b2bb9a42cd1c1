"""Takes the server's address."""

import errno
import os
import socket

from magnitude.errors import OptionError
from magnitude.server.http.guard import is_loopback


def listen(host: str, port: int, *, has_key: bool) -> socket.socket:
    try:
        found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM, proto=socket.IPPROTO_TCP)
    except (OSError, UnicodeError):
        raise OptionError(f"--host {host!r} is not an address or a known host name") from None
    # Of a name's addresses, every client tries the IPv4 one.
    family, kind, protocol, _, address = min(found, key=lambda info: info[0] != socket.AF_INET)
    if not has_key and not is_loopback(str(address[0])):
        raise OptionError(
            f"--host {host} is open to other computers, so it needs --api-key or MAGNITUDE_API_KEY"
        )
    listener = None
    try:
        # asyncio turns Nagle's delay off only on sockets that name their protocol.
        listener = socket.socket(family, kind, protocol)
        if os.name == "posix":  # On Windows this option would let two servers share the port.
            listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(address)
        listener.listen()
    except OSError as error:
        if listener:
            listener.close()
        if error.errno == errno.EADDRINUSE:
            message = f"port {port} on {host} is already in use: choose another with --port"
            raise OptionError(message) from None
        raise OptionError(f"cannot listen on {host} port {port}: {error.strerror}") from None
    return listener
