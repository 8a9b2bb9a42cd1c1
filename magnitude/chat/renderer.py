"""The program that renders a chat template, in a process of its own. See `template.py`.

It is run by path and imports nothing of Magnitude. Each line in is a JSON object of `source` and
`variables`; each line out has one key: `text`, `refused` (by the template) or `broken`.
"""

import faulthandler
import json
import sys
from datetime import datetime
from functools import cache
from typing import TYPE_CHECKING, Any, NoReturn

if TYPE_CHECKING:
    from jinja2 import Template

ORPHAN_SECONDS = 60
MAX_ADDED_CHARACTERS = 2**20


class RefusedError(Exception):
    """The template itself rejects this conversation."""


def raise_exception(message: object) -> NoReturn:
    raise RefusedError(message)


def tojson(
    value: object,
    ensure_ascii: bool = False,
    indent: int | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    """Jinja's own filter escapes HTML and sorts keys, which models were not trained on."""
    return json.dumps(
        value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )


@cache
def compile_template(source: str) -> "Template":
    from jinja2 import exceptions, ext, nodes, parser, sandbox, utils

    class GenerationTag(ext.Extension):
        """Marks the assistant's text for training. Here it only opens a scope."""

        tags = {"generation"}  # noqa: RUF012

        def parse(self, parser: parser.Parser) -> nodes.Node:
            next(parser.stream)
            return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True))

    class Namespace(utils.Namespace):
        """Jinja's own stores any name, including those through which Python finds its internals."""

        def __init__(self, /, *args: Any, **kwargs: Any) -> None:
            super().__init__()
            for name, value in dict(*args, **kwargs).items():
                self[name] = value

        def __setitem__(self, name: str, value: Any) -> None:
            if str(name).startswith("_"):
                raise exceptions.SecurityError(f"a namespace may not hold {name!r}")
            super().__setitem__(name, value)

    environment = sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[GenerationTag, ext.loopcontrols]
    )
    environment.filters["tojson"] = tojson
    # Functions, not classes: a class would hand over its methods, such as `dict.update`.
    environment.globals.update(
        dict=lambda *args, **kwargs: dict(*args, **kwargs),
        namespace=lambda *args, **kwargs: Namespace(*args, **kwargs),
        raise_exception=raise_exception,
        strftime_now=lambda pattern: datetime.now().strftime(pattern),
    )
    return environment.from_string(source)


def answer(line: bytes) -> dict[str, str]:
    request = json.loads(line)
    try:
        text = compile_template(request["source"]).render(request["variables"])
        if len(text) > 2 * len(line) + MAX_ADDED_CHARACTERS:
            return {"broken": "it writes far more text than it is given"}
        text.encode()
    except RefusedError as error:
        return {"refused": str(error)[:300]}
    except Exception as error:
        return {"broken": f"{type(error).__name__}: {error}"[:300]}
    return {"text": text}


def main() -> None:
    sys.path += sys.argv[1:]
    for line in sys.stdin.buffer:
        # The parent enforces the limits. This ends a runaway template whose parent has died.
        faulthandler.dump_traceback_later(ORPHAN_SECONDS, exit=True)
        sys.stdout.buffer.write(json.dumps(answer(line)).encode() + b"\n")
        sys.stdout.buffer.flush()
        faulthandler.cancel_dump_traceback_later()


if __name__ == "__main__":
    main()
