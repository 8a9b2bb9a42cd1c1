"""Codex. For one run, `-c` overrides its settings."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import tomlkit

from magnitude.connect.agent import PROVIDER, Agent, Change, Connection, Launch, folder
from magnitude.connect.documents import ABSENT, Key, dotted, present
from magnitude.utils.client import KEY_VARIABLE


def _settings(target: Connection) -> dict[Key, Any]:
    return {
        ("model",): target.model,
        ("model_provider",): PROVIDER,
        ("model_context_window",): target.context,
        ("model_auto_compact_token_limit",): target.context - target.max_output,
        # OpenAI's servers run this tool.
        ("web_search",): "disabled",
        ("model_providers", PROVIDER): {
            "name": "Magnitude",
            "base_url": target.api,
            "wire_api": "responses",
            "env_key": KEY_VARIABLE if target.key else ABSENT,
        },
    }


def _changes(target: Connection) -> list[Change]:
    return [Change(folder("CODEX_HOME", Path.home() / ".codex") / "config.toml", _settings(target))]


def _overrides(key: Key, value: Any) -> list[str]:
    if not isinstance(value, dict):
        return ["-c", f"{dotted(key)}={tomlkit.item(value).as_string()}"]
    return [word for name in present(value) for word in _overrides((*key, name), value[name])]


def _launch(target: Connection, arguments: Sequence[str], scratch: Path) -> Launch:
    overrides = [word for setting in _settings(target).items() for word in _overrides(*setting)]
    return Launch([*overrides, *arguments])


AGENT = Agent(
    name="codex",
    title="Codex",
    install="npm install -g @openai/codex",
    min_context=16_000,
    roomy_context=32_000,
    changes=_changes,
    launch=_launch,
)
