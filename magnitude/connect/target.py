"""Asks the server what an agent needs to know."""

import re
from typing import Any

from attrs import field, frozen

from magnitude.errors import MagnitudeError, OptionError
from magnitude.utils.client import ask, base_url

# Agents expand `${NAME}` and `{file:PATH}` in their settings, and on Windows a shell reads the
# arguments of every program that npm installed.
_PLAIN_ID = re.compile(r"(?!-)[\w .,:/\\@+=~()\[\]-]{1,256}")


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
    url = base_url(address)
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


def _models(url: str, key: str | None) -> dict[str, dict[str, Any]]:
    listing = ask(url, "/v1/models", key)
    try:
        return {str(entry["id"]): entry for entry in listing["data"]}
    except (LookupError, TypeError):
        raise MagnitudeError(f"{url}/v1/models did not answer with a list of models") from None
