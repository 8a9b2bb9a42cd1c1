"""Asks the server what an agent needs to know."""

import http.client
import json
import re
from contextlib import closing
from typing import Any
from urllib.parse import SplitResult, urlsplit

from attrs import field, frozen

from magnitude.errors import MagnitudeError, OptionError

KEY_VARIABLE = "MAGNITUDE_API_KEY"
MAX_LISTING_BYTES = 1 << 20
TIMEOUT_SECONDS = 30

# Agents expand `${NAME}` and `{file:PATH}` in their settings, and on Windows a shell reads the
# arguments of every program that npm installed.
_PLAIN_ID = re.compile(r"(?!-)[\w .,:/\\@+=~()\[\]-]{1,256}")
_PLAIN_URL = re.compile(r"https?://[\w.:\[\]-]+(/[\w./~-]*)?", re.ASCII)


@frozen
class Target:
    url: str
    """Without `/v1`."""
    model: str
    context: int
    key: str | None = field(default=None, repr=False)

    @property
    def api(self) -> str:
        return f"{self.url}/v1"

    @property
    def max_output(self) -> int:
        """Agents keep this much of the context free, so it must leave most for the prompt."""
        return min(self.context // 4, 32_000)


def discover(address: str, model: str | None, key: str | None) -> Target:
    url = _base_url(address)
    if key is not None and not re.fullmatch("[!-~]+", key):
        raise OptionError(f"{KEY_VARIABLE} must be printable ASCII, with no spaces")
    models = _models(url, key)
    if not models:
        raise MagnitudeError(f"the server at {url} has no model")
    if model is None:
        model = next(iter(models))
    elif model not in models:
        raise OptionError(f"the server has no model {model!r}, only {', '.join(models)}")
    if not _PLAIN_ID.fullmatch(model):
        raise MagnitudeError(
            f"agents could take the model name {model[:80]!r} for a command: rename its file"
        )
    context = models[model].get("context_length") or models[model].get("max_model_len")
    if type(context) is not int or context < 1:
        raise MagnitudeError(f"the server at {url} does not state the context of {model}")
    return Target(url, model, context, key)


def _base_url(address: str) -> str:
    url = (address if "://" in address else f"http://{address}").rstrip("/").removesuffix("/v1")
    try:
        valid = _PLAIN_URL.fullmatch(url) and urlsplit(url).hostname and urlsplit(url).port != 0
    except ValueError:
        valid = False
    if not valid:  # Not repeated in the message, since it may hold a password.
        raise OptionError("--url must look like http://127.0.0.1:10100")
    return url


def _models(url: str, key: str | None) -> dict[str, dict[str, Any]]:
    try:
        status, body = _get(urlsplit(f"{url}/v1/models"), key)
    except ConnectionRefusedError:
        raise MagnitudeError(
            f"no server at {url}: start `magnitude serve MODEL`, or give its address with --url"
        ) from None
    except TimeoutError:
        raise MagnitudeError(
            f"{url} did not answer in {TIMEOUT_SECONDS} s: it may still be loading its model"
        ) from None
    except (OSError, UnicodeError, http.client.HTTPException) as error:
        raise MagnitudeError(f"cannot talk to {url}: {error}") from None
    if status == 401:
        problem = "refused the key in" if key else "needs a key: put it in"
        raise MagnitudeError(f"the server at {url} {problem} {KEY_VARIABLE}")
    if status != 200:
        raise MagnitudeError(f"{url}/v1/models answered with status {status}")
    try:
        return {str(entry["id"]): entry for entry in json.loads(body)["data"]}
    except (ValueError, LookupError, TypeError, RecursionError):
        raise MagnitudeError(f"{url}/v1/models did not answer with a list of models") from None


def _get(url: SplitResult, key: str | None) -> tuple[int, bytes]:
    """Unlike urllib, this takes the key through no proxy and after no redirect."""
    kind = http.client.HTTPSConnection if url.scheme == "https" else http.client.HTTPConnection
    with closing(kind(url.netloc, timeout=TIMEOUT_SECONDS)) as connection:
        headers = {"Authorization": f"Bearer {key}"} if key else {}
        connection.request("GET", url.path, headers=headers)
        response = connection.getresponse()
        return response.status, response.read(MAX_LISTING_BYTES)
