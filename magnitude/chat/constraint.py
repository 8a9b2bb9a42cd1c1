"""Holds a reply to its grammar with llguidance, relaxing the schemas that it cannot compile."""

import json
import threading
from collections.abc import Callable, Collection, Iterator, Mapping
from functools import lru_cache
from typing import TYPE_CHECKING, Any

import numpy as np
from attrs import evolve
from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper
from numpy.typing import NDArray

from magnitude.chat.conversation import Conversation
from magnitude.chat.grammar import reply_grammar
from magnitude.chat.parser import Expectation
from magnitude.chat.schema import Schema, listed, plain_json, properties_of, types_of
from magnitude.chat.value_rules import TooComplexError
from magnitude.engine.request import Constraint
from magnitude.errors import RequestError
from magnitude.report import notice

if TYPE_CHECKING:
    from magnitude.checkpoint.tokenizer import Tokenizer

MAX_SCHEMA_CHARACTERS = 200_000
MAX_BOUND = 4096
"""Of lengths and counts. The work for a token can grow with them."""
_BOUNDS = ("minLength", "maxLength", "minItems", "maxItems", "minProperties", "maxProperties")
_STRUCTURE = ("type", "enum", "const", "required", "$ref", "nullable")
_SCHEMA_MAPS = ("properties", "$defs", "definitions")
_SCHEMA_LISTS = ("anyOf", "oneOf", "prefixItems")
_SCHEMAS = ("items", "additionalProperties")
_NOTES = ("description", "title", "default", "examples", "$schema", "$comment")
_OBJECT: Schema = {"type": "object"}
_LIMITS = LLParserLimits(verbose_errors=False)


class Constraints:
    """Of one model. Safe to share between threads."""

    def __init__(
        self, tokenizer: "Tokenizer", columns: int, stops: Collection[int], markers: Collection[int]
    ) -> None:
        self._columns = columns
        self._compiler = _Compiler(tokenizer, stops, markers)
        self._matcher = lru_cache(maxsize=16)(self._compiler.matcher)
        self._compiles = lru_cache(maxsize=128)(self._compiler.compiles)

    def compile(
        self, conversation: Conversation, expected: Expectation, begun: str
    ) -> Callable[[], Constraint]:
        """`begun` is the part of the answer that the prompt already has."""
        must_call = conversation.tool_choice == "required"
        # A schema also fixes the order of keys, which is not worth imposing unasked.
        arguments = {
            name: list(_relaxing(_closed(plain_json(tool.parameters, "tools")), _OBJECT))
            if tool.strict or must_call
            else [_OBJECT]
            for name, tool in expected.tools.items()
        }
        answers: list[Schema] = []
        if conversation.answer_schema is not None and not must_call:
            schema = plain_json(conversation.answer_schema, "response_format")
            answers = list(_relaxing(schema, _OBJECT if types_of(schema) == ["object"] else {}))

        for attempt in self._attempts(expected, arguments, answers):
            grammar = _written(expected, *attempt, must_call)
            if grammar and not (matcher := self._matcher(grammar)).is_error():
                break
        else:
            raise RequestError("there are too many tools to enforce a choice among", "tools")
        if begun and answers:
            matcher = matcher.deep_copy()
            if not matcher.consume_tokens(self._compiler.vocabulary().tokenize_str(begun)):
                raise RequestError("the reply to continue does not fit the schema", "messages")
        return lambda: _Guide(matcher.deep_copy(), self._columns)

    def _attempts(
        self, expected: Expectation, arguments: Mapping[str, list[Schema]], answers: list[Schema]
    ) -> Iterator[tuple[Mapping[str, Schema], Schema | None]]:
        """Everything as asked; then each schema as far as it compiles alone; then the least."""
        yield {name: steps[0] for name, steps in arguments.items()}, next(iter(answers), None)
        notice("a schema is too complex to enforce in full, so a simpler form of it is enforced")
        alone = evolve(expected, thought=None)

        def fits(tools: Mapping[str, Schema], answer: Schema | None) -> bool:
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
        yield dict.fromkeys(arguments, _OBJECT), answers[-1] if answers else None


def _written(
    expected: Expectation, arguments: Mapping[str, Schema], answer: Schema | None, must_call: bool
) -> str | None:
    try:
        return reply_grammar(expected, arguments, answer, must_call)
    except TooComplexError:
        return None


