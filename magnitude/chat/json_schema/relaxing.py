"""The forms of a schema to try enforcing, from all of it down to none."""

import copy
import json
from collections.abc import Callable, Iterator, Sequence

from magnitude.chat.json_schema.keywords import lone_keywords, subschemas, without
from magnitude.chat.json_schema.types import Schema, listed, properties_of

MAX_SCHEMA_CHARACTERS = 200_000
MAX_BOUND = 4096
"""Of lengths and counts. The work for a token can grow with them."""
_BOUNDS = ("minLength", "maxLength", "minItems", "maxItems", "minProperties", "maxProperties")
_STRUCTURE = (
    *("type", "enum", "const", "required", "$ref", "$defs", "definitions", "anyOf", "oneOf"),
    *("properties", "additionalProperties", "items", "prefixItems"),
)
_NOTES = ("description", "title", "default", "examples", "$comment")
ANY_OBJECT: Schema = {"type": "object"}

Compiles = Callable[[Sequence[Schema]], Sequence[bool]]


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
