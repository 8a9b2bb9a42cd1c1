"""Derives the patterns of a model's replies from what its chat template writes.

Known words are rendered as reasoning, answer, names and values. What the template puts between
them is the syntax.
"""

import re
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any

from attrs import evolve

from magnitude.chat.syntax import SPACE, Section, common_prefix_length, to_json
from magnitude.chat.template.dialect import (
    ARGUMENTS,
    ASK,
    IDS,
    KEYS,
    NAMES,
    RESULT,
    TEXT,
    THOUGHT,
    USER,
    VALUES,
    Dialect,
    Turn,
    said,
)
from magnitude.interfaces.architecture import ANY, THINK_TAGS, CallSyntax

_TAG = r"<[^<>\s]+>|\[/?[A-Z][A-Z_]+\]"
_NAMED_CLOSING = re.compile(r"</([\w:|]*think[\w:|]*)>|\[/(THINK)\]")
_NUMBER, _LIST, _MARKUP = 4711, [4711], "a<b"
_ONE, _TWO = (f'{key}"?\\s*[:=]\\s*[\'"]{value}[\'"]' for key, value in ARGUMENTS.items())
_JSON = re.compile(rf'\{{\s*"{_ONE},\s*"{_TWO}\s*\}}')
_PYTHON = re.compile(rf"\({_ONE},\s*{_TWO}\)")
_QUOTED = re.compile(rf"\{{{KEYS[0]}:(.+?){VALUES[0]}\1,{KEYS[1]}:\1{VALUES[1]}\1\}}")


