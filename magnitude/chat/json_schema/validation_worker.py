"""The `WorkerProcess` that checks schemas, and values against them, with jsonschema-rs.

A schema can take exponential time, or overflow the stack. This is run by path and imports nothing
of Magnitude. Each line in is a JSON object of `schemas`, and perhaps a `value` as JSON text. Each
line out has under `faults`, for each schema, null or what is wrong with it or with the value.
"""

import faulthandler
import json
import sys
from typing import Any, NoReturn

ORPHAN_SECONDS = 60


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


def main() -> None:
    sys.path += sys.argv[1:]
    for line in sys.stdin.buffer:
        # The parent enforces the limits. This ends a runaway schema whose parent has died.
        faulthandler.dump_traceback_later(ORPHAN_SECONDS, exit=True)
        request = json.loads(line)
        faults = [fault(schema, request.get("value")) for schema in request["schemas"]]
        print(json.dumps({"faults": faults}), flush=True)
        faulthandler.cancel_dump_traceback_later()


if __name__ == "__main__":
    main()