def _closed(parameters: Schema) -> Schema:
    """A tool takes an object, and no argument that it does not name."""
    named = properties_of(parameters)
    unnamed = any(
        not isinstance(k, str) or k not in named for k in listed(parameters.get("required"))
    )
    if unnamed or parameters.keys() & {"$ref", "anyOf", "oneOf", "allOf", "patternProperties"}:
        return {**parameters, **_OBJECT}
    closed = {"additionalProperties": False} if "properties" in parameters or not parameters else {}
    return {**closed, **parameters, **_OBJECT}


def _relaxing(schema: Schema, least: Schema) -> Iterator[Schema]:
    full = _pruned(schema, structure_only=False)
    if len(json.dumps(full)) <= MAX_SCHEMA_CHARACTERS:
        yield full
        yield _pruned(schema, structure_only=True)
    else:
        notice(f"a schema of over {MAX_SCHEMA_CHARACTERS} characters is enforced only as JSON")
    yield least


def _pruned(node: Any, structure_only: bool) -> Any:
    if not isinstance(node, dict):
        return node
    kept = {}
    for key, value in node.items():
        if key in _SCHEMA_MAPS and isinstance(value, dict):
            kept[key] = {name: _pruned(inner, structure_only) for name, inner in value.items()}
        elif isinstance(value, list) and (
            key in _SCHEMA_LISTS or (key == "allOf" and (len(value) == 1 or not structure_only))
        ):
            kept[key] = [_pruned(inner, structure_only) for inner in value]
        elif key in _SCHEMAS and isinstance(value, dict | bool):
            kept[key] = _pruned(value, structure_only)
        elif key in _BOUNDS and not (isinstance(value, int) and 0 <= value <= MAX_BOUND):
            continue
        elif key in _STRUCTURE or not (structure_only or key in _NOTES):
            kept[key] = value
    return kept


class _Compiler:
    def __init__(
        self, tokenizer: "Tokenizer", stops: Collection[int], markers: Collection[int]
    ) -> None:
        self._source = (tokenizer, stops, markers)
        self._lock = threading.Lock()
        self._vocabulary: LLTokenizer | None = None

    def vocabulary(self) -> LLTokenizer:
        """Made on first use: most models are never constrained."""
        with self._lock:
            if self._vocabulary is None:
                described = _Vocabulary(*self._source)
                self._vocabulary = LLTokenizer(
                    TokenizerWrapper(described), eos_token=described.ends
                )
            return self._vocabulary

    def matcher(self, grammar: str) -> LLMatcher:
        matcher = LLMatcher(self.vocabulary(), grammar, log_level=0, limits=_LIMITS)
        # Some limits are met only once a mask is asked for.
        matcher.compute_bitmask()
        return matcher

    def compiles(self, grammar: str) -> bool:
        return not self.matcher(grammar).is_error()


class _Vocabulary:
    """A tokenizer as llguidance wants it. Markers are plain text, as they are to the parser."""

    bos_token_id = None

    def __init__(
        self, tokenizer: "Tokenizer", stops: Collection[int], markers: Collection[int]
    ) -> None:
        self._tokenizer = tokenizer
        self.ends = sorted(token for token in stops if token < tokenizer.size)
        if not self.ends:
            raise RequestError("the model has no token that ends a reply, so none can be enforced")
        self.eos_token_id = self.ends[0]
        self.tokens = [tokenizer.token_bytes(token) for token in range(tokenizer.size)]
        self.special_token_ids = [
            token
            for token in range(tokenizer.size)
            if token in stops or (tokenizer.is_special(token) and token not in markers)
        ]
        self._special = frozenset(self.special_token_ids)
        self._single = {
            data[0]: token
            for token, data in enumerate(self.tokens)
            if len(data) == 1 and token not in self._special
        }

    def __call__(self, data: bytes) -> list[int]:
        """Tokens for text that the grammar forces. They must spell exactly that."""
        text = data.decode(errors="replace")
        # Some tokenizers put a space before a text, so one is also tried after a line break.
        for before, parse_special in (("", True), ("\n", True), ("", False)):
            tokens = self._tokenizer.encode(
                before + text, add_special=False, parse_special=parse_special
            )
            for start in range(3 if before else 1):
                spelled = b"".join(self.tokens[token] for token in tokens[start:])
                if spelled == data and self._special.isdisjoint(tokens[start:]):
                    return tokens[start:]
        return [self._single[byte] for byte in data if byte in self._single]


class _Guide:
    def __init__(self, matcher: LLMatcher, columns: int) -> None:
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
        return np.unpackbits(bits, count=self._columns, bitorder="little").view(np.bool_)

    def accept(self, token: int) -> None:
        if not self._given_up:
            self._matcher.consume_token(token)
