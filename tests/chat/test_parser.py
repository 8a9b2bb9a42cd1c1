"""`read` also checks that every way of streaming a reply gives the same parts."""

import json
import random

import pytest

from magnitude.chat.conversation import Answer, CallArguments, CallStart, Reasoning
from magnitude.chat.parsing.parser import ReplyParser
from tests.chat.families import (
    ASK,
    ONE_OF_EACH_SYNTAX,
    TEXT,
    TOOLS,
    WITH_TOOLS,
    as_written,
    guide_of,
    marked,
    parse,
    prepare,
    read,
    tool,
    widened,
)

QUOTE = '<|"|>'
EDIT = {"path": "a b.py", "text": '  x = "é\\n"\n', "options": {"n": [1, 2.5, None], "m": {}}}


def answering(name, tools=TOOLS, **fields):
    return prepare(name, ASK, tools, thinking=False, **fields)


def tagged(name, **arguments):
    body = "".join(f"<parameter={key}>\n{text}\n</parameter>\n" for key, text in arguments.items())
    return f"<tool_call>\n<function={name}>\n{body}</function>\n</tool_call>"


def hermes(body):
    return f"<tool_call>\n{body}\n</tool_call>"


@pytest.mark.parametrize("name", WITH_TOOLS)
def test_calls_are_read_as_each_template_writes_them(name):
    calls = [("edit", EDIT), ("read", {"path": "", "lines": 3}), ("edit", {})]
    calls = calls[:1] if name == "Llama-3.1" else calls
    text = "" if name == "Llama-3.1" or "gemma" in name else "Let me see."
    assert read(answering(name), as_written(name, calls, text)) == ("", text, calls)


@pytest.mark.parametrize(
    ("name", "reply"),
    [
        ("Qwen3", "<think>\n a\n\n</think>\n\n\nb \n"),
        ("Qwen3.6", " a\n\n</think>\n\n\nb \n"),
        ("DeepSeek-V4", " a\n</think>\nb \n"),
        ("gemma-4-31B-it", "<|channel>thought\n a\n\n<channel|>\nb \n"),
    ],
)
def test_reasoning_loses_only_its_framing(name, reply):
    prompt = prepare(name, ASK, TOOLS, thinking=True)
    assert read(prompt, reply) == (" a\n", "\nb \n", [])
    parser, reply = ReplyParser(prompt.expected), marked(prompt, reply)
    parser.feed(reply[: reply.index(" a") + 2])
    assert parser.reasoning
    parser.feed(reply[reply.index(" a") + 2 :])
    assert not parser.reasoning


def test_tags_are_text_to_a_model_that_has_no_use_for_them():
    reply = "<think>\nhm\n</think>\n\n" + hermes('{"name": "read", "arguments": {}}')
    assert read(prepare("Qwen2.5"), reply) == ("", reply, [])


@pytest.mark.parametrize("ending", ["", "\n", "\n</think>\n\n"])
def test_fault_8_a_call_that_ends_the_reasoning_is_a_call(ending):
    reply = f"I must read it.\n\n{tagged('read', path='a')}{ending}"
    assert read(prepare("Qwen3.6", ASK, TOOLS), reply) == (
        "I must read it.",
        "",
        [("read", {"path": "a"})],
    )


@pytest.mark.parametrize(
    "thought",
    [
        "I could write <tool_call> here.",
        f"Such as\n\n{tagged('read', path='a')}\nbut no.",
        f"Such as\n\n{tagged('read', path='a')}",
        "Such as <tool_call>\n<function=read>\n<parameter=path>\nand so on.",
    ],
)
def test_fault_8_a_mention_of_a_call_stays_reasoning(thought):
    prompt = prepare("Qwen3.6", ASK, TOOLS)
    assert read(prompt, f"{thought}\n</think>\n\nNo.") == (thought, "No.", [])
    assert read(prompt, thought, cut_short=True) == (thought, "", [])


