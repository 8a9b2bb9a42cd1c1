"""Divides a reply into reasoning, answer and tool calls while it is generated."""

import json
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from itertools import groupby
from typing import Literal

from attrs import field, frozen

from magnitude.chat.arguments import LooseJson, UnfinishedError, read_arguments, stored_arguments
from magnitude.chat.conversation import Answer, CallArguments, CallStart, Part, Reasoning, Tool
from magnitude.chat.schema import Shape
from magnitude.chat.source import Reading, Source
from magnitude.chat.syntax import SPACE, Calls, Thought, phrase, to_json

_NAME = re.compile(r"[\w.:/-]{1,256}")


@frozen(kw_only=True)
class Expectation:
    """What one reply may hold."""

    thought: Thought | None = None
    reasoning: Literal["open", "possible", "over"] = "over"
    """Where the prompt left it."""
    syntaxes: Sequence[Calls] = ()
    """The model's own, then those that it may drift into. Empty if nothing may be called."""
    tools: Mapping[str, Tool] = field(factory=dict)
    """Those that may be called."""
    parallel: bool = True
    constrained: bool = False
    """A grammar shapes the answer. Only what it saw as a call is one."""
    allows: Callable[[str], bool] = lambda reply: True
    """Whether that grammar allows a whole reply."""
    structured: bool = False
    """The answer is JSON, so no call can be inside it."""


