"""The grammar of a whole reply: free reasoning, then an answer or calls."""

import re
from collections.abc import Mapping

from magnitude.chat.grammar.arguments import Bracketed, Tagged
from magnitude.chat.grammar.rules import ANY_SPACE, SOME_SPACE, Rules, literal, loosely
from magnitude.chat.json_schema.types import Schema
from magnitude.chat.syntax import SPACE, CallPhrases, Expectation, Phrase, is_tag, phrase

_ANSWER_SPACING = {"whitespace_pattern": r"[ ]|\n[ \t]{0,40}"}


def reply_grammar(
    expected: Expectation, arguments: Mapping[str, Schema], answer: Schema | None, must_call: bool
) -> str:
    """`arguments` has a schema for each tool that may be called."""
    rules, thought = Rules(), expected.thought
    reasoning, not_reasoning = "", "ANY"
    if thought and expected.reasoning == "open":
        reasoning = rules.shortest(f"ANY {loosely(thought.closing)}")
    elif thought and expected.reasoning == "possible":
        opening, closing = loosely(thought.opening), loosely(thought.closing)
        reasoning = rules.shortest(f"{SOME_SPACE}? {opening} ANY {closing}") + "?"
        not_reasoning = f"ANY & ~({ANY_SPACE} {opening} ANY)"
    if answer is None and not must_call:
        ways = _text_or_calls(rules, expected, arguments, not_reasoning)
        return rules.text(f"{reasoning} {rules.rule(' | '.join(ways))}")

    ways = []
    if answer is not None and not must_call:
        frame = expected.answer
        before, after = (frame.opening.text, frame.closing.text) if frame else ("", "")
        before, after = (text and f"{rules.fixed(text.lstrip(SPACE))}?" for text in (before, after))
        ways.append(f"{before} {rules.json(answer, _ANSWER_SPACING)} {after}")
    if arguments:
        calls = expected.syntaxes[0]
        start = calls.start.text.lstrip(SPACE)
        opening = _as_json_lexemes(start) if start.startswith("{") else rules.fixed(start)
        ways.append(f"{opening} {_calls(rules, calls, arguments, expected.parallel)}")
    return rules.text(f"{reasoning} {rules.terminal(SOME_SPACE)}? {rules.rule(' | '.join(ways))}")


def _text_or_calls(
    rules: Rules, expected: Expectation, arguments: Mapping[str, Schema], text: str
) -> list[str]:
    """Any text, until it starts a call."""
    first, later = expected.syntaxes[0], expected.after_text or expected.syntaxes[0]
    starts = []
    if first is not later or not first.tagged:
        starts.append((first, ANY_SPACE, phrase(first.start.text.strip(SPACE))))
    if later.tagged:
        starts.append((later, "ANY", _trigger(later, expected)))
    ways = []
    for calls, before, trigger in starts:
        started = f"{before} {loosely(trigger)}"
        if arguments:
            rest = rules.fixed(calls.start.text.lstrip(SPACE).removeprefix(trigger.text))
            opening = rules.shortest(f"{text} & ({started})")
            ways.append(f"{opening} {rest} {_calls(rules, calls, arguments, expected.parallel)}")
        text += f" & ~({started} ANY)"
    return [f"{rules.terminal(text)}?", *ways]


def _trigger(calls: CallPhrases, expected: Expectation) -> Phrase:
    """As little of a call's start as can mean nothing else."""
    tag = calls.start.words[0]
    sections = filter(None, (expected.thought, expected.answer))
    shared = any(tag in section.opening.words + section.closing.words for section in sections)
    return phrase(tag if is_tag(tag) and not shared else calls.start.text.strip(SPACE))


def _calls(
    rules: Rules, calls: CallPhrases, arguments: Mapping[str, Schema], parallel: bool
) -> str:
    """The rules of a reply's calls, from the first name on."""
    call = rules.rule(
        " | ".join(
            f"{rules.terminal(f'{literal(name)} {rules.fixed(calls.after_name.text)}')} "
            + _arguments(rules, calls, schema)
            for name, schema in arguments.items()
        )
    )
    another = f"({rules.fixed(calls.another.text)} {call})*" if parallel else ""
    return f"{call} {another} {rules.fixed(calls.closing.text)} {rules.terminal(SOME_SPACE)}?"


def _arguments(rules: Rules, calls: CallPhrases, schema: Schema) -> str:
    """A call's arguments, and the text that ends it."""
    if calls.parameters:
        return Tagged(rules, schema, calls).arguments()
    arguments = Bracketed(rules, schema, calls).arguments()
    return f"{arguments} {rules.fixed(calls.after_arguments.text)}"


def _as_json_lexemes(text: str) -> str:
    """The lexer takes the longest match and never goes back, so a call that looks like a JSON
    answer must be cut where the answer would be."""
    return " ".join(literal(piece) for piece in re.findall(r'"[^"]*"|.', text, re.DOTALL))
