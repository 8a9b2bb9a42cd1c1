"""Our prompt is transformers', or else transformers' for a conversation that is rewritten by the
rules of docs/chat.md. Most of those apply only where transformers' own prompt loses something."""

import json
import re
from contextlib import suppress
from itertools import combinations, groupby

import jinja2
import pytest

from magnitude.errors import MagnitudeError
from tests.chat.families import TEXT, call, conversation, tool, turn
from tests.chat.published import NAMES, NO_CHAT, chat_of, source_of, their_text, tokenizers_of
from tests.support.edits import by_default

DESCRIBED = TEXT | {"description": "Some text."}
TOOLS = [
    tool("read", {"path": DESCRIBED, "lines": {"type": "integer", "description": "N."}}, ["path"]),
    tool("edit", {"path": DESCRIBED, "text": DESCRIBED}),
]
SYSTEM, ASK, AGAIN = turn("system", "W0"), turn("user", "W1"), turn("user", "W9")
READ = call("read", {"path": "W3"}, "call00001")
EDIT = call("edit", {"path": "W4", "text": 'x = "é"\n'}, "call00002")
RESULTS = [turn("tool", f"W{4 + n}", tool_call_id=f"call0000{n}") for n in (1, 2)]
CASES = {
    "plain": ([ASK], None),
    "system": ([SYSTEM, ASK, turn("assistant", "W2"), AGAIN], None),
    "late system": ([ASK, turn("assistant", "W2"), turn("system", "W7"), AGAIN], None),
    "reasoning": ([ASK, turn("assistant", "W2", reasoning_content="Hm."), AGAIN], None),
    "reasoning in the text": (
        [ASK, turn("assistant", "<think>\nHm.\n</think>\n\nW2"), AGAIN],
        None,
    ),
    "tools": ([SYSTEM, ASK], TOOLS),
    "call": ([SYSTEM, ASK, turn("assistant", "", tool_calls=[READ]), RESULTS[0]], TOOLS),
    "text and call": ([SYSTEM, ASK, turn("assistant", "W2", tool_calls=[READ]), RESULTS[0]], TOOLS),
    "two calls": ([SYSTEM, ASK, turn("assistant", "", tool_calls=[READ, EDIT]), *RESULTS], TOOLS),
}
GENERIC_CALL = '<tool_call>\n{{"name": "{}", "arguments": {}}}\n</tool_call>'
HOW_TO_CALL = (
    "write this and wait for its result:\n"
    + GENERIC_CALL.format("TOOL_NAME", '{"ARGUMENT": "VALUE"}')
    + "\nIf you need no tool, just answer."
)


def each(messages, rewrite):
    return [new for message in messages for new in rewrite(message)]


def with_system_text(messages, text):
    return [messages[0] | {"content": f"{messages[0]['content']}\n\n{text}"}, *messages[1:]]


def tools_in_the_system_text(messages, tools, ours):
    if not (tools and (text := re.search(r"You can use these tools.*just answer\.", ours, re.S))):
        return messages, tools
    assert all(json.dumps(each["function"]) in text[0] for each in tools)
    return with_system_text(messages, text[0]), None


def how_to_call_in_the_system_text(messages, tools, _):
    return with_system_text(messages, f"To use a tool, {HOW_TO_CALL}") if tools else messages, tools


def calls_in_the_text(messages, tools, _):
    def rewrite(message):
        functions = [each["function"] for each in message.get("tool_calls", ())]
        written = [
            GENERIC_CALL.format(f["name"], json.dumps(f["arguments"], ensure_ascii=False))
            for f in functions
        ]
        text = "\n".join(filter(None, [message["content"], *written]))
        return [turn("assistant", text) if written else message]

    return each(messages, rewrite), tools


def results_as_user_text(messages, tools, _):
    rewritten = []
    for is_result, group in groupby(messages, lambda message: message["role"] == "tool"):
        run = list(group)
        texts = (f"Tool result:\n{message['content']}" for message in run)
        rewritten += [turn("user", "\n".join(texts))] if is_result else run
    return rewritten, tools


