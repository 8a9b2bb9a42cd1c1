"""The `WorkerProcess` that checks schemas, and values against them, with jsonschema-rs.

A schema can take exponential time, or overflow the stack. This imports nothing of Magnitude. A
request has `schemas`, and a `value` as JSON text or None. The reply has under `faults`, for each
schema, None or what is wrong with it or with the value.
"""

import json
from typing import Any, NoReturn


def fetch_nothing(address: str) -> NoReturn:
    raise ValueError("schemas are never fetched")


def fault(schema: Any, value: str | None) -> str | None:
    import jsonschema_rs

    try:
        validator = jsonschema_rs.Draft202012Validator(
            schema, validate_formats=True, retriever=fetch_nothing
        )
    except (ValueError, jsonschema_rs.ReferencingError) as error:
        return str(error).partition("\n")[0][:200]
    if value is None:
        return None
    try:
        validator.validate(json.loads(value))
    except jsonschema_rs.ValidationError as error:
        # The library's message quotes the value, and errors are logged.
        where = "/" + "/".join(map(str, error.instance_path))
        rule = "/" + "/".join(map(str, error.schema_path))
        return f"the value at {where[:200]} breaks {rule[:200]}"
    except ValueError:
        return "it is not JSON"
    return None


def answer(request: dict[str, Any]) -> dict[str, list[str | None]]:
    return {"faults": [fault(schema, request["value"]) for schema in request["schemas"]]}