@pytest.mark.parametrize("name", ONE_OF_EACH_SYNTAX)
@pytest.mark.parametrize("text", ["    pass\n", "\n\nx\n\n", "\n", "\r\n"])
def test_fault_9_an_argument_keeps_its_white_space(name, text):
    calls = [("edit", {"text": text})]
    assert read(answering(name), as_written(name, calls)) == ("", "", calls)


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        (TEXT, "00731", "00731"),
        (TEXT, "true", "true"),
        (TEXT, "null", "null"),
        (TEXT, '{"a": 1}', '{"a": 1}'),
        ({"type": "integer"}, "2026-01-02", "2026-01-02"),
        ({"type": "integer"}, "12", 12),
        ({"type": "number"}, "NaN", "NaN"),
        ({"type": "boolean"}, "True", True),
        ({"type": "array"}, "[1, 2", "[1, 2"),
        ({"type": ["string", "null"]}, "null", None),
        ({"type": ["string", "null"]}, "nullable", "nullable"),
        ({"anyOf": [TEXT, {"type": "integer"}]}, "true", "true"),
        ({"enum": ["1", "2"]}, "1", "1"),
        ({"$ref": "#/properties/other"}, "1", "1"),
        ({"$ref": "#/properties/x"}, "1", 1),
        ({}, "[1]", [1]),
    ],
)
def test_fault_10_values_are_converted_by_the_schema(schema, text, value):
    prompt = answering("Qwen3.6", [tool("f", {"x": schema, "other": TEXT})])
    assert read(prompt, tagged("f", x=text)) == ("", "", [("f", {"x": value})])


@pytest.mark.parametrize("name", ONE_OF_EACH_SYNTAX)
def test_fault_10_in_every_syntax(name):
    for written, wanted in [
        ({"path": 731, "lines": "3"}, {"path": "731", "lines": 3}),
        ({"path": "00731", "lines": "2026-01-02"},) * 2,
    ]:
        assert read(answering(name), as_written(name, [("read", written)]))[2] == [("read", wanted)]


@pytest.mark.parametrize("name", ONE_OF_EACH_SYNTAX)
@pytest.mark.parametrize(
    "text",
    [
        """awk '{print "a,b:}"}' \\\n  | sed "s/\\"/]/" """,
        "\n</parameter>\na </function>\n</tool_call> <tool_call|> </think> </｜DSML｜parameter> x",
    ],
)
def test_fault_11_nested_objects_and_commands_arrive_intact(name, text):
    calls = [("edit", {"options": {"a": {"b": [{"c": "d}"}, [], -1e-07]}}, "text": text})]
    assert read(answering(name), as_written(name, calls)) == ("", "", calls)


@pytest.mark.parametrize(
    ("name", "reply"),
    [
        ("gemma-4-31B-it", '<|tool_call>call:read{"path": "a"}<tool_call|>'),
        ("gemma-4-31B-it", "<|tool_call>call:read{path='a'}<tool_call|>"),
        ("gemma-4-31B-it", '<|tool_call>call:read(path="a")<tool_call|>'),
        ("gemma-4-31B-it", 'call:read(path="a")'),
        ("Qwen2.5", '{"name": "read", "arguments": {"path": "a"}}'),
        ("Qwen2.5", '```json\n{\n  "name": "read",\n  "arguments": {"path": "a"}\n}\n```\n'),
        (
            "Qwen2.5",
            '[{"type": "function", "function": {"name": "read", "arguments": {"path": "a"}}}]',
        ),
        ("Qwen2.5", hermes('[{"name": "read", "arguments": {"path": "a"}}]')),
        ("gemma-4-31B-it", "<|tool_call>call:read{path:a<tool_call|>"),
        ("gemma-4-31B-it", f"call:read{{path:{QUOTE}a{QUOTE}}}"),
        ("gemma-4-31B-it", f"<|tool_call>read{{path:{QUOTE}a{QUOTE}}}<tool_call|>"),
        ("gemma-4-31B-it", '<|tool_call>{"name": "read", "arguments": {"path": "a"}}<tool_call|>'),
        ("gemma-4-31B-it", hermes('{"name": "read", "arguments": {"path": "a"}}')),
        ("Qwen3.6", hermes('{"name": "read", "arguments": {"path": "a"}}')),
        (
            "Qwen3.6",
            "<function=read>\n<parameter=path>\na\n</parameter>\n</function>\n</tool_call>",
        ),
        ("Qwen3.6", "<tool_call><function=read><parameter=path>a</parameter></function>"),
        ("Qwen3.6", "<tool_call>\n<function=read>\n<parameter=path>\na\n</function>\n</tool_call>"),
        ("Qwen3", hermes("{'name': 'read', 'arguments': {'path': 'a'}}")),
        ("Qwen3", hermes('{"arguments": {"path": "a"}, "name": "read"}')),
        ("Qwen3", hermes('{"name": "read", "arguments": "{\\"path\\": \\"a\\"}"}')),
        ("Qwen3", hermes('{"name":"read","arguments":{"path":"a",}')),
        ("Qwen3", hermes('{"name":"read","arguments":{"path":"a"}}}')),
        ("Llama-3.1", '{"type": "function", "name": "read", "parameters": {"path": "a"}}'),
    ],
)
def test_fault_12_a_call_in_another_syntax_is_recovered(name, reply):
    assert read(answering(name), reply) == ("", "", [("read", {"path": "a"})])