class Derivation:
    def __init__(self, dialect: Dialect, tokens: Collection[str], stops: Collection[str]) -> None:
        """`tokens` are the spellings of the control tokens, and `stops` those that end a reply."""
        self._dialect = dialect
        self._stops = stops
        known = [re.escape(token) for token in sorted(tokens, key=len, reverse=True)]
        self._tag = re.compile("|".join([*known, _TAG]))
        self._unit = re.compile(rf"{self._tag.pattern}|\w+|.", re.DOTALL)

    @cached_property
    def reasoning(self) -> str | None:
        dialect = self._dialect
        shown = [
            ([ASK, dialect.reply(TEXT, reasoning=THOUGHT)], [ASK, dialect.reply(TEXT)], TEXT),
            (dialect.exchange("", 1, reasoning=THOUGHT), dialect.exchange("", 1), NAMES[0]),
        ]
        for turns, plain, following in shown if dialect.reasoning_field else ():
            before, _, rest = self._after_question(turns, thinking=True).partition(THOUGHT)
            closing, found, _ = rest.partition(following)
            if found and (paired := _paired(before, closing)):
                return paired
            # What also stands there without reasoning belongs to the answer or the call.
            theirs = self._suffix(closing, self._generated(plain).partition(following)[0])
            if theirs.strip(SPACE) and closing.removesuffix(theirs).strip(SPACE):
                closing = closing.removesuffix(theirs)
            if found and closing.strip(SPACE) and (opening := self._opening(before, closing)):
                return f"{opening}$text{closing}"
        if not (named := _NAMED_CLOSING.search(dialect.source)):
            return None
        opening = named[0].replace("/", "", 1)
        return THINK_TAGS if named[1] == "think" else f"{opening}$text{named[0]}"

    @cached_property
    def answer(self) -> str | None:
        opening, found, _ = self._written([ASK, said("assistant", TEXT)]).partition(TEXT)
        opening, closing = (part if part.strip(SPACE) else "" for part in (opening, self._end[0]))
        return f"{opening}$text{closing}" if found and (opening or closing) else None

    @cached_property
    def turn_ends(self) -> set[str]:
        """The tags that end a reply with an answer, and one with calls."""
        return {self._end[1], self._call_end[1]} - {""}

    @property
    def answer_end(self) -> str:
        return self._end[1]

    def reply(self, text: str, count: int, arguments: Mapping[str, Any] = ARGUMENTS) -> str:
        """A reply with calls, as the model would write it, without the end of its turn."""
        turns = self._dialect.exchange(text, count, arguments)
        written = self._written(turns[:2])
        if (ending := self._call_end[0]) and ending in written:
            return written[: written.rindex(ending)]
        return written.rstrip(SPACE).removesuffix(self._end[1])

    def calls(self, text: str = "") -> CallSyntax | None:
        """The syntax of calls as they are written after `text`."""
        count = 2 if self._dialect.several_calls else 1
        written = self.reply(text, count)
        if text not in written.partition(VALUES[0])[0]:
            return None
        written = written.partition(text)[2] if text else written
        if text and self._end[1] and self._end[1] in written.partition(NAMES[0])[0]:
            return None  # The template gives the calls a turn of their own.
        with suppress(ValueError):
            for style in (_JSON, _PYTHON, _QUOTED):
                if found := style.search(written):
                    syntax = self._framed(style.sub("$arguments", written).split("$arguments"))
                    quote = found[1] if style is _QUOTED else None
                    return evolve(syntax, quote=quote, pythonic=style is _PYTHON)
            return self._tagged(written)
        return None

    def _framed(self, pieces: Sequence[str], **arguments: str | None) -> CallSyntax:
        """A call syntax, from the text around the arguments of one call or two."""
        first, *between, tail = pieces
        for call_id in IDS:
            first, tail = first.replace(call_id, ANY), tail.replace(call_id, ANY)
            between = [piece.replace(call_id, ANY) for piece in between]
        opening, after_name = _around_name(first, NAMES[0])
        before_name, separator, after = opening.lstrip(SPACE), "", tail.rstrip(SPACE)
        if between:
            (middle,) = between
            middle = _around_name(middle, NAMES[1])[0]
            after = self._prefix(middle, tail).rstrip(SPACE)
            before_name = self._suffix(opening, middle := middle[len(after) :]).lstrip(SPACE)
            separator = middle.removesuffix(before_name)
        return CallSyntax(
            call=f"{before_name}$name{after_name}$arguments{after}",
            group=f"{opening.removesuffix(before_name)}$calls{tail[len(after) :].rstrip(SPACE)}",
            separator=separator,
            **arguments,  # type: ignore[arg-type]
        )

    def _tagged(self, written: str) -> CallSyntax:
        """Arguments that each have their own tags."""
        _, after_key, between, _, rest = _split(written, KEYS[0], VALUES[0], KEYS[1], VALUES[1])
        closing = self._prefix(between, rest)
        before_key = between[len(closing) :]
        pattern = f"{before_key}$key{after_key}$value{closing}"
        filled = (pattern.replace("$key", k).replace("$value", v) for k, v in ARGUMENTS.items())
        for_number, for_list = (
            _split(self.reply("", 1, {KEYS[0]: value}), KEYS[0], to_json(value))[1]
            for value in (_NUMBER, _LIST)
        )
        if for_number != for_list:  # The template names each value's type.
            start, end = self._prefix(for_number, for_list), self._suffix(for_number, for_list)
            for_number = f"{start}{ANY}{end}"
        other = f"{before_key}$key{for_number}$value{closing}"
        _, before_markup, after_markup = _split(
            self.reply("", 1, {KEYS[0]: _MARKUP}), KEYS[0], _MARKUP
        )
        markup = (
            f"{before_key}$key{before_markup}$value{after_markup.partition(closing)[0]}{closing}"
        )
        return self._framed(
            written.split("".join(filled)),
            argument=pattern,
            json_argument=None if other == pattern else other,
            markup_argument=None if markup == pattern else markup,
        )

    def _opening(self, before: str, closing: str) -> str:
        """The end of `before` that is not the header of every reply."""
        prompt = self._prompt(True)
        earlier = self._after_question([ASK, said("assistant", TEXT), said("user", "Next")])
        start = len(self._prefix(before, *filter(None, (prompt, self._prompt(False), earlier))))
        if not before[start:].strip(SPACE) and closing.strip(SPACE) not in prompt[start:]:
            return prompt[start:] if prompt[start:].strip(SPACE) else ""
        if before[start : start + 1].isalnum():
            start = max((tag.start() for tag in self._tag.finditer(before[:start])), default=start)
        return before[start:] if before[start:].strip(SPACE) else ""

    @cached_property
    def _end(self) -> tuple[str, str]:
        """What follows an answer before the tag that ends its turn, and that tag."""
        turns = [ASK, said("assistant", TEXT)]
        last, earlier = (
            self._after_question(each).partition(TEXT)[2].partition("Next")[0]
            for each in (turns, [*turns, said("user", "Next")])
        )
        shared = self._tag.findall(self._prefix(last, earlier))
        candidates = [
            *(tag for tag in shared if tag in self._stops or self._ends_any_turn(tag, shared)),
            *shared[-1:],
            *self._tag.findall(last),
            *self._tag.findall(earlier),
        ]
        if not candidates:
            return "", ""
        tag = candidates[0]
        return (last if tag in last else earlier).partition(tag)[0], tag

    def _ends_any_turn(self, tag: str, after_answer: Sequence[str]) -> bool:
        after_call = self._after_question(self._dialect.exchange("", 1)[:2]).partition(VALUES[1])[2]
        once = after_answer.count(tag) == self._prompt(False).count(tag) == 1
        return once and tag in after_call and not self._closes_call(tag)

    @cached_property
    def _call_end(self) -> tuple[str, str]:
        """All that follows a reply's calls while it is the last, and the tag that ends its turn."""
        turns = self._dialect.exchange("", 1)
        last, earlier = (
            self._after_question(each).partition(VALUES[1])[2].partition(RESULT)[0]
            for each in (turns[:2], turns)
        )
        tags = self._tag.findall(last)
        known = [tag for tag in tags if tag in self._stops or tag == self._end[1]]
        if known or (tags and self._ends_its_turns and not self._closes_call(tags[-1])):
            tag = known[0] if known else tags[-1]
            return last[last.index(tag) :], tag
        following = self._tag.findall(earlier)[len(tags) :]
        return "", "" if self._ends_its_turns else next(iter(following), "")

    def _closes_call(self, tag: str) -> bool:
        two = self._after_question(self._dialect.exchange("", 2)[:2])
        between = two.partition(NAMES[1])[0].partition(VALUES[1])[2]
        return tag[1] == "/" or (self._dialect.several_calls and tag in between)

    @property
    def _ends_its_turns(self) -> bool:
        """Whether a tag ends each turn. Some templates end one only by starting the next."""
        written = self._after_question([ASK, said("assistant", TEXT)]).partition(TEXT)[2]
        return bool(self._tag.search(written))

    def _written(self, turns: Sequence[Turn]) -> str:
        """What the model writes of a reply that has no reasoning."""
        text = self._generated(turns)
        if self.reasoning:
            section = Section(self.reasoning)
            opening, closing = (
                part.text.strip(SPACE) for part in (section.opening, section.closing)
            )
            rest = text.lstrip(SPACE).removeprefix(opening).lstrip(SPACE)
            if rest.startswith(closing):
                return rest.removeprefix(closing).removeprefix(section.closing.trail)
        return text

    def _generated(self, turns: Sequence[Turn]) -> str:
        """What follows the prompt."""
        prompt, text = self._prompt(False), self._after_question(turns)
        shared = len(self._prefix(prompt, text))
        first = self._unit.match(text, shared)
        # A prompt may have more before the reply's header than a finished turn has.
        if first and shared < len(prompt) and self._tag.fullmatch(first[0]):
            shared += len(first[0]) * prompt.endswith(first[0])
        return text[shared:]

    def _prompt(self, thinking: bool) -> str:
        return self._dialect.attempt([ASK], thinking=thinking).partition(USER)[2]

    def _after_question(self, turns: Sequence[Turn], thinking: bool = False) -> str:
        return self._dialect.attempt(turns, open_reply=False, thinking=thinking).partition(USER)[2]

    def _prefix(self, *texts: str) -> str:
        """The prefix that all the texts have, without cutting a tag or a word."""
        return "".join(_shared(*(self._unit.findall(text) for text in texts)))

    def _suffix(self, *texts: str) -> str:
        return "".join(_shared(*(self._unit.findall(text)[::-1] for text in texts))[::-1])


def _shared(*units: list[str]) -> list[str]:
    return min(units)[: common_prefix_length(min(units), max(units))]


def _paired(before: str, after: str) -> str | None:
    """The pattern, if reasoning stands between a tag and its closing form."""
    if not (closing := re.match(rf"\s*({_TAG})\s*", after)) or closing[1][1] != "/":
        return None
    opening = re.search(rf"{re.escape(closing[1].replace('/', '', 1))}\s*$", before)
    return opening and f"{opening[0]}$text{closing[0]}"


def _split(text: str, *words: str) -> list[str]:
    """The text around the words. Raises `ValueError` unless it has them in that order."""
    pieces = []
    for word in words:
        at = text.index(word)
        pieces.append(text[:at])
        text = text[at + len(word) :]
    return [*pieces, text]


def _around_name(text: str, name: str) -> tuple[str, str]:
    """Indexes differ from call to call, as does a name that is written twice."""
    at = text.rindex(name)
    before, after = (
        re.sub(r"\b\d+\b", lambda _: ANY, part.replace(name, ANY))
        for part in (text[:at], text[at + len(name) :])
    )
    return before, after
