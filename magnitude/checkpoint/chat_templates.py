"""Finding a checkpoint's chat templates, of which it may have several with names."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from magnitude.checkpoint.files import quoted, read_optional_json, read_text
from magnitude.checkpoint.layout import TEMPLATE, TOOL_TEMPLATE
from magnitude.errors import CheckpointError
from magnitude.utils.log import notice

_GGUF_KEY = "tokenizer.chat_template"


class Templates(NamedTuple):
    default: str | None
    tool_use: str | None


def gguf_templates(metadata: Mapping[str, Any], path: Path) -> Templates:
    named = {
        key.removeprefix(f"{_GGUF_KEY}."): value
        for key, value in metadata.items()
        if key.startswith(f"{_GGUF_KEY}.")
    }
    if _GGUF_KEY in metadata:
        named["default"] = metadata[_GGUF_KEY]
    if not all(isinstance(template, str) for template in named.values()):
        raise CheckpointError(f"{path} is damaged: {_GGUF_KEY} is not text")
    return _chosen(named, path)


def folder_templates(folder: Path, tokenizer_config: Mapping[str, Any]) -> Templates:
    """A default template in a file of its own replaces all that the JSON files hold."""
    files = {"default": folder / TEMPLATE, "tool_use": folder / TOOL_TEMPLATE}
    named = {name: read_source(path) for name, path in files.items() if os.path.lexists(path)}
    if "default" in named:
        return _chosen(named, folder)
    source = folder / "chat_template.json"
    setting = read_optional_json(source).get("chat_template")
    if setting is None:
        source, setting = folder / "tokenizer_config.json", tokenizer_config.get("chat_template")
    return _chosen(_by_name(setting, source) | named, source)


def read_source(path: Path) -> str:
    return read_text(path).replace("\r\n", "\n")


def _by_name(setting: object, source: Path) -> dict[str, str]:
    if isinstance(setting, list) and all(isinstance(item, dict) for item in setting):
        setting = {str(item.get("name")): item.get("template") for item in setting}
    named: dict[str, Any] = setting if isinstance(setting, dict) else {"default": setting}
    for template in named.values():
        if template and not isinstance(template, str):
            raise CheckpointError(f"{source}: chat_template must be text, not {quoted(template)}")
    return named


def _chosen(named: Mapping[str, str], source: Path) -> Templates:
    named = {name: template for name, template in named.items() if template}
    if "default" in named:
        return Templates(named["default"], named.get("tool_use"))
    if "tool_use" in named or len(named) <= 1:
        return Templates(named.get("tool_use") or next(iter(named.values()), None), None)
    notice(
        f"{source} has the chat templates {quoted(list(named))}, but none named default. "
        "--chat-template FILE gives the one to use."
    )
    return Templates(None, None)
