"""The HTTP server: one adapter a protocol, over the protocol-neutral requests of `service`."""

from magnitude.server.host import Server
from magnitude.server.library import Library

__all__ = ["Library", "Server"]
