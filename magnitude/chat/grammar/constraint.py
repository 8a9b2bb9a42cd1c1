"""Holds a reply to its grammar with llguidance, relaxing the schemas that it cannot compile."""

import threading
import time
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from attrs import evolve, frozen
from llguidance import LLMatcher, LLParserLimits, LLTokenizer
from numpy.typing import NDArray

from magnitude.chat.grammar.reply import reply_grammar
from magnitude.chat.grammar.rules import Rules, TooComplexError, for_grammar, guidance_tokenizer
from magnitude.chat.json_schema.keywords import ANY_OBJECT, relaxing
from magnitude.chat.json_schema.types import Schema, types_of
from magnitude.chat.syntax import Expectation
from magnitude.errors import RequestError
from magnitude.utils.log import notice
from magnitude.utils.worker import WorkerError, WorkerProcess

if TYPE_CHECKING:
    from magnitude.checkpoint.tokenizer import Tokenizer

MAX_SECONDS = 5.0
"""The time to compile one grammar, and again to find which of a request's schemas compile."""
MAX_MEMORY = 300_000_000
_LIMITS = LLParserLimits(verbose_errors=False)


class Constraint:
    """One reply's way through its grammar. Once lost it allows all, and validation decides."""

    def __init__(self, matcher: LLMatcher, vocabulary: LLTokenizer, columns: int) -> None:
        self._matcher = matcher
        self._vocabulary = vocabulary
        self._columns = columns

    @property
    def lost(self) -> bool:
        return self._matcher.is_error()

    @property
    def may_end(self) -> bool:
        return self._matcher.is_accepting()

    def mask(self) -> NDArray[np.bool_] | None:
        bits = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        if self.lost:
            return None
        return np.unpackbits(bits, count=self._columns, bitorder="little").view(np.bool_)

    def accept(self, token: int) -> None:
        self._matcher.consume_token(token)

    def accept_text(self, marked: str) -> None:
        self._matcher.consume_tokens(self._vocabulary.greedy_tokenize(for_grammar(marked)))

    def copy(self) -> "Constraint":
        return Constraint(self._matcher.deep_copy(), self._vocabulary, self._columns)

    def allows(self, reply: str) -> bool:
        """Whether the reply could go on with this marked text, and then end."""
        trial = self.copy()
        trial.accept_text(reply)
        return not trial.lost and trial.may_end


@frozen(kw_only=True)
class ReplySchemas:
    """What a request asks of its reply. Its schemas are valid."""

    arguments: Mapping[str, Schema]
    """The arguments' schema for each tool that may be called."""
    answer: Schema | None
    must_call: bool


class Constraints:
    """Compiles and caches one model's grammars. Safe to share between threads."""

    def __init__(
        self,
        tokenizer: "Tokenizer",
        columns: int,
        stops: Collection[int],
        markers: Mapping[int, str],
    ) -> None:
        self._columns = columns
        self._compiler = _Compiler(tokenizer, stops, markers)
        self._matcher = lru_cache(maxsize=16)(self._compiler.matcher)
        # A trial that is cut off raises, so only llguidance's own verdicts are remembered.
        self._trial = lru_cache(maxsize=256)(self._compiler.compiles)

    def warm_up(self) -> None:
        """Does what would keep the first constrained request waiting for a second or more."""
        self._compiler.vocabulary()

    def compile(self, wanted: ReplySchemas, expected: Expectation) -> Constraint:
        for attempt in self._attempts(wanted, expected):
            grammar = _written(expected, attempt)
            on_trial = any(
                s and s != ANY_OBJECT for s in (*attempt.arguments.values(), attempt.answer)
            )
            safe = grammar is not None and (not on_trial or self._compiles(grammar)[0])
            if safe and not (matcher := self._matcher(grammar)).is_error():
                return Constraint(matcher.deep_copy(), self._compiler.vocabulary(), self._columns)
        raise RequestError("there are too many tools to enforce a choice among", "tools")

    def _attempts(self, wanted: ReplySchemas, expected: Expectation) -> Iterator[ReplySchemas]:
        """Everything as asked; then each schema as far as it compiles alone; then the least."""
        least = ANY_OBJECT if wanted.answer and types_of(wanted.answer) == ["object"] else {}
        alone, deadline = evolve(expected, thought=None), time.monotonic() + 2 * MAX_SECONDS

        def relaxed(name: str | None, schema: Schema, on_trial: bool) -> Schema:
            last = least if name is None else ANY_OBJECT
            for step in relaxing(schema, last, self._keywords_compile):
                if step is last or not on_trial:
                    return step
                if time.monotonic() > deadline:
                    break
                only = ReplySchemas(
                    arguments={} if name is None else {name: step},
                    answer=step if name is None else None,
                    must_call=name is not None,
                )
                if (grammar := _written(alone, only)) and self._compiles(grammar)[0]:
                    return step
            return last

        for on_trial in (False, True):
            yield evolve(
                wanted,
                answer=None if wanted.answer is None else relaxed(None, wanted.answer, on_trial),
                arguments={n: relaxed(n, s, on_trial) for n, s in wanted.arguments.items()},
            )
            notice("A grammar cannot enforce all of a schema. The rest is checked afterwards.")
        arguments = dict.fromkeys(wanted.arguments, ANY_OBJECT)
        yield evolve(wanted, arguments=arguments, answer=None if wanted.answer is None else least)

    def _keywords_compile(self, schemas: Sequence[Schema]) -> Sequence[bool]:
        grammars = []
        for schema in schemas:
            rules = Rules()
            grammars.append(rules.text(rules.json(schema)))
        return self._compiles(*grammars)

    def _compiles(self, *grammars: str) -> Sequence[bool]:
        with suppress(WorkerError):
            return self._trial(grammars)
        return [False] * len(grammars)


def _written(expected: Expectation, wanted: ReplySchemas) -> str | None:
    try:
        return reply_grammar(expected, wanted.arguments, wanted.answer, wanted.must_call)
    except TooComplexError:
        return None


class _Compiler:
    def __init__(
        self, tokenizer: "Tokenizer", stops: Collection[int], markers: Mapping[int, str]
    ) -> None:
        self._source = (tokenizer, stops, markers)
        self._trials = WorkerProcess(Path(__file__).with_name("compile_worker.py"), ("llguidance",))
        self._lock = threading.Lock()
        self._vocabulary: LLTokenizer | None = None

    def vocabulary(self) -> LLTokenizer:
        """llguidance's tokenizer, made on first use."""
        with self._lock:
            if self._vocabulary is None:
                self._vocabulary = guidance_tokenizer(*self._source)
            return self._vocabulary

    def compiles(self, grammars: tuple[str, ...]) -> Sequence[bool]:
        return list(self._trials.ask({"grammars": grammars}, MAX_SECONDS, MAX_MEMORY)["compiles"])

    def matcher(self, grammar: str) -> LLMatcher:
        matcher = LLMatcher(self.vocabulary(), grammar, log_level=0, limits=_LIMITS)
        # Some limits are met only once a mask is asked for.
        matcher.compute_bitmask()
        return matcher
