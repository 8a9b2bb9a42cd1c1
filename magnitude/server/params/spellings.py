"""Declares a setting once, under all the names that servers give it."""

from collections.abc import Callable, Mapping
from typing import Annotated, Any, TypeVar

from pydantic import Field, GetCoreSchemaHandler, GetPydanticSchema, model_validator
from pydantic_core import CoreSchema, core_schema

from magnitude.utils.validation import Payload, WholeNumber, invalid, must, replace

T = TypeVar("T")

NO_LIMIT = -1
HOLDERS = ("", "options.", "extra_params.")
"""Ollama's clients put settings in `options`, and llama.cpp's may put them in `extra_params`."""
_WHOLE_BODY = "<body>"
"""The alias under which a `spelled` field is given the whole body."""


class Body(Payload):
    """A request's body, whose fields may be `spelled`."""

    model: str | None = None

    @model_validator(mode="before")
    @classmethod
    def _offer_whole_body(cls, given: dict[str, Any]) -> dict[str, Any]:
        return {**given, _WHOLE_BODY: given}


def agreed(given: Mapping[str, T]) -> T | None:
    """The one value that all of a setting's spellings have."""
    first = next(iter(given), "")
    for path, value in given.items():
        if value != given[first]:
            raise invalid(path, f"disagrees with {first}: send only one of them")
    return given.get(first)


def spelled_alike(value: T, names: str) -> dict[str, T]:
    return dict.fromkeys(names.split(), value)


def spelled(
    names: str | Mapping[str, Any], combine: Callable[[dict[str, Any]], object] = agreed
) -> Any:
    """A field of a `Body` that is looked for under each name, in each of the `HOLDERS`.

    The names are words, each read as the field's own type, or else they map to their types. A dot
    leads into an object. `combine` makes the field's value from those that are not null, by path.
    """

    def schema(own: Any, handler: GetCoreSchemaHandler) -> CoreSchema:
        types = spelled_alike(own, names) if isinstance(names, str) else names
        fields = {}
        for name, annotation in types.items():
            value = core_schema.nullable_schema(handler.generate_schema(annotation))
            for path in (holder + name for holder in HOLDERS):
                steps: list[str | int] = [*path.split(".")]
                fields[path] = core_schema.typed_dict_field(value, validation_alias=steps)
        return core_schema.no_info_after_validator_function(
            lambda given: combine({path: v for path, v in given.items() if v is not None}),
            core_schema.typed_dict_schema(fields, total=False, config={"strict": True}),
        )

    field = Field(validation_alias=_WHOLE_BODY)
    field.metadata.append(GetPydanticSchema(schema))
    return field


def spelled_flag(names: str) -> Any:
    return spelled(names, lambda given: any(given.values()))


def spelled_limit(names: str, what: str, least: int, unlimited: tuple[int, ...] = ()) -> Any:
    """A field with the smallest limit given, which keeps them all. It is None if none is given."""
    limit = Annotated[
        Annotated[WholeNumber, Field(ge=least)] | Annotated[WholeNumber, Field(ge=-1, le=-1)],
        replace(*unlimited, by=NO_LIMIT),
        # The field goes unnamed: an agent takes `max_tokens` in a message for a context overflow.
        must(f"be a whole number of at least {least}, or {NO_LIMIT} for no limit", subject=what),
    ]

    def smallest(given: Mapping[str, int]) -> int | None:
        return min({*given.values()} - {NO_LIMIT}, default=NO_LIMIT if given else None)

    return spelled(spelled_alike(limit, names), smallest)