class ReplyParser:
    """Drops nothing but the syntax: what turns out not to be a call comes back as text."""

    def __init__(self, expected: Expectation) -> None:
        self.reasoning = expected.reasoning == "open"
        """Whether the reply is inside its reasoning now."""
        self.unfinished = False
        """Whether it ended inside a call's arguments. Unless that is reported as a limit reached,
        some agents mend the JSON and write half a file."""
        self._expected = expected
        self._syntaxes = expected.syntaxes[:1] if expected.constrained else expected.syntaxes
        self._source = Source()
        self._ready: list[Part] = []
        self._parts = self._ready
        self._reading = self._reply()

    def feed(self, text: str) -> list[Part]:
        self._source.add(text)
        next(self._reading, None)
        joined: list[Part] = []
        for kind, run in groupby(self._ready, type):
            if kind is CallStart:
                joined += run
            elif text := "".join(part.text for part in run if not isinstance(part, CallStart)):
                joined.append(kind(text))
        self._ready.clear()
        return joined

    def finish(self, cut_short: bool) -> list[Part]:
        self._source.complete, self._source.cut_short = True, cut_short
        return self.feed("")

    def _reply(self) -> Reading[None]:
        thought = self._expected.thought
        if thought and self._expected.reasoning == "possible":
            self.reasoning = yield from self._source.take(thought.opening, after_space=True)
        if thought and self.reasoning:
            yield from self._reasoning(thought)
        try:
            yield from self._answer()
        except UnfinishedError:
            self.unfinished = True

    def _reasoning(self, thought: Thought) -> Reading[None]:
        source = self._source
        stops = self._call_starts() + thought.closing.lead[:1] + thought.closing.words[0][0]
        while (yield from source.stream(stops, lambda text: self._parts.append(Reasoning(text)))):
            if (yield from source.take(thought.closing)) or (yield from self._last_calls(thought)):
                self.reasoning = False
                return
            self._parts.append(Reasoning(source.pop()))

    def _last_calls(self, thought: Thought) -> Reading[bool]:
        """Calls inside reasoning are meant only if the model then stops to wait for results."""
        source, expected = self._source, self._expected
        calls: list[Part] = []
        self._parts = calls
        with source.keeping() as start:
            meant, written = False, ""
            with suppress(UnfinishedError):
                if (yield from self._calls(first=False)):
                    written = source.since(start).strip(SPACE)
                    yield from source.take(thought.closing, after_space=True)
                    meant = (yield from source.only_space_left()) and not source.cut_short
            meant = (
                meant
                and all(p.name in expected.tools for p in calls if isinstance(p, CallStart))
                and expected.allows(thought.opening.text + thought.closing.text + written)
            )
            self._parts = self._ready
            if meant:
                self._parts += calls
                yield from source.skip_space()
            else:
                source.position = start
        return meant

    def _answer(self) -> Reading[None]:
        source = self._source
        stops = "" if self._expected.structured else self._call_starts()
        called = yield from self._calls(first=True)
        while not (called and (yield from source.only_space_left())):
            if not (yield from source.stream(stops, lambda t: self._parts.append(Answer(t)))):
                return
            if not (called := (yield from self._calls(first=False))):
                self._parts.append(Answer(source.pop()))

    def _call_starts(self) -> str:
        return "".join(sorted({c.start.lead[:1] + "<" for c in self._syntaxes if c.tagged}))

    def _calls(self, first: bool) -> Reading[bool]:
        """Reads all the calls that come next. `first` says that no text has come before."""
        called = False
        while (yield from self._group(after_space=first or called)):
            called = True
        return called

    def _group(self, after_space: bool) -> Reading[bool]:
        source = self._source
        for calls in self._syntaxes:
            if not (calls.tagged or after_space):
                continue
            name = yield from self._head(calls, after_space, opens_group=True)
            if name is not None:
                while name is not None:
                    yield from self._call(calls, name)
                    name = yield from self._head(calls, after_space=True, opens_group=False)
                yield from source.take_any_of(calls.closing)
                return True
        for calls in () if self._expected.constrained else self._syntaxes:
            if (calls.tagged or after_space) and (yield from self._described(calls, after_space)):
                return True
        return False

    def _head(self, calls: Calls, after_space: bool, opens_group: bool) -> Reading[str | None]:
        """Takes a call's text up to its arguments and gives its name, or takes nothing."""
        source = self._source
        with source.keeping() as start:
            opening = calls.start if opens_group else calls.before_name
            if (yield from source.take(opening, after_space=after_space)):
                ending = calls.after_name.text[:1] or "{"
                name = (yield from source.read(ending + "<\n")).strip(SPACE)
                # A client can tell the model that a tool is unknown, if a call was surely meant.
                surely = calls.tagged and calls is self._syntaxes[0] and _NAME.fullmatch(name)
                if (
                    (name in self._expected.tools or surely)
                    and (yield from source.take(calls.after_name))
                    and (calls.parameters or (yield from source.skip_space()) == "{")
                ):
                    return name
            source.position = start
        return None

    def _call(self, calls: Calls, name: str) -> Reading[None]:
        tool = self._expected.tools.get(name)
        self._parts.append(CallStart(name))
        yield from read_arguments(
            self._source,
            calls,
            Shape(tool.parameters if tool else {}),
            lambda text: self._parts.append(CallArguments(text)),
            self._expected.constrained,
        )
        yield from self._source.take_any_of(calls.after_arguments)

    def _described(self, calls: Calls, after_space: bool) -> Reading[bool]:
        """Recovers a call that is written as some other JSON object with a known tool's name."""
        source = self._source
        tag = phrase(calls.start.lead + calls.start.words[0] if calls.tagged else "")
        with source.keeping() as start:
            pieces: list[str] = []
            with suppress(UnfinishedError):
                opened = yield from source.take(tag, after_space=after_space)
                if opened and (yield from source.skip_space()) == "{":
                    yield from LooseJson(source, pieces.append, calls).object(Shape({}))
                    if call := _as_call("".join(pieces), self._expected.tools):
                        self._parts += call
                        yield from source.take_any_of(calls.after_arguments)
                        return True
            source.position = start
        return False


def _as_call(text: str, names: Collection[str]) -> list[Part]:
    fields = json.loads(text)
    name = fields.pop("name", None)
    arguments = fields.pop("arguments" if "arguments" in fields else "parameters", {})
    if isinstance(arguments, str):
        arguments = stored_arguments(arguments)
    known = isinstance(name, str) and name in names
    if not known or not isinstance(arguments, dict) or fields.keys() - {"type", "id"}:
        return []
    return [CallStart(name), CallArguments(to_json(arguments))]
