"""Decides who may use the server."""

import hashlib
import hmac
import ipaddress
from urllib.parse import urlsplit

from starlette.datastructures import Headers

from magnitude.errors import OptionError
from magnitude.server.failures import HTTPError

PROBE_PATHS = ("/", "/api/hello")
"""Claude Code sends HEAD to one of these, without its key, to see that the server is there."""


class Guard:
    def __init__(self, api_key: str | None) -> None:
        if api_key is not None and not (api_key and all("!" <= c <= "~" for c in api_key)):
            raise OptionError("the API key must be printable ASCII, with no spaces, and not empty")
        self._key_digest = None if api_key is None else _digest(api_key)

    def check(self, method: str, path: str, headers: Headers) -> None:
        host = headers.get("host")
        # A web page can point its own name at 127.0.0.1. With a key that gains it nothing, and
        # other machines and proxies must be free to use any name for this one.
        if self._key_digest is None and host and not is_loopback(_hostname(f"//{host}")):
            raise HTTPError(403, "the Host header must name this computer unless a key is set")
        origin = headers.get("origin")
        if origin is not None and not _is_own_origin(origin, host):
            raise HTTPError(403, "requests from other sites' web pages are not allowed")
        is_open = path == "/health" or (method == "HEAD" and path in PROBE_PATHS)
        if not (is_open or self._has_key(headers)):
            message = "missing or wrong API key: send `Authorization: Bearer KEY`"
            raise HTTPError(401, message, "invalid_api_key")

    def _has_key(self, headers: Headers) -> bool:
        if self._key_digest is None:
            return True
        scheme, _, token = headers.get("authorization", "").partition(" ")
        offered = [
            token.strip() if scheme.lower() == "bearer" else "",
            headers.get("x-api-key", ""),
        ]
        return any(hmac.compare_digest(_digest(key), self._key_digest) for key in offered)


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def _digest(key: str) -> bytes:
    """Digests are all one length, so comparing them does not give away the key's."""
    return hashlib.sha256(key.encode()).digest()


def _is_own_origin(origin: str, host: str | None) -> bool:
    return is_loopback(_hostname(origin)) or (bool(host) and origin.partition("://")[2] == host)


def _hostname(url: str) -> str:
    try:
        return urlsplit(url).hostname or ""
    except ValueError:
        return ""
