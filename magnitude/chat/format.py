"""A conversation in; its prompt, and the means to steer and read the reply, out."""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import Literal

from attrs import evolve, field, frozen

from magnitude.chat.constraint import Constraints
from magnitude.chat.control import ControlTokens
from magnitude.chat.conversation import Conversation
from magnitude.chat.dialect import Dialect, Turn
from magnitude.chat.encoding import PromptEncoder, shared_length
from magnitude.chat.history import History
from magnitude.chat.length import PIECE, refuse_far_too_long
from magnitude.chat.parser import Expectation, ReplyParser
from magnitude.chat.syntax import SPACE
from magnitude.chat.template import ChatTemplate
from magnitude.engine.request import Constraint
from magnitude.errors import CheckpointError, ContextOverflowError, RequestError
from magnitude.model import LoadedModel


@frozen
class Prompt:
    tokens: Sequence[int]
    boundaries: Sequence[int] = ()
    markers: frozenset[int] = frozenset()
    constraint: Callable[[], Constraint] | None = None
    expected: Expectation = field(factory=Expectation)

    def parser(self) -> ReplyParser:
        return ReplyParser(self.expected)


class ChatFormat:
    """One model's way of writing a conversation.

    Keep it: only its first use is slow. Safe to share between threads.
    """

    def __init__(self, model: LoadedModel) -> None:
        self._model = model
        self._lock = threading.Lock()
        self._writer: _Writer | None = None

    def prepare(self, conversation: Conversation) -> Prompt:
        return self._ready().prepare(conversation)

    def count(self, conversation: Conversation) -> int:
        """The prompt's length, even past the context. Far past it, to one token in thousands."""
        return self._ready().count(conversation)

    def _ready(self) -> "_Writer":
        with self._lock:
            self._writer = self._writer or _Writer(self._model)
            return self._writer


class _Writer:
    def __init__(self, model: LoadedModel) -> None:
        tokenizer = model.tokenizer
        if tokenizer is None:
            raise RequestError(f"{model.name} has no tokenizer: use completions, with token ids")
        if not model.chat_template:
            raise RequestError(
                f"{model.name} has no chat template: use completions (/v1/completions, or "
                "`generate` in Python), or an instruction-tuned model"
            )
        tokens = {"bos_token": tokenizer.bos_token, "eos_token": tokenizer.eos_token}
        named = {name: text for name, text in tokens.items() if text is not None}
        self._tokenizer = tokenizer
        self._context = model.context
        self._dialect = Dialect(ChatTemplate(model.chat_template), model.architecture, named)
        self._control = ControlTokens(tokenizer, model.chat_template, self._dialect.patterns)
        self._encoder = PromptEncoder(self._control)
        self._constraints = Constraints(
            tokenizer, model.vocabulary, model.stop_tokens, self._control.markers
        )

    def count(self, conversation: Conversation) -> int:
        text = History(conversation, self._dialect, self._control).prompt()
        try:
            return len(self._encode(text, [])[0])
        except ContextOverflowError as error:
            return error.tokens

    def prepare(self, conversation: Conversation) -> Prompt:
        history = History(conversation, self._dialect, self._control)
        text = history.prompt()
        expected = self._expect(conversation, history, text)
        places: list[int] = []
        # Boundaries only help the cache, so a template may refuse to show them.
        with suppress(RequestError, CheckpointError):
            places.extend(_places(history, text))
        tokens, counts = self._encode(text, places)
        constraint = None
        if expected.constrained:
            begun = history.begun.content if history.begun else ""
            grammar = self._constraints.compile(conversation, expected, begun)
            constraint, expected = grammar.constraint, evolve(expected, allows=grammar.allows)
        if conversation.tool_choice == "none" or not expected.tools:
            expected = evolve(expected, syntaxes=())
        boundaries = tuple(sorted(set(counts) - {0}))
        return Prompt(tokens, boundaries, self._control.markers, constraint, expected)

    def _encode(self, text: str, places: Sequence[int]) -> tuple[list[int], list[int]]:
        pieces = self._encoder.divide(text)
        if any(len(piece) > PIECE for piece in pieces):
            refuse_far_too_long(self._control.reveal(text), self._tokenizer, self._context)
        return self._encoder.encode(pieces, places)

    def _expect(self, conversation: Conversation, history: History, text: str) -> Expectation:
        offered = {tool.name: tool for tool in conversation.tools}
        names = offered if conversation.callable_tools is None else conversation.callable_tools
        if unknown := [name for name in names if name not in offered]:
            raise RequestError(
                f"tool_choice names an unknown tool: {unknown[0][:80]!r}", "tool_choice"
            )
        tools = {} if conversation.tool_choice == "none" else {n: offered[n] for n in names}
        if conversation.tool_choice == "required" and not tools:
            raise RequestError("tool_choice requires a call, but there is no tool", "tool_choice")
        structured = conversation.answer_schema is not None
        limits_calls = (
            conversation.tool_choice != "auto"
            or len(tools) < len(offered)
            or not conversation.parallel_calls
            or any(tool.strict for tool in tools.values())
        )
        constrained = structured or bool(offered and limits_calls)
        return Expectation(
            thought=self._dialect.thought,
            reasoning=self._reasoning(history, text, constrained),
            syntaxes=self._dialect.syntaxes if offered else (),
            tools=tools,
            parallel=bool(tools) and self._allows_several(conversation),
            constrained=constrained,
            structured=structured,
        )

    def _allows_several(self, conversation: Conversation) -> bool:
        # Made to call a tool, a model that never learned to goes on calling to the token limit.
        untaught = conversation.tool_choice == "required" and self._dialect.native_calls is None
        return conversation.parallel_calls and self._dialect.several_calls and not untaught

    def _reasoning(
        self, history: History, text: str, constrained: bool
    ) -> Literal["open", "possible", "over"]:
        thought, begun, text = self._dialect.thought, history.begun, text.rstrip(SPACE)
        if thought is None or (begun and begun.content):
            return "over"
        if (begun and begun.reasoning) or text.endswith(thought.opening.text.strip(SPACE)):
            return "open"
        # A model may reason though it was told not to. Only a grammar can keep it from that.
        told_not_to = history.thinking_off or text.endswith(thought.closing.text.strip(SPACE))
        return "over" if constrained and told_not_to else "possible"


def _places(history: History, text: str) -> Iterator[int]:
    """Where the system text and tools, the last user message and the last message end."""
    turns = history.turns
    if history.has_preamble:
        yield shared_length(text, history.render([{"role": "user", "content": "\0"}]))
    users = [index for index, turn in enumerate(turns) if turn["role"] == "user"]
    if not users:
        return
    user = users[-1]
    if history.begun or 2 * user < len(turns) - 1:
        yield shared_length(text, history.render(turns[: user + 1], open_reply=False))
    elif user < len(turns) - 1:
        yield from _counted_back(history, text, turns[user:], 1)
    if not history.begun:
        replies = [i for i in range(user, len(turns)) if turns[i]["role"] == "assistant"]
        last = [turns[user], *turns[replies[-1] if replies else user + 1 :]]
        yield from _counted_back(history, text, last, len(last))


def _counted_back(history: History, text: str, last: Sequence[Turn], count: int) -> Iterator[int]:
    """Where `count` of the last turns end. Rendering only those is quicker than rendering all."""
    whole = history.render(last, bare=True)
    rest = whole[shared_length(history.render(last[:count], open_reply=False, bare=True), whole) :]
    if text.endswith(rest):
        yield len(text) - len(rest)
