"""An architecture's patterns, cut into the fixed phrases that parsers and grammars work with."""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

from attrs import frozen

from magnitude.architecture import CallSyntax

SPACE = " \t\r\n"
_WORD = re.compile(r'<[^<>\s"=]+>|\w+|\S')


@frozen
class Phrase:
    """Fixed text. A reader allows any white space between its words."""

    text: str
    words: tuple[str, ...]
    lead: str
    """White space that frames what comes before. A reader drops this much, and no more."""
    trail: str


def phrase(text: str) -> Phrase:
    lead, trail = text[: len(text) - len(text.lstrip(SPACE))], text[len(text.rstrip(SPACE)) :]
    return Phrase(text, tuple(_WORD.findall(text)), lead, trail)


def _phrases(pattern: str) -> list[Phrase]:
    return [phrase(text) for text in re.split(r"\$\w+", pattern)]


class Thought:
    def __init__(self, pattern: str) -> None:
        self.opening, self.closing = _phrases(pattern)


class Parameter:
    def __init__(self, pattern: str) -> None:
        self.before_key, self.after_key, self.closing = _phrases(pattern)

    def write(self, key: str, value: str) -> str:
        return f"{self.before_key.text}{key}{self.after_key.text}{value}{self.closing.text}"


class Calls:
    def __init__(self, syntax: CallSyntax) -> None:
        self.syntax = syntax
        self.opening, self.closing = _phrases(syntax.group)
        self.before_name, self.after_name, self.after_arguments = _phrases(syntax.call)
        self.parameters = [Parameter(p) for p in (syntax.argument, syntax.json_argument) if p]
        """The first is for strings, and the last for other values."""
        self.start = phrase(self.opening.text + self.before_name.text)
        """All that comes before the first call's name."""
        self.tagged = self.start.text.lstrip(SPACE).startswith("<")

    def write(self, calls: Sequence[tuple[str, Mapping[str, Any]]]) -> str:
        """Without the white space that follows an answer."""
        written = self.syntax.separator.join(
            f"{self.before_name.text}{name}{self.after_name.text}"
            f"{self._arguments(arguments)}{self.after_arguments.text}"
            for name, arguments in calls
        )
        return f"{self.opening.text}{written}{self.closing.text}".lstrip(SPACE)

    def _arguments(self, arguments: Mapping[str, Any]) -> str:
        if self.syntax.quote:
            return to_quoted(arguments, self.syntax.quote)
        if not self.parameters:
            return to_json(arguments)
        return "".join(
            self.parameters[0].write(key, value)
            if isinstance(value, str)
            else self.parameters[-1].write(key, to_json(value))
            for key, value in arguments.items()
        )


def to_json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)


def to_quoted(value: object, quote: str) -> str:
    if isinstance(value, str):
        return f"{quote}{value}{quote}"
    if isinstance(value, Mapping):
        keys = sorted(value, key=str.lower)
        return "{" + ",".join(f"{key}:{to_quoted(value[key], quote)}" for key in keys) + "}"
    if isinstance(value, list):
        return "[" + ",".join(to_quoted(item, quote) for item in value) + "]"
    return to_json(value)


# For models whose template has no tools. It is the form that open models have seen most.
GENERIC = CallSyntax(
    call='<tool_call>\n{"name": "$name", "arguments": $arguments}\n</tool_call>',
    group="\n$calls",
    separator="\n",
)
