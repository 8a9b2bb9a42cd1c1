"""Settings files, edited in place so that their comments and layout survive."""

from pathlib import Path

from magnitude.connect.documents.document import (
    ABSENT,
    Document,
    Key,
    Syntax,
    dotted,
    nested,
    present,
)
from magnitude.connect.documents.json_syntax import Json
from magnitude.connect.documents.toml_syntax import Toml
from magnitude.connect.documents.yaml_syntax import Yaml

__all__ = ["ABSENT", "Document", "Key", "dotted", "nested", "parse", "present"]

_SYNTAXES: dict[str, Syntax] = {".toml": Toml(), ".yaml": Yaml()}


def parse(source: Path | str, text: str) -> Document:
    """`source` names the text in errors. It is JSON, unless the suffix says otherwise."""
    return Document(str(source), _SYNTAXES.get(Path(source).suffix, Json()), text)
