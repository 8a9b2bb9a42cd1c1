"""Walks a JSON schema keyword by keyword: to name one at fault, or to relax the schema until a
grammar can enforce it."""

import copy
import json
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

from magnitude.chat.json_schema.types import Schema, listed, properties_of, referent

Path = tuple[str | int, ...]

_MAPS = ("properties", "patternProperties", "dependentSchemas", "$defs", "definitions")
_LISTS = ("anyOf", "oneOf", "allOf", "prefixItems")
_SINGLES = (
    *("items", "additionalProperties", "unevaluatedProperties", "unevaluatedItems", "contains"),
    *("propertyNames", "not", "if", "then", "else"),
)
_RANGES = (
    *(
        (low, high)
        for low in ("minimum", "exclusiveMinimum")
        for high in ("maximum", "exclusiveMaximum")
    ),
    *((f"min{what}", f"max{what}") for what in ("Length", "Items", "Properties")),
)
MAX_SCHEMA_CHARACTERS = 200_000
MAX_BOUND = 4096
"""The largest length or count that is enforced. The work for a token can grow with them."""
_BOUNDS = ("minLength", "maxLength", "minItems", "maxItems", "minProperties", "maxProperties")
_STRUCTURE = (
    *("type", "enum", "const", "required", "$ref", "$defs", "definitions", "anyOf", "oneOf"),
    *("properties", "additionalProperties", "items", "prefixItems"),
)
_NOTES = ("description", "title", "default", "examples", "$comment")
ANY_OBJECT: Schema = {"type": "object"}

Compiles = Callable[[Sequence[Schema]], Sequence[bool]]


def subschemas(node: Any, path: Path = ()) -> Iterator[tuple[Path, dict[str, Any]]]:
    """The node and all inside it. Each may be changed before the walk goes on."""
    if not isinstance(node, dict):
        return
    yield path, node
    for key, value in list(node.items()):
        if key in _MAPS and isinstance(value, dict):
            for name, inner in value.items():
                yield from subschemas(inner, (*path, key, name))
        elif key in _LISTS and isinstance(value, list):
            for index, inner in enumerate(value):
                yield from subschemas(inner, (*path, key, index))
        elif key in _SINGLES:
            yield from subschemas(value, (*path, key))


def lone_keywords(schema: Schema) -> Iterator[tuple[Path, Schema]]:
    """Each keyword as a schema of its own, with the schemas inside it emptied."""
    for path, node in subschemas(schema):
        for key, value in node.items():
            if key in _MAPS and isinstance(value, dict):
                value = {name: _emptied(inner) for name, inner in value.items()}
            elif key in _LISTS and isinstance(value, list):
                value = [_emptied(inner) for inner in value]
            elif key in _SINGLES:
                value = _emptied(value)
            if key != "$ref" or not _is_pointer(value):
                yield (*path, key), {key: value}


def without(schema: Schema, keywords: Collection[Path]) -> Schema:
    pruned = copy.deepcopy(schema)
    for path, node in subschemas(pruned):
        for key in [key for key in node if (*path, key) in keywords]:
            del node[key]
        for name in properties_of(node):
            if (*path, "properties", name) in keywords:
                node["properties"][name] = {}
    return pruned


def modernized(schema: Schema) -> Schema:
    """The schema with older drafts' and OpenAPI's spellings changed to those of draft 2020-12."""
    modern = copy.deepcopy(schema)
    for _, node in subschemas(modern):
        node.pop("$schema", None)
        node.pop("x-guidance", None)
        if isinstance(node.get("items"), list):
            node["prefixItems"], node["items"] = node["items"], node.pop("additionalItems", True)
        for exclusive, bound in (("exclusiveMinimum", "minimum"), ("exclusiveMaximum", "maximum")):
            if isinstance(node.get(exclusive), bool) and node.pop(exclusive) and bound in node:
                node[exclusive] = node.pop(bound)
        if node.pop("nullable", None) is True and isinstance(node.get("type"), str):
            node["type"] = list(dict.fromkeys([node["type"], "null"]))
    return modern


def contradictions(schema: Schema) -> Iterator[tuple[Path, str]]:
    """Faults that a metaschema does not see."""
    for path, node in subschemas(schema):
        if _is_pointer(node.get("$ref")) and not isinstance(referent(schema, node), dict | bool):
            yield (*path, "$ref"), "it names nothing in this schema"
        for name, inner in properties_of(node).items():
            if not isinstance(inner, dict | bool):
                yield (*path, "properties", name), "it is not a schema"
        if node.get("enum") == []:
            yield (*path, "enum"), "it is empty, so no value fits"
        for low, high in _RANGES:
            least, most = node.get(low), node.get(high)
            if not all(type(bound) in (int, float) for bound in (least, most)):
                continue
            if least > most or (least == most and "exclusive" in low + high):  # type: ignore[operator]
                yield (*path, low), f"no value also fits {high}"


def place(path: Path) -> str:
    return "/" + "/".join(map(str, path))


def _emptied(value: object) -> object:
    return {} if isinstance(value, dict) else value


def _is_pointer(reference: object) -> bool:
    return isinstance(reference, str) and reference.split("/")[0] == "#"


def closed(parameters: Schema) -> Schema:
    """A tool takes an object, and no argument that it does not name."""
    named = properties_of(parameters)
    unnamed = any(
        not isinstance(k, str) or k not in named for k in listed(parameters.get("required"))
    )
    if unnamed or parameters.keys() & {"$ref", "anyOf", "oneOf", "allOf", "patternProperties"}:
        return {**parameters, **ANY_OBJECT}
    default = (
        {"additionalProperties": False} if "properties" in parameters or not parameters else {}
    )
    return {**default, **parameters, **ANY_OBJECT}


def relaxing(schema: Schema, least: Schema, compiles: Compiles) -> Iterator[Schema]:
    """All of it; without the keywords that do not compile; its structure alone; and `least`."""
    full = _pruned(schema, structure_only=False)
    if len(json.dumps(full)) <= MAX_SCHEMA_CHARACTERS:
        yield full
        limits = {path: lone for path, lone in lone_keywords(full) if path[-1] not in _STRUCTURE}
        answers = zip(limits, compiles([*limits.values()]), strict=True)
        yield without(full, {path for path, compiled in answers if not compiled})
        yield _pruned(schema, structure_only=True)
    yield least


def _pruned(schema: Schema, structure_only: bool) -> Schema:
    pruned = copy.deepcopy(schema)
    for _, node in subschemas(pruned):
        for key, value in list(node.items()):
            too_large = key in _BOUNDS and not (isinstance(value, int) and 0 <= value <= MAX_BOUND)
            structural = key in _STRUCTURE or (key == "allOf" and len(listed(value)) == 1)
            if too_large or key in _NOTES or (structure_only and not structural):
                del node[key]
    return pruned
