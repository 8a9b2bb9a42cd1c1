"""Reads `--remote`. No message repeats the option, in case a key was put there by mistake."""

import os
import re
from collections.abc import Sequence
from urllib.parse import urlsplit

from attrs import field, frozen

from magnitude.errors import OptionError

PREFIX = "remote:"
"""Agents send their vendors' model names unasked, and those must never leave the machine."""

_OPTION = re.compile(
    r"(?P<model>[\w.:/@+~-]{1,200})"
    r"=(?P<url>https?://[\w.:\[\]-]+(?:/[\w./~%-]*)?)"
    r"(?:,\s*key-env=(?P<variable>\w+))?",
    re.ASCII,
)
_FORM = (
    "--remote must look like MODEL=https://HOST/v1 or MODEL=https://HOST/v1,key-env=VARIABLE, "
    "with no password or query in the address"
)


@frozen
class Remote:
    model: str
    """The model's name on its own server."""
    url: str
    """The address that comes before `/chat/completions`."""
    key: str | None = field(default=None, repr=False)

    @property
    def name(self) -> str:
        return PREFIX + self.model


def read_remotes(options: Sequence[str]) -> dict[str, Remote]:
    remotes: dict[str, Remote] = {}
    for remote in map(read_remote, options):
        if remotes.setdefault(remote.name, remote) != remote:
            raise OptionError(f"two of the models are called {remote.name}")
    return remotes


def read_remote(option: str, refusal: str = _FORM) -> Remote:
    match = _OPTION.fullmatch(option.strip())
    if not (match and _has_host(match["url"])):
        raise OptionError(refusal)
    model, key = match["model"].removeprefix(PREFIX), None
    if match["variable"]:
        key = os.environ.get(match["variable"], "").strip()
        which = f"the environment variable that key-env names for {PREFIX}{model}"
        if not key:
            raise OptionError(f"{which} is not set")
        if not re.fullmatch("[!-~]+", key):
            raise OptionError(f"{which} must hold printable ASCII, with no spaces")
    url = match["url"].rstrip("/").removesuffix("/chat/completions")
    return Remote(model, url if urlsplit(url).path else f"{url}/v1", key)


def _has_host(url: str) -> bool:
    """Whether the HTTP client and the resolver would take its host. Nothing is looked up."""
    import httpx  # Slow to import, and most starts have no remote model.

    try:
        return bool(httpx.URL(url).host.encode("idna")) and urlsplit(url).port != 0
    except (ValueError, httpx.InvalidURL):
        return False
