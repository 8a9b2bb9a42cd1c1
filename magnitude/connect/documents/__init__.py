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

__all__ = ["ABSENT", "SUFFIXES", "Document", "Key", "dotted", "nested", "parse", "present"]

_SYNTAXES: dict[str, Syntax] = {".json": Json(), ".jsonc": Json(), ".toml": Toml(), ".yaml": Yaml()}
SUFFIXES = frozenset(_SYNTAXES)


def parse(source: Path | str, text: str, suffix: str = "") -> Document:
    """`source` names the text in errors. Its own suffix chooses the syntax, unless one is given."""
    return Document(str(source), _SYNTAXES[suffix or Path(source).suffix], text)
