"""JSON schema validation: refuses an invalid schema, and checks finished values against one."""

import json
import pathlib
from collections.abc import Mapping, Sequence
from functools import lru_cache

from attrs import field, frozen

from magnitude.chat.conversation import Answer, CallArguments, CallStart, Conversation, Part
from magnitude.chat.json_schema.keywords import (
    Path,
    contradictions,
    lone_keywords,
    modernized,
    place,
    without,
)
from magnitude.chat.json_schema.types import Schema, plain_json
from magnitude.errors import MagnitudeError, RequestError
from magnitude.utils.worker import WorkerError, WorkerProcess

MAX_SECONDS = 5.0
MAX_MEMORY = 300_000_000


class BreachError(MagnitudeError):
    """A reply broke what its request asked for. Another try may not."""


class Validator:
    """Checks schemas and values in a worker process. Safe to share between threads."""

    def __init__(self) -> None:
        self._worker = WorkerProcess(
            pathlib.Path(__file__).with_name("validation_worker.py"), ("jsonschema_rs",)
        )
        self._faults = lru_cache(maxsize=256)(self._find_faults)

    def valid(self, schema: Schema, what: str, param: str) -> Schema:
        """Raises `RequestError` unless it is. `what` says whose schema it is."""
        schema = modernized(plain_json(schema, param))
        try:
            faults = self._faults(json.dumps(schema))
        except WorkerError as error:
            raise MagnitudeError(f"the schema of {what} could not be checked: {error}") from None
        for path, reason in faults.items():
            raise RequestError(f"the schema of {what} is invalid at {place(path)}: {reason}", param)
        return schema

    def mended(self, schema: Schema, param: str) -> Schema:
        """The schema without its keywords that are at fault."""
        schema = modernized(plain_json(schema, param))
        try:
            faults = self._faults(json.dumps(schema))
        except WorkerError:
            return schema  # Its grammar is tried all the same, and relaxed if it must be.
        return without(schema, faults) if faults else schema

    def check(self, schema: Schema, value: str, what: str) -> None:
        try:
            [fault] = self._ask([schema], value)
        except WorkerError as error:
            raise BreachError(f"{what} could not be checked against its schema: {error}") from None
        if fault:
            raise BreachError(f"{what} does not fit its schema: {fault}")

    def _find_faults(self, text: str) -> Mapping[Path, str]:
        schema = json.loads(text)
        faults = dict(contradictions(schema))
        schema = without(schema, faults)
        if whole := self._ask([schema])[0]:
            keywords = dict(lone_keywords(schema))
            answers = zip(keywords, self._ask([*keywords.values()]), strict=True)
            faults |= {path: fault for path, fault in answers if fault} or {(): whole}
        return faults

    def _ask(self, schemas: Sequence[Schema], value: str | None = None) -> list[str | None]:
        request = {"schemas": schemas, "value": value}
        return list(self._worker.ask(request, MAX_SECONDS, MAX_MEMORY)["faults"])


@frozen(kw_only=True)
class ReplyContract:
    """What a reply must keep to, whether or not its grammar can see to that."""

    validator: Validator
    tools: Mapping[str, Schema] = field(factory=dict)
    """The strict ones."""
    answer: Schema | None = None
    begun: str = ""
    """The part of the answer that the prompt has."""
    must_call: bool = False

    def check(self) -> "ReplyCheck | None":
        """A check for one reply, or None if there is nothing to check."""
        return ReplyCheck(self) if self.tools or self.answer is not None or self.must_call else None


def promise_of(conversation: Conversation, validator: Validator, begun: str) -> ReplyContract:
    """Raises `RequestError` for a schema that is invalid."""
    must_call = conversation.tool_choice == "required"
    strict = {
        tool.name: validator.valid(tool.parameters, f"the tool {tool.name[:80]!r}", "tools")
        for tool in conversation.tools
        if tool.strict
    }
    if (answer := conversation.answer_schema) is not None:
        answer = validator.valid(answer, "the answer", "response_format")
    answer = None if must_call else answer
    return ReplyContract(
        validator=validator, tools=strict, answer=answer, begun=begun, must_call=must_call
    )


class ReplyCheck:
    """Follows one reply. It waits for another process, so keep it off the engine's thread and off
    the event loop."""

    def __init__(self, promise: ReplyContract) -> None:
        self._promise = promise
        self._answer = [promise.begun]
        self._calls: list[tuple[str, list[str]]] = []
        self._checked = 0

    def add(self, parts: Sequence[Part], whole_calls: int, complete: bool) -> None:
        """Raises `BreachError`, so that the parts that would end a wrong value are never sent."""
        promise = self._promise
        for part in parts:
            if isinstance(part, CallStart):
                self._calls.append((part.name, []))
            elif isinstance(part, CallArguments):
                self._calls[-1][1].append(part.text)
            elif isinstance(part, Answer):
                self._answer.append(part.text)
        for name, pieces in self._calls[self._checked : whole_calls]:
            if name in promise.tools:
                what = f"the model's call of {name[:80]!r}"
                promise.validator.check(promise.tools[name], "".join(pieces), what)
        self._checked = whole_calls
        if complete and not self._calls:
            if promise.must_call:
                raise BreachError("the reply ended without the call that tool_choice requires")
            if promise.answer is not None:
                promise.validator.check(promise.answer, "".join(self._answer), "the model's answer")
