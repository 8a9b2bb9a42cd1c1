"""Pi. For one run, an extension registers the provider."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from magnitude.connect import files
from magnitude.connect.agent import NO_KEY, PROVIDER, Agent, Change, Launch, folder
from magnitude.connect.target import KEY_VARIABLE, Target


def _provider(target: Target) -> dict[str, Any]:
    model = {
        "id": target.model,
        "name": target.model,
        "reasoning": True,
        "input": ["text"],
        "cost": {"input": 0, "output": 0, "cacheRead": 0, "cacheWrite": 0},
        "contextWindow": target.context,
        "maxTokens": target.max_output,
    }
    return {
        "baseUrl": target.api,
        "api": "openai-completions",
        "apiKey": f"${KEY_VARIABLE}" if target.key else NO_KEY,
        "models": [model],
    }


def _changes(target: Target) -> list[Change]:
    home = folder("PI_CODING_AGENT_DIR", Path.home() / ".pi/agent")
    return [
        Change(home / "models.json", {("providers", PROVIDER): _provider(target)}),
        Change(
            home / "settings.json",
            {("defaultProvider",): PROVIDER, ("defaultModel",): target.model},
        ),
    ]


def _launch(target: Target, arguments: Sequence[str], scratch: Path) -> Launch:
    extension = scratch / f"{PROVIDER}.js"
    registration = f"{json.dumps(PROVIDER)}, {json.dumps(_provider(target))}"
    files.write(extension, f"export default (pi) => pi.registerProvider({registration});\n")
    chosen = ["--provider", PROVIDER, "--model", target.model]
    return Launch(["--extension", str(extension), *chosen, *arguments])


AGENT = Agent(
    name="pi",
    title="Pi",
    install="npm install -g @earendil-works/pi-coding-agent",
    min_context=8_000,
    changes=_changes,
    launch=_launch,
)
