"""Claude Code. Its settings files outrank the environment, so one run gets a file of its own."""

import json
from collections.abc import Sequence
from pathlib import Path

from magnitude.connect import files
from magnitude.connect.agent import NO_KEY, Agent, Change, Connection, Launch, folder

_ALIASES = ("HAIKU", "SONNET", "OPUS", "FABLE")
_CLOUDS = ("BEDROCK", "VERTEX", "FOUNDRY", "MANTLE", "ANTHROPIC_AWS", "ANTHROPIC_GOOGLE_CLOUD")
_PATIENCE_MS = 30 * 60 * 1000


def _variables(target: Connection) -> dict[str, str]:
    return {
        "ANTHROPIC_BASE_URL": target.url,
        "ANTHROPIC_AUTH_TOKEN": target.key or NO_KEY,
        # Or the user's real key would be sent too.
        "ANTHROPIC_API_KEY": "",
        "ANTHROPIC_MODEL": target.model,
        **{f"ANTHROPIC_DEFAULT_{alias}_MODEL": target.model for alias in _ALIASES},
        "CLAUDE_CODE_SUBAGENT_MODEL": target.model,
        "CLAUDE_CODE_MAX_CONTEXT_TOKENS": str(target.context),
        "CLAUDE_CODE_MAX_OUTPUT_TOKENS": str(target.max_output),
        # Heartbeats extend its patience by only minutes, and a first prompt can take longer.
        **dict.fromkeys(("API_TIMEOUT_MS", "CLAUDE_STREAM_IDLE_TIMEOUT_MS"), str(_PATIENCE_MS)),
        # Any of these would send prompts to that cloud instead.
        **{f"CLAUDE_CODE_USE_{cloud}": "" for cloud in _CLOUDS},
    }


def _changes(target: Connection) -> list[Change]:
    path = folder("CLAUDE_CONFIG_DIR", Path.home() / ".claude") / "settings.json"
    variables = _variables(target)
    return [
        Change(
            path, {("env", name): variables[name] for name in variables}, secret=bool(target.key)
        )
    ]


def _launch(target: Connection, arguments: Sequence[str], scratch: Path) -> Launch:
    settings, variables = scratch / "settings.json", _variables(target)
    files.write(settings, json.dumps({"env": variables}))
    return Launch(["--settings", str(settings), *arguments], variables)


AGENT = Agent(
    name="claude",
    title="Claude Code",
    install="npm install -g @anthropic-ai/claude-code",
    min_context=40_000,
    roomy_context=64_000,
    changes=_changes,
    launch=_launch,
)