def a_turn_for_the_text(messages, tools, _):
    def rewrite(m):
        both = m["content"] and "tool_calls" in m
        return [turn("assistant", m["content"]), m | {"content": ""}] if both else [m]

    return each(messages, rewrite), tools


def a_turn_for_each_call(messages, tools, _):
    if len(calls := messages[-3:][0].get("tool_calls", ())) < 2:
        return messages, tools
    turns = [turn("assistant", "", tool_calls=[each]) for each in calls]
    return [*messages[:-3], turns[0], messages[-2], turns[1], messages[-1]], tools


def late_system_as_user_text(messages, tools, _):
    later = each(messages[1:], lambda m: [m | {"role": "user"} if m["role"] == "system" else m])
    return [messages[0], *later], tools


def first_system_as_user_text(messages, tools, _):
    return [messages[0] | {"role": "user"}, *messages[1:]], tools


def neighbours_joined(messages, tools, _):
    runs = [list(run) for _, run in groupby(messages, lambda message: message["role"])]
    joined = [
        [run[-1] | {"content": "\n\n".join(filter(None, (m["content"] for m in run)))}]
        if run[0]["role"] != "tool" and len(run) > 1
        else run
        for run in runs
    ]
    return [message for run in joined for message in run], tools


def empty_fields_filled(messages, tools, _):
    return each(
        messages, lambda m: [{"reasoning_content": ""} | m if m["role"] == "assistant" else m]
    ), tools


def null_for_no_text(messages, tools, _):
    return each(messages, lambda m: [m | {"content": m["content"] or None}]), tools


def reasoning_where_it_is_read(messages, tools, ours):
    def rewrite(message):
        if "reasoning_content" not in message:
            return [message]
        if "[THINK]Hm." in ours:
            blocks = [{"type": "thinking", "thinking": "Hm."}, {"type": "text", "text": "W2"}]
            return [turn("assistant", blocks)]
        written = re.search(r"<think(ing)?>\s*Hm\.\s*</think(ing)?>\s*", ours)
        return [turn("assistant", written[0] + "W2") if written else message]

    return each(messages, rewrite), tools


def reasoning_apart(messages, tools, ours):
    def rewrite(message):
        if not str(message["content"]).startswith("<think>"):
            return [message]
        return [turn("assistant", "W2", reasoning_content="Hm.", thinking="Hm.")]

    return each(messages, rewrite), tools


FOR_A_LOSS = [
    tools_in_the_system_text,
    calls_in_the_text,
    results_as_user_text,
    a_turn_for_the_text,
    a_turn_for_each_call,
    late_system_as_user_text,
    first_system_as_user_text,
    neighbours_joined,
    empty_fields_filled,
]
ANYWHERE = [
    how_to_call_in_the_system_text,
    null_for_no_text,
    reasoning_where_it_is_read,
    reasoning_apart,
]
TEXT_PUT_BEFORE_CALLS = {
    "google-gemma-4-31B-it": "<|tool_call>call:",
    "Mistral-Small-3.2-24B-Instruct-2506": "[TOOL_CALLS]",
    "mistralai-Mistral-Nemo-Instruct-2407": "[TOOL_CALLS]",
}
BEYOND_TRANSFORMERS = {
    *("Kimi-K2-Instruct", "Kimi-K2-Thinking"),  # They append to a list.
    "llama-cpp-deepseek-r1",  # It makes JSON of a generator.
    # They write a call only beside a text that is null, and transformers leaves such a field out.
    *("deepseek-ai-DeepSeek-R1-Distill-Llama-8B", "deepseek-ai-DeepSeek-R1-Distill-Qwen-32B"),
}
UNREADABLE = {"MiniMax-M3", "meetkai-functionary-medium-v3.2"}
"""They write calls that no pattern describes, so the generic format replaces their own."""


def attempt(name, messages, tools):
    with suppress(jinja2.TemplateError, TypeError):
        return their_text(name, messages, tools)


def is_whole(text, messages, tools):
    said = re.findall(r"W\d", json.dumps(messages))
    shown = re.findall(r"W\d", text or "")
    return shown == said and (not tools or "Does edit." in text)