@pytest.mark.parametrize(
    ("name", "reply"),
    [
        ("gemma-4-31B-it", "call:unknown{}"),
        ("gemma-4-31B-it", hermes('{"name": "unknown", "arguments": {}}')),
        ("Qwen3", "Write <tool_call> and then\n<tool_call>\nread\n</tool_call>\n"),
        ("Qwen2.5", '{"name": "read", "arguments": {}} is how I would call it.'),
        ("Qwen2.5", '{"name": "unknown", "arguments": {}}'),
        ("Llama-3.1", '{"name": "read", "age": 3}'),
        ("Llama-3.1", 'Like {"name": "read", "parameters": {}}'),
    ],
)
def test_fault_12_anything_else_is_shown(name, reply):
    assert read(answering(name), reply) == ("", reply, [])


def test_slips_inside_json_strings_lose_nothing():
    body = '{"name": "edit", "arguments": {"text": "a\n\\d "b" \\u00e9\\ud83c\\udf0d\\ud83c"}}'
    assert read(answering("Qwen3"), hermes(body))[2] == [("edit", {"text": 'a\n\\d "b" é🌍\ufffd'})]


@pytest.mark.parametrize(
    ("written", "text"),
    [(r"\bdef\s+\b", r"\bdef\s+\b"), (r"C:\Users\foo", r"C:\Users\foo"), (r"\b\f\\s", "\b\f\\s")],
)
def test_a_string_that_escapes_no_backslash_has_no_backspace(written, text):
    body = f'{{"name": "edit", "arguments": {{"text": "{written}"}}}}'
    assert read(answering("Qwen3"), hermes(body))[2] == [("edit", {"text": text})]


def test_text_after_a_call_is_kept():
    assert read(answering("Qwen3.6"), f"{tagged('read')}\nDone.") == ("", "\nDone.", [("read", {})])


@pytest.mark.parametrize("name", ONE_OF_EACH_SYNTAX)
def test_fault_13_a_call_that_is_cut_short_never_looks_whole(name):
    arguments = {"lines": 125, "path": "a long title"}
    prompt, reply = answering(name), as_written(name, [("read", arguments)])
    whole = json.dumps(arguments)
    for end in range(len(reply)):
        _, answer, calls = parse(prompt, reply[:end], cut_short=True)
        if not calls:
            assert answer == reply[:end]
        elif calls[0][1] != whole:
            with pytest.raises(json.JSONDecodeError):
                json.loads(calls[0][1])
    for cut_short in (False, True):
        calls = parse(prompt, reply[: reply.index(" title")], cut_short)[2]
        assert calls == [("read", '{"lines": 125, "path": "a long')]


@pytest.mark.parametrize("name", ONE_OF_EACH_SYNTAX)
def test_arguments_stream_as_they_are_generated(name):
    reply, parser = (
        as_written(name, [("edit", {"text": "one two"})]),
        ReplyParser(answering(name).expected),
    )
    parts = parser.feed(marked(answering(name), reply[: reply.index(" two")]))
    assert parts == [CallStart("edit"), CallArguments('{"text": "one')]
    assert parser.feed(" two") == [CallArguments(" two")]


