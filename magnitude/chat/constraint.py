"""Holds a reply to its grammar with llguidance, relaxing the schemas that it cannot compile."""

import threading
import time
from collections.abc import Collection, Iterator, Mapping
from functools import lru_cache
from typing import TYPE_CHECKING

import numpy as np
from attrs import evolve, frozen
from llguidance import LLMatcher, LLParserLimits, LLTokenizer
from numpy.typing import NDArray

from magnitude.chat.conversation import Conversation
from magnitude.chat.grammar import reply_grammar
from magnitude.chat.parser import Expectation
from magnitude.chat.relaxing import ANY_OBJECT, closed, relaxing
from magnitude.chat.schema import Schema, plain_json, types_of
from magnitude.chat.value_rules import TooComplexError
from magnitude.chat.vocabulary import guidance_tokenizer
from magnitude.chat.worker import Worker
from magnitude.engine.request import Constraint
from magnitude.errors import RequestError
from magnitude.report import notice

if TYPE_CHECKING:
    from magnitude.checkpoint.tokenizer import Tokenizer

MAX_SECONDS = 5.0
"""For compiling one grammar, and again for finding which of a request's schemas compile."""
MAX_MEMORY = 300_000_000
_LIMITS = LLParserLimits(verbose_errors=False)


@frozen
class Grammar:
    """Compiled, and at the start of a reply."""

    _matcher: LLMatcher
    _vocabulary: LLTokenizer
    _columns: int
    _markers: Collection[int]

    def constraint(self) -> Constraint:
        return _Guide(self._matcher.deep_copy(), self._columns, self._markers)

    def allows(self, reply: str) -> bool:
        matcher = self._matcher.deep_copy()
        return (
            matcher.consume_tokens(self._vocabulary.tokenize_str(reply)) and matcher.is_accepting()
        )


class Constraints:
    """Of one model. Safe to share between threads."""

    def __init__(
        self, tokenizer: "Tokenizer", columns: int, stops: Collection[int], markers: Collection[int]
    ) -> None:
        self._columns = columns
        self._markers = markers
        self._compiler = _Compiler(tokenizer, stops, markers)
        self._matcher = lru_cache(maxsize=16)(self._compiler.matcher)
        self._compiles = lru_cache(maxsize=64)(self._compiler.compiles)

    def compile(self, conversation: Conversation, expected: Expectation, begun: str) -> Grammar:
        """`begun` is the part of the answer that the prompt already has."""
        must_call = conversation.tool_choice == "required"
        # A schema also fixes the order of keys, which is not worth imposing unasked.
        arguments = {
            name: list(relaxing(closed(plain_json(tool.parameters, "tools")), ANY_OBJECT))
            if tool.strict or must_call
            else [ANY_OBJECT]
            for name, tool in expected.tools.items()
        }
        answers: list[Schema] = []
        if conversation.answer_schema is not None and not must_call:
            schema = plain_json(conversation.answer_schema, "response_format")
            answers = list(relaxing(schema, ANY_OBJECT if types_of(schema) == ["object"] else {}))

        for tools, answer in self._attempts(expected, arguments, answers):
            grammar = _written(expected, tools, answer, must_call)
            on_trial = any(s and s != ANY_OBJECT for s in (*tools.values(), answer))
            safe = grammar is not None and (not on_trial or self._compiles(grammar))
            if safe and not (matcher := self._matcher(grammar)).is_error():
                break
        else:
            raise RequestError("there are too many tools to enforce a choice among", "tools")
        if begun and answers:
            matcher = matcher.deep_copy()
            if not matcher.consume_tokens(self._compiler.vocabulary().tokenize_str(begun)):
                raise RequestError("the reply to continue does not fit the schema", "messages")
        return Grammar(matcher, self._compiler.vocabulary(), self._columns, self._markers)

    def _attempts(
        self, expected: Expectation, arguments: Mapping[str, list[Schema]], answers: list[Schema]
    ) -> Iterator[tuple[Mapping[str, Schema], Schema | None]]:
        """Everything as asked; then each schema as far as it compiles alone; then the least."""
        yield {name: steps[0] for name, steps in arguments.items()}, next(iter(answers), None)
        notice("a schema is too complex to enforce in full, so a simpler form of it is enforced")
        alone, deadline = evolve(expected, thought=None), time.monotonic() + MAX_SECONDS

        def fits(tools: Mapping[str, Schema], answer: Schema | None) -> bool:
            if time.monotonic() > deadline:
                return False
            grammar = _written(alone, tools, answer, must_call=answer is None)
            return grammar is not None and self._compiles(grammar)

        answer = next((step for step in answers if step is answers[-1] or fits({}, step)), None)
        yield (
            {
                name: next((step for step in steps[:-1] if fits({name: step}, None)), steps[-1])
                for name, steps in arguments.items()
            },
            answer,
        )
        yield dict.fromkeys(arguments, ANY_OBJECT), answers[-1] if answers else None


def _written(
    expected: Expectation, arguments: Mapping[str, Schema], answer: Schema | None, must_call: bool
) -> str | None:
    try:
        return reply_grammar(expected, arguments, answer, must_call)
    except TooComplexError:
        return None


class _Compiler:
    def __init__(
        self, tokenizer: "Tokenizer", stops: Collection[int], markers: Collection[int]
    ) -> None:
        self._source = (tokenizer, stops, markers)
        self._trials = Worker("grammar_trial.py", ("llguidance",))
        self._lock = threading.Lock()
        self._vocabulary: LLTokenizer | None = None

    def vocabulary(self) -> LLTokenizer:
        """Made on first use: most models are never constrained."""
        with self._lock:
            if self._vocabulary is None:
                self._vocabulary = guidance_tokenizer(*self._source)
            return self._vocabulary

    def compiles(self, grammar: str) -> bool:
        return "broken" not in self._trials.ask({"grammar": grammar}, MAX_SECONDS, MAX_MEMORY)

    def matcher(self, grammar: str) -> LLMatcher:
        matcher = LLMatcher(self.vocabulary(), grammar, log_level=0, limits=_LIMITS)
        # Some limits are met only once a mask is asked for.
        matcher.compute_bitmask()
        return matcher


class _Guide:
    def __init__(self, matcher: LLMatcher, columns: int, markers: Collection[int]) -> None:
        self._markers = markers
        self._matcher = matcher
        self._columns = columns
        self._given_up = False

    def mask(self) -> NDArray[np.bool_] | None:
        if self._given_up:
            return None
        bits = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        if self._matcher.is_error():
            notice("a schema became too complex to enforce, so the rest of one reply is free")
            self._given_up = True
            return None
        mask = np.unpackbits(bits, count=self._columns, bitorder="little").view(np.bool_)
        # Where two tags share a long start, llguidance would force that start to be spelled out.
        for token in self._markers:
            if token < len(mask) and not mask[token]:
                mask[token] = self._matcher.validate_tokens([token])
        return mask

    def accept(self, token: int) -> None:
        if not self._given_up:
            self._matcher.consume_token(token)
