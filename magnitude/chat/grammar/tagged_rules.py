"""The grammar of arguments that each have their own tags."""

from magnitude.chat.grammar.bracketed_rules import Bracketed
from magnitude.chat.grammar.rules import ANY_SPACE, SOME_SPACE, literal, loosely
from magnitude.chat.grammar.value_rules import TRACKED_KEYS, Keys, Walk
from magnitude.chat.json_schema.types import Schema, choices_of
from magnitude.chat.syntax import Parameter, to_json


class Tagged(Walk):
    """A string ends only at its closing tag together with what follows that, as for the parser."""

    def arguments(self) -> str:
        return self._rules.rule(" | ".join(map(self._form, self._forms())))

    def _form(self, node: Schema) -> str:
        rules, keys, text = self._rules, Keys(node), self._calls.parameters[0]
        end = rules.fixed(self._calls.after_arguments.text)
        others = keys.others is not False and not keys.members
        if not (keys.members or others):
            return end
        tags = dict.fromkeys(rules.fixed(each.before_key.text) for each in self._calls.parameters)
        tag = rules.rule(" | ".join(tags))
        if others:
            key = rules.terminal('/[^<>"\\n]+/')
            start, after_value = rules.reserve(), rules.reserve()
            ways = self._ways(key, keys.others, start, "", after_value)
            rules.define(start, " | ".join(f"{way} {following}" for way, following in ways))
            rules.define(after_value, f"{tag} {start} | {end}")
            return after_value

        start, after_text, ended, after_value = (rules.reserve() for _ in range(4))
        ended = ended if keys.required else ""
        members, repeated = [], []
        for index, (key, schema) in enumerate(keys.members.items()):
            members += keys.new(
                index, *self._ways(literal(key), schema, after_text, ended, after_value)
            )
            # A string may have quoted this tag, so the parser leaves the call unfinished.
            if index < TRACKED_KEYS:
                repeated.append(f"{self._head(literal(key), text)} %if bit_set({index})")
        rules.define_parametric(start, members)
        rules.define_parametric(after_text, [f"{start}::_", *repeated])
        if ended:
            missing = f"{rules.terminal(SOME_SPACE)}? {tag} {start}::_"
            lacking = f"%if not(is_ones([0:{keys.required}]))"
            rules.define_parametric(ended, [f'"" {keys.if_complete}', f"{missing} {lacking}"])
        more = f"{tag} {start}::_ {keys.if_more(others)}"
        rules.define_parametric(after_value, [more, f"{end} {keys.if_complete}"])
        return f"{after_value}::0x0"

    def _ways(
        self, key: str, schema: object, after_text: str, ended: str, after_value: str
    ) -> list[tuple[str, str]]:
        """Each way to write one argument, from its key on, and the rule that follows it."""
        rules, text, other = self._rules, self._calls.parameters[0], self._calls.parameters[-1]
        nodes = self._alternatives(schema)
        strings = [n for n in nodes if n.get("type") == "string" and not choices_of(n)]
        ways = []
        for limits in dict.fromkeys(map(self._limits, strings)):
            bounded = any({"pattern", "maxLength"} & node.keys() for node in strings)
            if limits and bounded:
                body = f"{limits} & ~(ANY {loosely(text.closing)} ANY)"
                value = rules.terminal(f"({body}) {literal(text.closing.text)}")
                ways.append((f"{self._head(key, text)} {value}", after_value))
                continue
            for following, then in (
                (text.before_key, after_text),
                (self._calls.after_arguments, ended),
            ):
                value = self._string(limits, text, loosely(following))
                ways.append((f"{self._head(key, text)} {value}", then))
        # Where one form serves for every type, free text already spells the other values.
        if text is other and any(not self._limits(node) for node in strings):
            return ways
        for choice in (choice for node in nodes for choice in choices_of(node)):
            parameter = text if isinstance(choice, str) else other
            spelled = choice if isinstance(choice, str) else to_json(choice)
            value = literal(spelled + parameter.closing.text)
            ways.append((f"{self._head(key, parameter)} {value}", after_value))
        if rest := [node for node in nodes if node not in strings and not choices_of(node)]:
            value = Bracketed(rules, self._root, self._calls).value({"anyOf": rest})
            ways.append(
                (f"{self._head(key, other)} {value} {literal(other.closing.text)}", after_value)
            )
        return ways

    def _head(self, key: str, parameter: Parameter) -> str:
        return self._rules.terminal(f"{key} {self._rules.fixed(parameter.after_key.text)}")

    def _string(self, limits: str, parameter: Parameter, following: str) -> str:
        closing = loosely(parameter.closing)
        whole = f"ANY {closing} {ANY_SPACE} {following}"
        if limits:
            lead = literal(parameter.closing.lead)
            too_short = f"(ANY & ~({limits})) {lead and f'{lead}?'}"
            whole = f"({whole}) & ~({too_short} {closing} ANY)"
        return self._rules.shortest(whole)
