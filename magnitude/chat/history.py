"""Arranges any conversation into messages that one template accepts, and renders them."""

import re
import secrets
from collections.abc import Iterator, Mapping, Sequence
from itertools import groupby, takewhile
from typing import Any

from attrs import evolve

from magnitude.chat.arguments import stored_arguments
from magnitude.chat.control import ControlTokens
from magnitude.chat.conversation import Conversation, Message, Tool
from magnitude.chat.dialect import Dialect, Turn
from magnitude.chat.pairing import pair
from magnitude.chat.schema import plain_json, properties_of
from magnitude.chat.syntax import SPACE, to_json
from magnitude.errors import CheckpointError, RequestError

# Digits survive whatever a template does to text.
_MARK = f"8{secrets.randbelow(10**20):020d}"
_INDEX_DIGITS = 7
_SWITCHES = ("enable_thinking", "thinking")


class History:
    """Its text is hidden from the tokenizer's control tokens: see `control.py`."""

    def __init__(
        self, conversation: Conversation, dialect: Dialect, control: ControlTokens
    ) -> None:
        self._dialect = dialect
        self._control = control
        self._texts_before_calls: list[str] = []
        self._options = self._read_options(conversation)
        self.thinking_off = any(self._options.get(name) is False for name in _SWITCHES)
        self.tools = [self._definition(tool) for tool in conversation.tools]
        messages = [self._with_reasoning_apart(message) for message in conversation.messages]
        self.begun = self._take_begun(messages) if conversation.continues_reply else None
        """The start of the reply, if the conversation gives one."""

        leading = list(takewhile(lambda message: message.role == "system", messages))
        system = [control.hide(message.content) for message in leading if message.content]
        self.has_preamble = bool(system or self.tools)
        if self.tools and not dialect.lists_tools:
            system.append(self._describe_tools())
            self.tools = []
        self._system = "\n\n".join(system) if system or leading else None
        self.turns = list(self._arrange(self._with_question(messages[len(leading) :])))
        """Those after the system text."""

    def prompt(self) -> str:
        thought, begun = self._dialect.thought, self.begun
        if begun and begun.content:
            last = self._turn(begun)
            last["content"] += _MARK
            text, found, _ = self.render([*self.turns, last], open_reply=False).partition(_MARK)
            if not found:
                raise RequestError("the chat template cannot continue a reply", "messages")
            return text
        text = self.render(self.turns)
        if begun and begun.reasoning and thought:
            opened = text.rstrip(SPACE).endswith(thought.opening.text.strip(SPACE))
            text += ("" if opened else thought.opening.text) + self._control.hide(begun.reasoning)
        return text

    def render(self, turns: Sequence[Turn], *, open_reply: bool = True, bare: bool = False) -> str:
        """`bare` leaves out the system text and the tools."""
        dialect, tools, turns = self._dialect, [] if bare else self.tools, list(turns)
        if self._system is not None and not bare:
            turns.insert(0, _said("system" if dialect.first_system else "user", self._system))
        if _breaks_alternation(turns) and dialect.must_alternate:
            turns = _alternating(turns)
        try:
            text = dialect.render(turns, tools, self._options, open_reply=open_reply)
        except CheckpointError as error:
            # The fault is the model's only if its template fails on anything.
            dialect.render([_said("user", "Hello")])
            raise RequestError(f"on this request, {error}") from None
        return self._put_texts_before_calls(text) if self._texts_before_calls else text

    def _read_options(self, conversation: Conversation) -> dict[str, Any]:
        given = plain_json(conversation.template_options, "chat_template_kwargs")
        options: dict[str, Any] = self._control.hide_json(given)
        thinking, effort = conversation.thinking, conversation.effort
        if thinking is None and effort:
            thinking = effort != "none"
        thinking = next((options[name] for name in _SWITCHES if name in options), thinking)
        if thinking is not None:
            options = dict.fromkeys(_SWITCHES, thinking) | options
        if effort and (level := self._dialect.nearest_effort(effort)):
            options.setdefault("reasoning_effort", level)
        return options

    def _definition(self, tool: Tool) -> Mapping[str, Any]:
        function: dict[str, Any] = {"name": self._control.hide_name(tool.name)}
        if tool.description:
            function["description"] = self._control.hide(tool.description)
        parameters = plain_json(tool.parameters, "tools") or {"type": "object", "properties": {}}
        function["parameters"] = self._control.hide_json(parameters)
        self._make_showable(function["parameters"])
        return {"type": "function", "function": function}

    def _make_showable(self, schema: Any) -> None:
        """For templates that read a schema themselves, and mistake parameters for its keywords."""
        if not isinstance(schema, dict):
            return
        if schema.get("type") == "object" and schema.get("required") is True:
            del schema["required"]
        if properties := properties_of(schema):
            schema["properties"] = {
                self._control.disguise(name) if self._dialect.omits_parameter(name) else name: inner
                for name, inner in properties.items()
            }
        for inner in (*properties.values(), schema.get("items")):
            self._make_showable(inner)

    def _describe_tools(self) -> str:
        listed = "\n".join(to_json(tool["function"]) for tool in self.tools)
        example = self._dialect.syntaxes[0].write([("TOOL_NAME", {"ARGUMENT": "VALUE"})])
        return (
            f"You can use these tools, whose parameters are JSON schemas:\n{listed}\n\n"
            f"To use one, write this and wait for its result:\n{example}\n"
            "If you need no tool, just answer."
        )

    def _with_reasoning_apart(self, message: Message) -> Message:
        """Some clients send reasoning back at the start of the text, in the model's own tags."""
        thought = self._dialect.thought
        if not thought or message.role != "assistant" or message.reasoning:
            return message
        opening, closing = thought.opening, thought.closing
        before, _, rest = message.content.partition(opening.text.strip(SPACE))
        reasoning, closed, answer = rest.partition(closing.text.strip(SPACE))
        if before.strip(SPACE) or not closed:
            return message
        reasoning = reasoning.removeprefix(opening.trail).removesuffix(closing.lead)
        return evolve(message, reasoning=reasoning, content=answer.removeprefix(closing.trail))

    def _take_begun(self, messages: list[Message]) -> Message:
        if not messages or messages[-1].role != "assistant" or messages[-1].tool_calls:
            raise RequestError(
                "only a last message from the assistant, without tool calls, can be continued",
                "messages",
            )
        return messages.pop()

    def _with_question(self, messages: Sequence[Message]) -> Sequence[Message]:
        """An agent that shortens its history can drop the user's turns."""
        unasked = all(message.role != "user" for message in messages)
        if (messages and messages[0].tool_calls) or (unasked and self._dialect.needs_user):
            return [Message("user"), *messages]
        return messages

    def _arrange(self, messages: Sequence[Message]) -> Iterator[Turn]:
        at = 0
        while at < len(messages):
            message, at = messages[at], at + 1
            if message.role == "assistant" and message.tool_calls:
                start = at
                while at < len(messages) and messages[at].role in ("tool", "system"):
                    at += 1
                yield from self._exchange(message, messages[start:at])
            elif message.role == "tool":
                yield _said("user", _as_user_text(self._control.hide(message.content)))
            elif message.role != "system":
                yield self._turn(message)
            elif message.content:
                role = "system" if self._dialect.late_system else "user"
                yield _said(role, self._control.hide(message.content))

    def _exchange(self, reply: Message, following: Sequence[Message]) -> list[Turn]:
        """A reply that calls tools, their results, and the system messages among those."""
        dialect, control, turn = self._dialect, self._control, self._turn(reply)
        asked, answers = pair(reply.tool_calls, [m for m in following if m.role == "tool"])
        calls: list[Turn] = [
            {
                "id": control.hide_name(call.id),
                "type": "function",
                "function": {
                    "name": control.hide_name(call.name),
                    "arguments": control.hide_json(stored_arguments(call.arguments)),
                },
            }
            for call in asked
        ]
        results = [self._turn(message) for message in answers]
        notes = list(self._arrange([message for message in following if message.role != "tool"]))

        if dialect.native_calls is None:
            syntax = dialect.syntaxes[0]
            written = [(call["function"]["name"], call["function"]["arguments"]) for call in calls]
            turn["content"] += (syntax.start.lead if reply.content else "") + syntax.write(written)
            text = "\n".join(_as_user_text(result["content"]) for result in results)
            return [turn, *([_said("user", text)] if results else []), *notes]
        if results and notes and not dialect.late_system:
            # As a turn of its own it would start a new task, and templates then drop the reasoning
            # of every reply since the last one, which changes a long part of the prompt.
            results[-1]["content"] += "".join(f"\n\n{note['content']}" for note in notes)
            notes = []
        if reply.content and dialect.moves_text_after_results:
            index = len(self._texts_before_calls)
            self._texts_before_calls.append(turn["content"])
            turn["content"], first = "", calls[0]["function"]
            first["name"] = f"{_MARK}{index:0{_INDEX_DIGITS}d}{first['name']}"
        turns = []
        if reply.content and dialect.drops_text_beside_calls:
            turns, turn = [turn], _said("assistant", "")
        if len(calls) == 1 or dialect.several_calls:
            return [*turns, turn | {"tool_calls": calls}, *results, *notes]
        for index, call in enumerate(calls):
            turns.append((_said("assistant", "") if index else turn) | {"tool_calls": [call]})
            turns += results[index : index + 1]
        return [*turns, *results[len(calls) :], *notes]

    def _put_texts_before_calls(self, text: str) -> str:
        """Where the model wrote them. After the results they would end its turn too early."""
        start = self._dialect.syntaxes[0].start.text
        return re.sub(
            f"({re.escape(start)})?{_MARK}([0-9]{{{_INDEX_DIGITS}}})",
            lambda found: self._texts_before_calls[int(found[2])] + start if found[1] else "",
            text,
        )

    def _turn(self, message: Message) -> Turn:
        turn = _said(message.role, self._control.hide(message.content))
        if message.reasoning:
            turn["reasoning_content"] = self._control.hide(message.reasoning)
        for key, name in (("name", message.name), ("tool_call_id", message.call_id)):
            if name is not None:
                turn[key] = self._control.hide_name(name)
        return turn


def _said(role: str, content: str) -> Turn:
    return {"role": role, "content": content}


def _as_user_text(result: str) -> str:
    return f"Tool result:\n{result}"


def _breaks_alternation(turns: Sequence[Turn]) -> bool:
    roles = [turn["role"] for turn in turns if turn["role"] != "system"]
    return any((role == "assistant") != bool(index % 2) for index, role in enumerate(roles))


def _alternating(turns: Sequence[Turn]) -> list[Turn]:
    joined: list[Turn] = []
    for role, group in groupby(turns, lambda turn: turn["role"]):
        run = list(group)
        if role == "assistant" and all(turn["role"] == "system" for turn in joined):
            joined.append(_said("user", ""))
        if role != "tool":
            run = [run[-1] | {"content": "\n\n".join(turn["content"] for turn in run)}]
        joined += run
    return joined
