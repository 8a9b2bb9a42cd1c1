"""The JSON schema that a request wants its answer to follow, in every server's spelling."""

from collections.abc import Callable, Mapping
from typing import Any

from magnitude.errors import MagnitudeError
from magnitude.server.http.body import parse_object
from magnitude.server.params.fields import Fields
from magnitude.server.params.spellings import Given, agreed, spelled

_Schema = Mapping[str, Any]

_ANY_OBJECT: _Schema = {"type": "object"}
_TYPES = {name: name for name in ("text", "json_object", "json_schema")}


def answer_schema(body: Fields) -> _Schema | None:
    """JSON mode gives way to a schema that another field holds."""
    readings = schemas_asked(body)
    exact = agreed([(given, schema) for given, schema in readings if schema != _ANY_OBJECT])
    return _ANY_OBJECT if readings and exact is None else exact


def schemas_asked(body: Fields) -> list[tuple[Given, _Schema]]:
    return [
        (given, schema)
        for name, read in _SPELLINGS.items()
        for given in spelled(body, [name])
        if (schema := read(given)) is not None
    ]


def _format(given: Given) -> _Schema | None:
    """An object with a `type`, as OpenAI and Anthropic write it."""
    format = given.holder.object(given.name)
    if not format.values or (kind := format.choice("type", _TYPES)) == "text":
        return None
    holder = format.unwrapped("json_schema")
    if holder.get("schema") is not None:
        return holder.object("schema").values
    if kind == "json_schema":
        raise holder.error("schema", "is missing: a json_schema format needs one")
    return _ANY_OBJECT


def _bare(given: Given) -> _Schema | None:
    """A schema, or its JSON text. An empty one is any object, as in llama.cpp."""
    if given.value == "":
        return None
    if not isinstance(given.value, str):
        return given.holder.object(given.name).values or _ANY_OBJECT
    try:
        return parse_object(given.value.encode()) or _ANY_OBJECT
    except MagnitudeError:
        raise given.error("must be a JSON schema, as an object or as its text") from None


def _ollama(given: Given) -> _Schema | None:
    return _ANY_OBJECT if given.value == "json" else _bare(given)


def _json_mode(given: Given) -> _Schema | None:
    return _ANY_OBJECT if given.holder.flag(given.name) else None


_SPELLINGS: Mapping[str, Callable[[Given], _Schema | None]] = {
    "response_format": _format,
    "text.format": _format,
    "output_config.format": _format,
    "output_format": _format,
    "json_schema": _bare,
    "guided_json": _bare,
    "structured_outputs.json": _bare,
    "structured_outputs.json_object": _json_mode,
    "format": _ollama,
}
