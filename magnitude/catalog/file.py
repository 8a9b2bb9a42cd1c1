"""A catalog file, read and written."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml
from attrs import frozen

from magnitude.catalog.entry import NAME, NAME_RULE, CatalogEntry
from magnitude.catalog.yaml_reader import (
    Mistake,
    Place,
    Reader,
    Unreadable,
    compose,
    is_empty,
    plain,
)

VERSION = 1
MAX_BYTES = 2_000_000
_WIDTH = 100


@frozen
class CatalogFile:
    path: Path
    entries: Mapping[str, CatalogEntry | None]
    """The entries by id, with None for one that has a mistake."""
    mistakes: list[Mistake]
    lines: Mapping[Place, int]

    def describe(self, mistake: Mistake) -> str:
        place = mistake.place[1:] if len(mistake.place) > 1 else mistake.place
        parts = f"{self.path}:{mistake.line}", " > ".join(key[:64] for key in place), mistake.cause
        return ": ".join(filter(None, parts))


def read_catalog(path: Path) -> CatalogFile:
    """Reads a catalog and never raises: whatever is wrong is among the mistakes."""
    reader = Reader()
    try:
        entries = _entries(reader, compose(_text(path)))
    except Unreadable as error:
        return CatalogFile(path, {}, [error.mistake], {})
    return CatalogFile(path, entries, sorted(reader.mistakes, key=lambda m: m.line), reader.lines)


def catalog_text(entries: Mapping[str, CatalogEntry]) -> str:
    blocks = (_yaml({id: plain(entry)}) for id, entry in entries.items())
    indented = ("".join(f"  {line}\n" for line in block.splitlines()) for block in blocks)
    return f"version: {VERSION}\nmodels:\n" + "\n".join(indented)


def _yaml(data: Any) -> str:
    return yaml.dump(data, Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=_WIDTH - 10)


class _Dumper(yaml.SafeDumper):
    def represent_data(self, data: Any) -> yaml.Node:
        node = super().represent_data(data)
        if isinstance(data, dict) and isinstance(node, yaml.MappingNode):
            flat = not any(isinstance(value, dict | list) for value in data.values())
            node.flow_style = flat and len(repr(data).replace("'", "")) < _WIDTH - 18
        return node

    def ignore_aliases(self, data: Any) -> bool:
        return True


def _text(path: Path) -> str:
    try:
        if path.exists() and not path.is_file():  # opening a pipe would wait for ever
            raise Unreadable(1, "is not a file")
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise Unreadable(1, f"cannot be read: {error.strerror or error}") from error
    if len(data) > MAX_BYTES:
        raise Unreadable(1, f"is larger than {MAX_BYTES:,} bytes: split it")
    try:
        return data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise Unreadable(line, "is not UTF-8 or UTF-16 text: save it as UTF-8") from error


def _entries(reader: Reader, root: yaml.Node | None) -> dict[str, CatalogEntry | None]:
    top = reader.items(root, ()) if root else {}
    if "version" not in top:
        raise Unreadable(1, f"a catalog starts with `version: {VERSION}`, followed by `models:`")
    version = reader.read(top["version"], int, ("version",))
    if version != VERSION:
        advice = "upgrade Magnitude" if version and version > VERSION else f"write {VERSION}"
        cause = f"only version {VERSION} of the format is known here: {advice}"
        raise Unreadable(reader.lines["version",], cause)
    for key in [key for key in top if key not in ("version", "models")]:
        reader.unknown((key,), ["version", "models"])
    if "models" not in top:
        reader.fail((), "lacks models")
    if "models" not in top or is_empty(top["models"]):
        return {}
    entries = {}
    for id, node in reader.items(top["models"], ("models",)).items():
        if not NAME.fullmatch(id):
            reader.fail(("models", id), f"an id is {NAME_RULE}")
        entries[id] = reader.read(node, CatalogEntry, ("models", id))
    faulty = {mistake.place[:2] for mistake in reader.mistakes}
    return {id.lower(): None if ("models", id) in faulty else e for id, e in entries.items()}