def test_fault_18_characters_that_span_tokens_arrive_whole_and_at_once():
    tokenizer, prompt = widened()[1], prepare("gemma-4-31B-it", ASK, TOOLS, thinking=True)
    guide = guide_of(prompt)

    def parts(text):
        tokens = tokenizer.encode(text, add_special=False)
        return [part for token in tokens for part in guide.read(token, (), False).parts]

    assert len(tokenizer.encode("🦑", add_special=False)) > 1
    assert parts("<|channel>thought\n🦑") == [Reasoning("🦑")]
    assert parts("<channel|>鱿") == [Answer("鱿")]
    assert parts(" call") == [Answer(" call")]


FRAGMENTS = [
    "\n",
    " ",
    "a",
    "é",
    '"',
    "'",
    "\\",
    "{",
    "}",
    "[",
    "]",
    ",",
    ":",
    "<",
    ">",
    "1",
    "null",
]


def random_value(rng, depth=0):
    kind = rng.randrange(4 if depth > 2 else 6)
    if kind < 2:
        return "".join(rng.choices(FRAGMENTS, k=rng.randrange(8)))
    if kind < 4:
        return rng.choice([0, -12, 2.5, 1e30, True, False, None])
    items = [random_value(rng, depth + 1) for _ in range(rng.randrange(3))]
    return items if kind == 4 else {f"k{index}": item for index, item in enumerate(items)}


def random_pieces(rng, text):
    cuts = sorted(rng.choices(range(len(text) + 1), k=rng.randrange(12)))
    return [text[start:end] for start, end in zip([0, *cuts], [*cuts, len(text)], strict=True)]


@pytest.mark.parametrize("name", ONE_OF_EACH_SYNTAX)
def test_random_arguments_come_back_from_the_templates_spelling(name):
    rng, prompt = random.Random(name), answering(name)
    for _ in range(60):
        text = "".join(rng.choices(FRAGMENTS, k=rng.randrange(12)))
        arguments = {"options": {"k": random_value(rng)}, "text": text}
        reply = as_written(name, [("edit", arguments)])
        wanted = ("", "", [("edit", json.dumps(arguments, ensure_ascii=False))])
        assert (
            parse(prompt, reply)
            == parse(prompt, random_pieces(rng, marked(prompt, reply)))
            == wanted
        )


@pytest.mark.parametrize("name", ONE_OF_EACH_SYNTAX)
def test_damaged_replies_stream_as_they_read_whole(name):
    rng = random.Random(name)
    prompts = [answering(name), prepare(name, ASK, TOOLS, thinking=True)]
    sound = as_written(name, [("edit", EDIT)])
    for _ in range(120):
        pieces = random_pieces(rng, marked(prompts[0], sound + rng.choice(["", sound])))
        for _ in range(rng.randrange(4)):
            noise = rng.choice([*FRAGMENTS, *pieces, "", "<think>", "</think>", "<channel|>"])
            noise = marked(prompts[0], noise)
            pieces.insert(rng.randrange(len(pieces)), noise)
            del pieces[rng.randrange(len(pieces))]
        prompt, cut_short, reply = rng.choice(prompts), rng.random() < 0.3, "".join(pieces)
        whole = reasoning, answer, calls = parse(prompt, [reply], cut_short)
        assert parse(prompt, reply, cut_short) == parse(prompt, pieces, cut_short) == whole
        for _, arguments in calls[:-1]:
            assert isinstance(json.loads(arguments), dict)
        reply = reply.translate(prompt.expected.spellings)
        if not calls and "think>" not in reply and "channel" not in reply:
            assert reasoning + answer == reply


@pytest.mark.parametrize("opening", ["[", '{"a": ', "{"])
def test_endless_nesting_does_not_break_the_parser(opening):
    for head in ('{"name": "edit", "arguments": {"any": ', '{"any": '):
        reply = f"<tool_call>{head}{opening * 5000}"
        _, answer, calls = parse(answering("Qwen3"), [reply])
        assert answer == reply or not calls[0][1].endswith("}")
