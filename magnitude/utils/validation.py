"""The pydantic types that requests are declared with, and the wording of their errors.

Pydantic is slow to import, so code that only opens a model stays clear of this.
"""

import gc
import marshal
import reprlib
from collections.abc import Callable, Mapping
from fnmatch import fnmatchcase
from functools import partial
from numbers import Integral, Real
from sys import getsizeof
from typing import Annotated, Any, ClassVar, TypeVar, get_args, get_origin

import pydantic
from attrs import Attribute
from pydantic import AfterValidator, BeforeValidator, Field, GetCoreSchemaHandler, GetPydanticSchema
from pydantic_core import CoreSchema, PydanticKnownError, core_schema

from magnitude.errors import RequestError
from magnitude.utils.lru import SizedLru
from magnitude.utils.worker_main import UNSHARED

T = TypeVar("T")
P = TypeVar("P", bound="Payload")

# With a least length, pydantic looks at each string, and refuses half of a surrogate pair.
_CONFIG = pydantic.ConfigDict(strict=True, frozen=True, str_min_length=0)
_remembered: SizedLru[object] = SizedLru()
_ITEM_BYTES, _PAYLOAD_BYTES = 1000, 400
_LARGEST_REMEMBERED = 2**18
"""A few screenshots would displace all the text."""
_COMPLAINTS = {
    "missing": "is missing",
    "bool_type": "must be true or false",
    "string_type": "must be a string",
    "string_too_short": "must not be empty",
    "string_unicode": "is not valid Unicode text",
    "tuple_type": "must be a list",
    "union_tag_not_found": "must be a string or a list",
    "dict_type": "must be an object",
    "model_type": "must be an object",
}


class Payload(pydantic.BaseModel):
    """A JSON object in a request. Null is the same as absent, and unknown fields are ignored.

    A subclass lists the `types` for which `BY_TYPE` picks it, where a `*` matches any text. The
    `default` one also takes an object that gives no type.
    """

    model_config = _CONFIG
    TYPES: ClassVar[list[str]] = []

    def __init_subclass__(cls, types: str = "", default: bool = False) -> None:
        cls.TYPES = [*types.split(), ""] if default else types.split()

    @pydantic.model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, given: object) -> object:
        if not isinstance(given, (dict, Mapping)):  # Testing for `dict` first is much quicker.
            return given
        for value in given.values():
            if value is None:
                return {name: value for name, value in given.items() if value is not None}
        return given if type(given) is dict else dict(given)  # Most objects need no copy.


def parse(payload: type[P], given: object) -> P:
    """Validates `given`, and raises `RequestError` for its first fault."""
    return _validate(payload.model_validate, "", given)


def checked_fields(_: type, fields: "list[Attribute[Any]]") -> "list[Attribute[Any]]":
    """An attrs `field_transformer` that validates each field whose type is `Annotated`."""
    return [
        field.evolve(converter=checker(field.type, field.name))
        if Annotated in map(get_origin, (field.type, *get_args(field.type)))
        else field
        for field in fields
    ]


def checker(annotation: Any, name: str) -> Callable[[object], Any]:
    """A function that validates one argument, which its errors call `name`."""
    return partial(
        _validate, pydantic.TypeAdapter(annotation, config=_CONFIG).validate_python, name
    )


def invalid(path: str, complaint: str) -> RequestError:
    return RequestError(f"{path} {complaint}", path)


def _validate(validate: Callable[[Any], T], path: str, given: object) -> T:
    try:
        return validate(given)
    except pydantic.ValidationError as error:
        fault = error.errors()[0]
    for step in fault["loc"]:
        if isinstance(step, int):
            path += f"[{step}]"
        elif not step.startswith("<"):  # Such a step labels a branch, and is not in the request.
            path += f".{step}" if path else step
    cause = fault.get("ctx", {}).get("error")
    if isinstance(cause, RequestError):  # A validator has worded the whole message.
        raise RequestError(str(cause), cause.param or path)
    raise invalid(path, str(cause or _COMPLAINTS.get(fault["type"], f"is invalid: {fault['msg']}")))


def quoted(value: object) -> str:
    """A short form of a caller's value, for a message."""
    try:
        huge = isinstance(value, int) and value.bit_length() > 64
        return "a number that large" if huge else reprlib.repr(value)
    except ValueError:  # Python refuses to print integers of thousands of digits.
        return "that"


def must(wanted: str, *, quote: bool = False, subject: str | None = None) -> pydantic.WrapValidator:
    """Reports any fault within a field as "<field> must <wanted>", unless an inner `must` has."""

    def check(value: object, validate: Callable[[object], object]) -> object:
        try:
            return validate(value)
        except pydantic.ValidationError as error:
            fault = error.errors()[-1]  # In a union, the last member is the most lenient.
        if fault["type"] == "value_error":
            raise fault["ctx"]["error"]
        complaint = f"must {wanted}, not {quoted(fault['input'])}" if quote else f"must {wanted}"
        raise RequestError(f"{subject} {complaint}") if subject else ValueError(complaint)

    return pydantic.WrapValidator(check)


def refuse(complaint: str, *, unless_empty: bool = False) -> AfterValidator:
    """Refuses a field that has the right type. A `{}` in the complaint stands for its value."""

    def check(value: object) -> None:
        if value or not unless_empty:
            raise ValueError(complaint.format(quoted(value)))

    return AfterValidator(check)


def one_of(meanings: Mapping[str, object]) -> pydantic.PlainValidator:
    """A word, which is read as its meaning."""

    def read(word: object) -> object:
        if isinstance(word, str) and word in meanings:
            return meanings[word]
        raise ValueError(f"must be one of {', '.join(meanings)}")

    return pydantic.PlainValidator(read)


