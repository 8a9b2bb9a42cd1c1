"""Decides who may use the server."""

import hashlib
import hmac
import ipaddress
from urllib.parse import urlsplit

from starlette.datastructures import Headers

from magnitude.errors import OptionError
from magnitude.server.http.errors import HTTPError

PROBE_PATHS = ("/", "/api/hello")
"""Claude Code sends HEAD to one of these, without its key, to see that the server is there."""
PAGE_FILES = "/_dashboard/files/"
"""The page's files and `/` are the same for everyone, and must load before the page can ask for the
key."""
PAGE_API = "/_dashboard/api/"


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
        if _is_from_another_site(method, path, headers):
            raise HTTPError(403, "requests from other sites' web pages are not allowed")
        is_open = (
            path in ("/", "/health")
            or path.startswith(PAGE_FILES)
            or (method == "HEAD" and path in PROBE_PATHS)
        )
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


def _is_from_another_site(method: str, path: str, headers: Headers) -> bool:
    origin = headers.get("origin")
    if origin is None:  # Not a browser, or a link, an image or the like.
        site = headers.get("sec-fetch-site", "none")
        return path.startswith(PAGE_API) and site not in ("none", "same-origin")
    if (host := headers.get("host")) and origin.partition("://")[2] == host:
        return False
    # A local web app may use the models through its own proxy. Straight from its page, JSON needs
    # a preflight, which is refused; anything else would be sent without asking.
    is_json = headers.get("content-type", "").partition(";")[0].strip() == "application/json"
    harmless = path.startswith("/v1/") and (method == "GET" or (method == "POST" and is_json))
    return not (harmless and is_loopback(_hostname(origin)))


def _hostname(url: str) -> str:
    try:
        return urlsplit(url).hostname or ""
    except ValueError:
        return ""
