"""The program that renders a chat template, in a process of its own. See `sandbox.py`.

It imports nothing of Magnitude. A request has `source` and `variables`, and the reply has one key:
`text`, `refused` (by the template) or `broken`.
"""

import json
import marshal
from collections.abc import Iterator
from contextlib import suppress
from datetime import datetime
from functools import cache
from typing import TYPE_CHECKING, Any, NoReturn

if TYPE_CHECKING:
    from jinja2 import Template, nodes

MAX_ADDED_CHARACTERS = 2**20
_DICT_ATTRIBUTES = frozenset(dir(dict))
_LOOP_VARIABLES = frozenset(["index0", "index", "first", "last", "previtem", "nextitem"])
_SCOPES = frozenset(["_loop_vars", "_block_vars"])
"""Jinja adds these to calls, for functions that take its context."""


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
    value = list(value) if isinstance(value, Iterator) else value  # As `map` and `select` give.
    return json.dumps(
        value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )


def shorten_searches(template: "nodes.Template") -> None:
    """Stock Jinja has no `break`, so a template that searches the messages reads them all. Done for
    each message, that takes minutes on a long conversation. Two idioms are given their `break`."""
    from jinja2 import nodes

    for loop in list(template.find_all(nodes.For)):
        match loop:
            case nodes.For(target=nodes.Name(name=item), body=[nodes.If() as only], else_=[]):
                _stop_once_idle(only, item)
                _search_backwards(loop, only, item)


def _stop_once_idle(only: "nodes.If", item: str) -> None:
    """`if not state.found`, or `if state.found` with nothing to do."""
    from jinja2 import nodes

    negated = isinstance(only.test, nodes.Not)
    match only.test.node if isinstance(only.test, nodes.Not) else only.test:
        case nodes.Getattr(node=nodes.Name(name=holder)) if holder not in (item, "loop"):
            if negated and not (only.elif_ or only.else_):
                only.else_ = [nodes.Break()]
            elif not negated and not only.body:
                only.body = [nodes.Break()]


def _search_backwards(loop: "nodes.For", only: "nodes.If", item: str) -> None:
    """`if TEST and loop.index0 < END`, then `set state.last = loop.index0`."""
    from jinja2 import nodes

    index = nodes.Getattr(nodes.Name("loop", "load"), "index0", "load")
    match only:
        case nodes.If(
            test=nodes.And(
                left=test,
                right=nodes.Compare(
                    expr=at, ops=[nodes.Operand(op="lt", expr=nodes.Name() as end)]
                ),
            ),
            body=[nodes.Assign(target=nodes.NSRef(), node=value) as record],
            elif_=[],
            else_=[],
        ) if at == value == index and end.name != item and not loop.test:
            if not isinstance(test, nodes.Name) and all(
                name.name == item for name in test.find_all(nodes.Name)
            ):
                loop.iter = nodes.Filter(loop.iter, "backwards", [end], [], None, None)
                names = [nodes.Name("_found_at", "store"), loop.target]
                loop.target = nodes.Tuple(names, "store")
                record.node = nodes.Name("_found_at", "load")
                only.test, only.body = test, [record, nodes.Break()]


def backwards(items: Any, end: int) -> Iterator[tuple[int, object]]:
    listed = items if isinstance(items, list) else list(items)
    return ((index, listed[index]) for index in reversed(range(min(end, len(listed)))))


@cache
def compile_template(source: str) -> "Template":
    from jinja2 import exceptions, ext, nodes, parser, runtime, sandbox, utils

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

    class Environment(sandbox.SandboxedEnvironment):
        """Templates may change lists and dicts, since each rendering has its own copy of them."""

        def getattr(self, obj: Any, attribute: str) -> Any:
            """The sandbox's checks are most of a template's time, and plain data needs none."""
            kind = type(obj)
            if kind is dict and attribute not in _DICT_ATTRIBUTES:
                return (
                    obj[attribute] if attribute in obj else self.undefined(obj=obj, name=attribute)
                )
            if kind is runtime.LoopContext and attribute in _LOOP_VARIABLES:
                return getattr(obj, attribute)
            if kind is Namespace and not attribute.startswith("_"):
                with suppress(AttributeError):
                    return getattr(obj, attribute)
            return super().getattr(obj, attribute)

        def call(self, context: Any, function: Any, /, *args: Any, **kwargs: Any) -> Any:
            """A macro is the template's own code, which is checked as it runs."""
            if type(function) is runtime.Macro and not kwargs.keys() - _SCOPES:
                return function(context.eval_ctx, *args)
            return super().call(context, function, *args, **kwargs)

    environment = Environment(
        trim_blocks=True, lstrip_blocks=True, extensions=[GenerationTag, ext.loopcontrols]
    )
    environment.filters.update(tojson=tojson, backwards=backwards)
    # Functions, not classes: a class would hand over its methods, such as `dict.update`.
    environment.globals.update(
        dict=lambda *args, **kwargs: dict(*args, **kwargs),
        namespace=lambda *args, **kwargs: Namespace(*args, **kwargs),
        raise_exception=raise_exception,
        strftime_now=lambda pattern: datetime.now().strftime(pattern),
    )
    template = environment.parse(source)
    shorten_searches(template)
    template.set_lineno(1).set_environment(environment)
    return environment.from_string(template)


def answer(request: dict[str, Any]) -> dict[str, str]:
    given = marshal.dumps(request)  # The template may change its variables.
    try:
        text = compile_template(request["source"]).render(request["variables"])
        added = len(text) - MAX_ADDED_CHARACTERS
        if added > 0 and added > 2 * len(json.dumps(marshal.loads(given))):
            return {"broken": "it writes far more text than it is given"}
        text.encode()
    except RefusedError as error:
        return {"refused": str(error)[:300]}
    except Exception as error:
        return {"broken": f"{type(error).__name__}: {error}"[:300]}
    return {"text": text}