def replace(*values: object, by: object = None) -> BeforeValidator:
    """Some values stand for another, or for none. A boolean never passes for 0 or 1."""
    return BeforeValidator(lambda v: by if not isinstance(v, bool) and v in values else v)


def ignored_beside(name: str) -> BeforeValidator:
    """An optional field counts only if the earlier field `name` is empty."""
    return BeforeValidator(lambda value, info: None if info.data.get(name) else value)


def read_as(*stages: Any) -> GetPydanticSchema:
    """Validates a field by each of these types in turn, in place of its own."""
    return GetPydanticSchema(
        lambda _, h: core_schema.chain_schema([*map(h.generate_schema, stages)])
    )


def switch(choose: Callable[[Any], str], branches: Mapping[str, Any]) -> GetPydanticSchema:
    """Tries only the branch that `choose` names. Its name joins the path, unless it is in `<>`."""
    return GetPydanticSchema(
        lambda _, handler: core_schema.tagged_union_schema(
            {name: handler.generate_schema(branch) for name, branch in branches.items()}, choose
        )
    )


def inside(key: str) -> GetPydanticSchema:
    """Chat completions put under `key` what other protocols put beside `type`. Either will do."""

    def choose(value: object) -> str:
        return key if isinstance(value, Mapping) and value.get(key) is not None else "<flat>"

    def schema(payload: Any, handler: GetCoreSchemaHandler) -> CoreSchema:
        flat = handler(payload)
        nested = core_schema.no_info_before_validator_function(lambda value: value[key], flat)
        return core_schema.tagged_union_schema({key: nested, "<flat>": flat}, choose)

    return GetPydanticSchema(schema)


def remembered() -> pydantic.WrapValidator:
    """For the items of a request's history, which every later turn sends again. They must come
    from parsing JSON, so that they can be written out and nobody else changes them."""

    def check(value: Any, validate: Callable[[object], object]) -> object:
        if (found := _remembered.get(key := (check, marshal.dumps(value, UNSHARED)))) is None:
            found = validate(value)
            if len(key[1]) <= _LARGEST_REMEMBERED:
                _remembered.put(key, found, _ITEM_BYTES + len(key[1]) + _validated_bytes(value))
        return found

    return pydantic.WrapValidator(check)


def _validated_bytes(value: object) -> int:
    """Any object in this JSON may become a `Payload`, and any text be joined to others once."""
    level, size = [value], 0
    while level:
        size += 2 * sum(map(getsizeof, level)) + _PAYLOAD_BYTES * [*map(type, level)].count(dict)
        level = gc.get_referents(*level)
    return size


def _by_type(union: Any, handler: GetCoreSchemaHandler) -> CoreSchema:
    members = {f"<{n}>": member for n, member in enumerate(get_args(union))}
    labels = {kind: label for label, member in members.items() for kind in member.TYPES}
    patterns = [kind for kind in labels if "*" in kind]
    other = next((label for label, member in members.items() if not member.TYPES), "type")
    members["type"] = Annotated[None, must(f"be one of {', '.join(filter(None, labels))}")]

    def choose(value: object) -> str:
        if not isinstance(value, (dict, Mapping)):
            return "<0>"  # Any member will say that it must be an object.
        if not isinstance(kind := value.get("type"), str):
            return labels.get("", other) if kind is None else other
        if kind in labels or not patterns:
            return labels.get(kind, other)
        return next((labels[pattern] for pattern in patterns if fnmatchcase(kind, pattern)), other)

    return handler.generate_schema(Annotated[Any, switch(choose, members)])


def _text_or_list(union: Any, handler: GetCoreSchemaHandler) -> CoreSchema:
    def choose(value: object) -> str | None:
        if isinstance(value, str):
            return "<text>"
        return "<list>" if isinstance(value, (list, tuple)) else None

    text, items = map(handler.generate_schema, get_args(union))
    return core_schema.tagged_union_schema({"<text>": text, "<list>": items}, choose)


def _as_int(value: Any) -> object:
    """JSON has one kind of number, so `2.0` is whole, as numpy's integers are. `true` is not."""
    is_whole = value.is_integer() if isinstance(value, float) else isinstance(value, Integral)
    return int(value) if is_whole and not isinstance(value, bool) else value


def _real(value: object) -> object:
    """Left alone, pydantic takes whatever `float()` does, such as numpy's booleans."""
    if not isinstance(value, Real):
        raise PydanticKnownError("float_type")
    return value


def whole(low: int, high: int | None = None, *, quote: bool = True) -> GetPydanticSchema:
    bounds = f"of at least {low}" if high is None else f"from {low} to {high}"
    within = Field(ge=low, le=2**64 if high is None else high)
    return read_as(Annotated[WholeNumber, within, must(f"be a whole number {bounds}", quote=quote)])


def number(low: float, high: float) -> GetPydanticSchema:
    wanted = must(f"be a number from {low} to {high}", quote=True)
    return read_as(Annotated[Number, Field(ge=low, le=high), wanted])


BY_TYPE = GetPydanticSchema(_by_type)
"""Picks from a union of payloads by their `types`. A member with none takes the other types."""

WholeNumber = Annotated[int, BeforeValidator(_as_int)]
Number = Annotated[float, BeforeValidator(_real)]
Name = Annotated[str, Field(min_length=1)]
Object = Annotated[dict[Any, Any], Field(strict=False)]
Items = Annotated[tuple[T, ...], Field(strict=False, fail_fast=True)]
"""A list or a tuple. Checking stops at the first bad item, so errors do not pile up."""
TextOr = Annotated[str | Items[T], GetPydanticSchema(_text_or_list)]
