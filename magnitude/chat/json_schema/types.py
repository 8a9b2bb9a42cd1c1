"""What a JSON schema says about a value's type. A schema may be malformed, or refer to itself."""

import ast
import gc
import json
import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any
from urllib.parse import unquote

from magnitude.errors import RequestError

MAX_NESTING = 100
_MAX_ALTERNATIVES = 256
_KINDS = ("null", "boolean", "number", "string", "array", "object")
_PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}

Schema = Mapping[str, Any]


class ValueSchema:
    """The alternatives that a schema allows for one value."""

    def __init__(self, root: Schema, nodes: Sequence[object] | None = None) -> None:
        self._root = root
        self._nodes: list[Schema] = []
        pending: list[object] = [root] if nodes is None else list(nodes)
        while pending and len(self._nodes) < _MAX_ALTERNATIVES:
            if isinstance(node := pending.pop(), Mapping):
                self._nodes.append(node)
                pending.append(referent(root, node))
                for key in ("anyOf", "oneOf", "allOf"):
                    pending += listed(node.get(key))[:_MAX_ALTERNATIVES]
        self.kinds = frozenset(kind for node in self._nodes for kind in kinds_of(node))
        """The JSON types allowed, if the schema says. An integer counts as a number."""

    @cached_property
    def keys(self) -> frozenset[str]:
        return frozenset(key for node in self._nodes for key in properties_of(node))

    @cached_property
    def required(self) -> frozenset[str]:
        """The keys that the schema itself demands, whichever alternative is taken."""
        keys = listed(self._nodes[0].get("required")) if self._nodes else []
        return frozenset(key for key in keys if isinstance(key, str))

    @property
    def is_free_text(self) -> bool:
        """Whether a string of any length and content is allowed."""
        strings = [node for node in self._nodes if "string" in kinds_of(node)]
        limits = {"enum", "const", "pattern", "maxLength"}
        return not self.kinds or any(not limits & node.keys() for node in strings)

    def omits_null(self, key: str) -> bool:
        """Whether null for this member can only mean that it is left out."""
        kinds = self.member(key).kinds
        needed = any(key in listed(node.get("required")) for node in self._nodes)
        return bool(kinds) and "null" not in kinds and not needed

    def forbids(self, key: str) -> bool:
        closed = len(self._nodes) == 1 and self._nodes[0].get("additionalProperties") is False
        return closed and key not in self.keys and "patternProperties" not in self._nodes[0]

    def member(self, key: str) -> "ValueSchema":
        found = [
            properties_of(node).get(key, node.get("additionalProperties")) for node in self._nodes
        ]
        return ValueSchema(self._root, found)

    def item(self, index: int) -> "ValueSchema":
        found = [
            first[index] if index < len(first := listed(n.get("prefixItems"))) else n.get("items")
            for n in self._nodes
        ]
        return ValueSchema(self._root, found)

    def convert(self, text: str) -> str:
        """The JSON of the value that `text` spells if its type is allowed, or else of the text."""
        spelled = _PYTHON_WORDS.get(text.strip(), text.strip())
        try:
            kind = kind_of(json.loads(spelled, parse_constant=_finite, parse_float=_finite))
        except (ValueError, RecursionError):
            spelled, kind = _from_python(spelled)
        if kind != "string" and (kind in self.kinds or not self.kinds):
            return spelled
        return json.dumps(text, ensure_ascii=False)


def _from_python(text: str) -> tuple[str, str]:
    """Templates that print a list or a dict teach their models Python's spelling."""
    if text.startswith(("[", "{")):
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            value = ast.literal_eval(text)
            spelled = json.dumps(value, ensure_ascii=False, allow_nan=False)
            spelled.encode()
            return spelled, kind_of(value)
    return text, "string"


def _finite(text: str) -> float:
    """A commit such as `123e456` is valid JSON, but clients cannot hold it or send it back."""
    if not math.isfinite(number := float(text)):
        raise ValueError(text)
    return number


def kind_of(value: object) -> str:
    types = (type(None), bool, int | float, str, list, object)
    return next(kind for kind, type in zip(_KINDS, types, strict=True) if isinstance(value, type))


def types_of(node: Schema) -> list[str]:
    stated = listed(node.get("type")) or [node.get("type")]
    types = [kind for kind in (*_KINDS, "integer") if kind in stated]
    if not types and ("properties" in node or "items" in node):
        types = ["object" if "properties" in node else "array"]
    return [*types, "null"] if types and node.get("nullable") is True else types


def kinds_of(node: Schema) -> set[str]:
    stated = {"number" if kind == "integer" else kind for kind in types_of(node)}
    return stated or {kind_of(value) for value in choices_of(node)}


def choices_of(node: Schema) -> list[Any]:
    return [node["const"]] if "const" in node else listed(node.get("enum"))


def properties_of(node: Schema) -> Schema:
    properties = node.get("properties")
    return properties if isinstance(properties, Mapping) else {}


def listed(value: object) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else []


def referent(root: Schema, node: Schema) -> object:
    """What the node's `$ref` names within the same schema, if anything."""
    reference = node.get("$ref")
    if not isinstance(reference, str) or reference.split("/")[0] != "#":
        return None
    found: object = root
    for step in reference.split("/")[1:]:
        if isinstance(found, list):
            found = {str(index): item for index, item in enumerate(found)}
        if not isinstance(found, Mapping):
            return None
        found = found.get(unquote(step).replace("~1", "/").replace("~0", "~"))
    return found


def plain_json(value: object, param: str) -> Any:
    """A copy made of JSON's own types and valid Unicode, and shallow enough to recurse over."""
    try:
        text = json.dumps(value, ensure_ascii=False, default=_as_dict)
        copy = json.loads(text.encode(errors="replace"))
    except (TypeError, ValueError, RecursionError):
        raise RequestError(f"{param} must be JSON", param) from None
    if is_deeper(copy, MAX_NESTING):
        raise RequestError(f"{param} is nested more than {MAX_NESTING} deep", param)
    return copy


def is_deeper(value: object, levels: int) -> bool:
    """Whether parsed JSON has lists and objects within more than so many levels of them."""
    level = [value]
    for _ in range(levels):
        level = gc.get_referents(*level)  # The items of all lists and objects, in one call.
    return any(type(each) in (dict, list) for each in level)


def _as_dict(value: object) -> dict[str, Any]:
    if not isinstance(value, Mapping):
        raise TypeError
    return dict(value)