@pytest.mark.parametrize("name", by_default(sorted(NAMES)[::3], NAMES))
def test_every_difference_from_transformers_is_a_documented_rule(name):
    if name in NO_CHAT:
        # It is for speech or translation, or needs variables of its own.
        with pytest.raises(MagnitudeError):
            chat_of(name).render(conversation([ASK]))
        return
    for case, (messages, tools) in CASES.items():
        if not tools and name.endswith("tool_use") and attempt(name, [ASK], None) is None:
            continue  # A checkpoint has another template for these.
        ours, theirs = (
            chat_of(name).render(conversation(messages, tools)),
            attempt(name, messages, tools),
        )
        assert sorted(set(re.findall(r"W\d", ours))) == sorted(
            set(re.findall(r"W\d", json.dumps(messages)))
        )
        assert not tools or "Does edit." in ours
        if case == "text and call" and (start := TEXT_PUT_BEFORE_CALLS.get(name)):
            silent = chat_of(name).render(conversation(*CASES["call"]))
            assert ours == silent.replace(start, f"W2{start}")
            continue
        if ours == theirs:
            continue
        lost = not is_whole(theirs, messages, tools) or name in UNREADABLE
        rules = [*(FOR_A_LOSS if lost else ()), *ANYWHERE]
        rules = [
            r for r in rules if r(messages, tools, ours) != (messages, tools) or r in FOR_A_LOSS
        ]
        rendered = (
            attempt(name, *rewritten(messages, tools, ours, chosen))
            for count in range(1, 6)
            for chosen in combinations(rules, count)
        )
        if tools and name in BEYOND_TRANSFORMERS:
            continue
        assert ours in rendered, f"{case}:\n{ours}\n{theirs}"


def rewritten(messages, tools, ours, rules):
    for rule in rules:
        messages, tools = rule(messages, tools, ours)
    return messages, tools


@pytest.mark.parametrize("name", NAMES[::6])
def test_the_text_has_the_ids_of_transformers(name):
    for messages, tools in (CASES["system"], CASES["call"]):
        with suppress(MagnitudeError):
            asked, theirs = conversation(messages, tools), tokenizers_of(source_of(name))[0]
            ids = theirs.encode(chat_of(name).render(asked), add_special_tokens=False)
            assert chat_of(name).prepare(asked).tokens.tolist() == ids


EITHER_FIELD = [{"type": "object", "properties": {key: TEXT}} for key in ("way", "second_way")]
AGENTS_SCHEMA = {
    "type": "object",
    "properties": {
        "file": {"$ref": "#/$defs/File"},
        "mode": {"anyOf": [{"enum": ["fastest", "safest"], "type": "string"}, {"type": "null"}]},
        "either": {"anyOf": [{"const": "automatic"}, {"type": "integer"}], "description": "Which."},
        "level": {"type": "integer", "enum": [777, 888]},
        "kinds": {"type": "array", "items": {"enum": ["oddest", "evenest"]}},
        "maybe": {"type": ["string", "null"]},
        "extra": {"type": "object"},
        "list": {"type": "array"},
        "anything": {},
    },
    "$defs": {
        "File": {
            "type": "object",
            "properties": {"filename": TEXT, "parent": {"$ref": "#/$defs/File"}},
            "required": ["filename"],
        }
    },
}


@pytest.mark.full
@pytest.mark.parametrize("name", sorted(set(NAMES) - NO_CHAT))
def test_tools_as_agents_write_them_are_shown_with_their_fields_and_choices(name):
    tools = [
        {"type": "function", "function": {"name": "open", "parameters": AGENTS_SCHEMA}},
        {"type": "function", "function": {"name": "nothing"}},
        {"type": "function", "function": {"name": "pick", "parameters": {"anyOf": EITHER_FIELD}}},
    ]
    reply = turn("assistant", None, tool_calls=[call("nothing", "{}", "call_0123456789abcdef")])
    messages = [ASK, reply, turn("tool", "W5", tool_call_id="call_0123456789abcdef")]
    text = chat_of(name).render(conversation(messages, tools))
    words = ["W5", "anything", "filename", "safest", "automatic", "888", "evenest", "second_way"]
    assert [word for word in words if word not in text] == []
