"""The grammar of a whole reply: free reasoning, then an answer or calls."""

import re
from collections.abc import Mapping

from magnitude.chat.parser import Expectation
from magnitude.chat.schema import Schema
from magnitude.chat.syntax import SPACE, Calls, Phrase
from magnitude.chat.value_rules import Rules, arguments_rule, literal

_ANY_SPACE = r"/[ \t\r\n]*/"
# Where nothing else is allowed, a model could write white space for ever.
_SOME_SPACE = r"/[ \t\r\n]{0,4}/"
_ANSWER_SPACING = {"whitespace_pattern": r"[ ]|\n[ \t]{0,40}"}


def reply_grammar(
    expected: Expectation, arguments: Mapping[str, Schema], answer: Schema | None, must_call: bool
) -> str:
    """`arguments` has a schema for each tool that may be called."""
    rules, thought = Rules(), expected.thought
    reasoning, not_reasoning = "", "ANY"
    if thought and expected.reasoning == "open":
        reasoning = rules.shortest(f"ANY {_words(thought.closing)}")
    elif thought and expected.reasoning == "possible":
        opening, closing = _words(thought.opening), _words(thought.closing)
        reasoning = rules.shortest(f"{_SOME_SPACE} {opening} ANY {closing}") + "?"
        not_reasoning = f"ANY & ~({_ANY_SPACE} {opening} ANY)"

    ways = []
    free_text = answer is None and not must_call
    if answer is not None and not must_call:
        space = rules.terminal(r"/[ \t\r\n]{1,4}/")
        ways.append(f"{space}? {rules.json(answer, _ANSWER_SPACING)}")
    if expected.syntaxes:
        calls = expected.syntaxes[0]
        trigger = literal(calls.start.words[0]) if calls.tagged else _words(calls.start)
        before = "ANY" if calls.tagged else _ANY_SPACE
        if free_text:
            text = rules.terminal(f"{not_reasoning} & ~({before} {trigger} ANY)")
            ways.append(f"{text}?")
        if arguments:
            start = calls.start.text.lstrip(SPACE)
            rest = literal(start.removeprefix(calls.start.words[0]))
            if free_text:
                opening = rules.shortest(f"{not_reasoning} & ({before} {trigger})")
                opening += f" {rest}" if calls.tagged else ""
            elif calls.tagged:
                opening = f"{rules.terminal(f'{_SOME_SPACE} {trigger}')} {rest}"
            else:
                opening = _as_json_lexemes(start)
            ways.append(f"{opening} {_calls(rules, calls, arguments, expected.parallel)}")
    return rules.text(f"{reasoning} {rules.rule(' | '.join(ways))}")


def _calls(rules: Rules, calls: Calls, arguments: Mapping[str, Schema], parallel: bool) -> str:
    """From the first name on."""
    call = rules.rule(
        " | ".join(
            f"{literal(name + calls.after_name.text)} {arguments_rule(rules, calls, schema)}"
            for name, schema in arguments.items()
        )
    )
    call += f" {literal(calls.after_arguments.text)}"
    another = f"({literal(calls.syntax.separator + calls.before_name.text)} {call})*"
    return f"{call} {another if parallel else ''} {literal(calls.closing.text)}"


def _words(phrase: Phrase) -> str:
    """As the parser reads it."""
    return f" {_ANY_SPACE} ".join(map(literal, phrase.words))


def _as_json_lexemes(text: str) -> str:
    """The lexer takes the longest match and never goes back, so a call that looks like a JSON
    answer must be cut where the answer would be."""
    return " ".join(literal(piece) for piece in re.findall(r'"[^"]*"|.', text, re.DOTALL))
