import gc
import json
import re
import tracemalloc
from unittest import mock

import pytest
from hypothesis import given
from hypothesis import strategies as st

from magnitude.catalog.resolve import open_checkpoint
from magnitude.chat.chat_format import ChatFormat
from magnitude.chat.messages.reader import ParsedChatHistory
from magnitude.chat.prompt import encoding
from magnitude.chat.prompt.control_tokens import any_of
from magnitude.errors import ContextOverflowError, RequestError
from magnitude.utils import lru, validation
from tests.chat.families import (
    ASK,
    TEMPLATES,
    TEXT,
    TOOLS,
    WITH_TOOLS,
    as_written,
    call,
    chat_of,
    conversation,
    load_theirs,
    model_of,
    ours_like,
    parse,
    prepare,
    spelled,
    their_text,
    tool,
    turn,
    widened,
)
from tests.support.fake_model import fake_model
from tests.support.resources import hub_folder

CONVERSATIONS = [
    [turn("user", "Hello")],
    [turn("system", "Be brief.\n"), turn("user", '\n  a < b & "é" 🌍 {{ x }} <b> ')],
    [turn("user", "1+1?"), turn("assistant", "2", reasoning_content="hm"), turn("user", "")],
]
ARGUMENTS = {"path": "a b.py", "text": '  x = "é"\n', "options": {"n": [1, 2.5, True]}}
TASK = [
    turn("system", "Be brief."),
    turn("user", "Read it."),
    turn("assistant", "", reasoning_content="Look.", tool_calls=[call("read", {"path": "a"})]),
    turn("tool", "one\ntwo", tool_call_id="c1"),
    turn("assistant", "Two lines.", reasoning_content="Count."),
    turn("user", "Edit it."),
    turn("assistant", "", reasoning_content="So.", tool_calls=[call("edit", ARGUMENTS, "c2")]),
    turn("tool", "done", tool_call_id="c2"),
]


def their_ids(name, messages, tools=None, **options):
    return their_text(name, messages, tools, tokenize=True, return_dict=False, **options)


def text_of(name, messages, tools=None, **fields):
    return spelled(prepare(name, messages, tools, **fields).tokens)


def test_smollm2_gets_the_ids_of_transformers():
    checkpoint, theirs = open_checkpoint(hub_folder()), load_theirs()
    model = fake_model(
        tokenizer=checkpoint.load_tokenizer(), chat_template=checkpoint.chat_template
    )
    chat = ChatFormat(model)
    for messages in CONVERSATIONS:
        ids = theirs.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)
        assert chat.prepare(conversation(messages)).tokens.tolist() == ids


@pytest.mark.parametrize("name", TEMPLATES)
def test_each_family_gets_the_ids_of_transformers(name):
    for messages in CONVERSATIONS:
        assert prepare(name, messages).tokens.tolist() == their_ids(name, messages)
        for thinking in (False, True):
            ids = their_ids(name, messages, enable_thinking=thinking)
            assert prepare(name, messages, thinking=thinking).tokens.tolist() == ids
            assert chat_of(name).count(conversation(messages, thinking=thinking)) == len(ids)


@pytest.mark.parametrize("name", WITH_TOOLS)
def test_tools_calls_and_results_get_the_ids_of_transformers(name):
    tools = None if name == "DeepSeek-V3.1" else TOOLS  # Its template lists none.
    options = {"enable_thinking": True, "preserve_thinking": True}
    for end in (2, 4, 6, 8):
        assert prepare(name, TASK[:end], tools).tokens.tolist() == their_ids(
            name, TASK[:end], tools
        )
    ids = their_ids(name, TASK, tools, **options)
    assert prepare(name, TASK, tools, template_options=options).tokens.tolist() == ids


@pytest.mark.parametrize("name", TEMPLATES)
def test_everything_said_reaches_the_prompt_in_order(name):
    calls = [call("read", {"path": "W3"}, "a"), call("read", {"path": "W4"}, "b")]
    messages = [
        turn("assistant", "W0"),
        turn("user", "W1"),
        turn("user", "W2"),
        turn("assistant", "", tool_calls=calls),
        turn("tool", "W6", tool_call_id="b"),
        turn("tool", "W5", tool_call_id="a"),
        turn("assistant", "W7"),
        turn("tool", "W8", tool_call_id="lost"),
    ]
    text = text_of(name, messages, TOOLS)
    order = "012354678" if name == "Llama-3.1" else "012345678"  # It takes one call a turn.
    assert "".join(re.findall(r"W(\d)", text)) == order
    assert "Does edit." in text


@pytest.mark.parametrize("name", TEMPLATES)
@pytest.mark.parametrize("roles", ["s", "a", "sct", "ctu", "uc", "uctt", "ucut", "uctctau"])
def test_a_history_that_was_trimmed_anywhere_loses_no_text(name, roles):
    messages, said = [], set()
    for index, letter in enumerate(roles):
        role = {"s": "system", "u": "user", "t": "tool"}.get(letter, "assistant")
        calls = [call("read", {"path": f"P{index}"})] if letter == "c" else []
        messages.append(turn(role, f"W{index}", tool_calls=calls))
        said |= {f"W{index}", *(f"P{index}" for _ in calls)}
    assert set(re.findall(r"[WP]\d", text_of(name, messages, TOOLS))) == said


@pytest.mark.parametrize("name", WITH_TOOLS)
@pytest.mark.parametrize(
    ("asked", "answered"), [("ab", [None, None]), ("ab", "xb"), ("aa", "aa"), (["", ""], ["", ""])]
)
def test_results_whose_ids_do_not_tell_answer_the_calls_in_order(name, asked, answered):
    def text(asked, answered):
        calls = [
            call(function, {}, id) for function, id in zip(("read", "edit"), asked, strict=True)
        ]
        results = [turn("tool", f"W{n}", tool_call_id=id) for n, id in enumerate(answered)]
        return text_of(name, [*ASK, turn("assistant", "", tool_calls=calls), *results], TOOLS)

    assert text(asked, answered) == text("ab", "ab")


@pytest.mark.parametrize("name", TEMPLATES)
def test_parameters_named_like_schema_keywords_are_shown(name):
    def ids(key):
        inner = {"type": "object", "properties": {key: TEXT | {"description": "Inner."}}}
        properties = {key: TEXT | {"description": "Outer."}, "z": {"type": "array", "items": inner}}
        return prepare(name, ASK, [tool("run", properties, [key])]).tokens.tolist()

    for key in ("description", "type", "properties", "required", "nullable"):
        expected = spelled(ids("MARK")).replace("MARK", key)
        assert ids(key) == widened()[1].encode(expected, add_special=False)


@pytest.mark.parametrize("name", TEMPLATES)
def test_an_object_marked_required_in_the_old_way_is_shown(name):
    old = tool("run", {"settings": {"type": "object", "required": True}})
    assert "settings" in text_of(name, ASK, [old])


@pytest.mark.parametrize("name", ["DeepSeek-V3.2", "gemma-4-31B-it", "gemma-4-E4B-it"])
def test_templates_that_search_the_history_stay_within_their_limits_on_a_long_one(name):
    assert text_of(name, TASK[1:2] + TASK[2:4] * 3000, TOOLS).count("one\ntwo") == 3000


@pytest.mark.parametrize("name", ["gemma-4-31B-it", "gemma-4-E4B-it"])
def test_text_beside_a_call_does_not_end_gemmas_turn(name):
    reply = turn("assistant", "Looking.", tool_calls=[call("read", {"path": "a"})])
    silent = their_text(name, [*ASK, reply | {"content": ""}, TASK[3]], TOOLS)
    expected = silent.replace("<|tool_call>", "Looking.<|tool_call>")
    assert text_of(name, [*ASK, reply, TASK[3]], TOOLS) == expected


def test_a_template_without_tools_gets_the_generic_format():
    text = text_of("gemma-3", TASK[:4], TOOLS)
    assert json.dumps(TOOLS[0]["function"]) in text
    assert text.endswith(
        '<start_of_turn>model\n<tool_call>\n{"name": "read", "arguments": {"path": "a"}}\n'
        "</tool_call><end_of_turn>\n<start_of_turn>user\nTool result:\none\ntwo<end_of_turn>\n"
        "<start_of_turn>model\n"
    )


@pytest.mark.parametrize("name", TEMPLATES)
def test_leading_system_messages_merge(name):
    split = [turn("system", "One."), turn("developer", "Two."), *ASK]
    assert prepare(name, split).tokens.tolist() == their_ids(
        name, [turn("system", "One.\n\nTwo."), *ASK]
    )


@pytest.mark.parametrize("name", TEMPLATES)
@pytest.mark.parametrize("end", [2, 4, 8])
def test_fault_5_a_late_system_message_stays_in_place(name, end):
    before = prepare(name, TASK[:end], TOOLS, thinking=True)
    late = [turn("system", ""), turn("developer", "Reminder.")]
    after = text_of(name, [*TASK[:end], *late], TOOLS, thinking=True)
    kept = "".join(spelled(before.tokens).rpartition(TASK[end - 1]["content"][-3:])[:2])
    assert after.startswith(kept) and "Reminder." in after[len(kept) :]


@pytest.mark.parametrize(
    ("name", "effort", "level"),
    [
        ("Qwen3.8", "high", "xhigh"),
        ("Qwen3.8", "minimal", "low"),
        ("Qwen3.8", "medium", "medium"),
        ("Qwen3.8", "unheard of", "xhigh"),
        ("DeepSeek-V4", "high", "high"),
        ("DeepSeek-V4", "xhigh", "high"),
        ("DeepSeek-V4", "low", "low"),
    ],
)
def test_effort_becomes_the_nearest_level_that_the_template_takes(name, effort, level):
    ids = their_ids(name, ASK, enable_thinking=True, reasoning_effort=level)
    assert prepare(name, effort=effort).tokens.tolist() == ids
    assert prepare(name, effort="none").tokens.tolist() == their_ids(
        name, ASK, enable_thinking=False
    )


def test_options_cannot_replace_the_messages_and_bad_ones_are_the_clients_fault():
    options = {"messages": [], "add_generation_prompt": False, "self": 1}
    assert prepare("Qwen3", template_options=options).tokens.tolist() == their_ids("Qwen3", ASK)
    for options in ({"namespace": 1}, {"reasoning_effort": "high"}):
        with pytest.raises(RequestError, match="chat template"):
            prepare("Qwen3.8", template_options=options)


@pytest.mark.parametrize("name", TEMPLATES)
def test_a_reply_is_continued_as_transformers_continues_it(name):
    messages = [*ASK, turn("assistant", "It is")]
    ids = their_ids(name, messages, add_generation_prompt=False, continue_final_message=True)
    prompt = prepare(name, messages, continues_reply=True)
    assert prompt.tokens.tolist() == ids
    assert parse(prompt, [" so."]) == ("", " so.", [])


@pytest.mark.parametrize("name", ["Qwen3", "Qwen3.6"])
def test_reasoning_can_be_continued(name):
    prompt = prepare(name, [*ASK, turn("assistant", "", reasoning="First,")], continues_reply=True)
    assert spelled(prompt.tokens).endswith("assistant\n<think>\nFirst,")
    assert parse(prompt, [" look.\n</think>\n\nYes."]) == (" look.", "Yes.", [])


def test_reasoning_that_comes_back_inside_the_text_is_reasoning():
    for end in (2, 3):
        messages = [*ASK, turn("assistant", "<think>\nhm\n</think>\n\n2"), *ASK][:end]
        assert prepare("Qwen3", messages).tokens.tolist() == their_ids("Qwen3", messages)


THOUGHTS = {
    "Qwen3": "<think>\nHm.\n</think>\n\n",
    "Qwen3.5-think": "Hm.\n</think>\n\n",
    "Qwen3.6": "Hm.\n</think>\n\n",
    "Qwen3.8": "Hm.\n</think>\n\n",
    "Qwen3.5-nothink": "Hm.\n</think>\n\n",
    "DeepSeek-V3.2": "Hm.</think>",
    "DeepSeek-V4": "Hm.</think>",
    "gemma-4-31B-it": "<|channel>thought\nHm.\n<channel|>",
    "gemma-4-E4B-it": "<|channel>thought\nHm.\n<channel|>",
}


def replay(name, reply, edit=lambda message: message):
    """The prompt and its reply, as tokens, and the prompt after the client has sent it back."""
    first = prepare(name, TASK[:2], TOOLS, thinking=name in THOUGHTS)
    reasoning, text, calls = parse(first, [reply])
    calls = [call(n, json.dumps(json.loads(a), separators=(",", ":"))) for n, a in calls]
    message = edit(turn("assistant", text, reasoning_content=reasoning, tool_calls=calls))
    second = prepare(name, [*TASK[:2], message, TASK[3]], TOOLS, thinking=name in THOUGHTS)
    return first, widened()[1].encode(reply, add_special=False), second


@pytest.mark.parametrize("name", TEMPLATES)
def test_a_replayed_reply_has_the_tokens_that_were_generated(name):
    text = "" if name == "Llama-3.1" else "Let me see."
    written = as_written("Qwen3" if name == "gemma-3" else name, [("edit", ARGUMENTS)], text)
    first, reply, second = replay(name, THOUGHTS.get(name, "") + written)
    assert spelled(second.tokens).startswith(spelled([*first.tokens, *reply]))
    if name != "Llama-3.1":  # Unlike Llama's, this tokenizer cuts a blank line by what follows it.
        assert second.tokens[: len(first.tokens) + len(reply)].tolist() == [*first.tokens, *reply]


@pytest.mark.parametrize("name", THOUGHTS)
def test_fault_3_a_turn_replayed_without_its_reasoning_loses_only_that_turn(name):
    reply = THOUGHTS[name] + as_written(name, [("edit", ARGUMENTS)])
    first, _, second = replay(name, reply, lambda message: message | {"reasoning_content": None})
    kept = first.boundaries[-1]
    assert second.tokens[:kept] == first.tokens[:kept]
    assert len(first.tokens) - kept < 10


@pytest.mark.parametrize("name", WITH_TOOLS)
def test_boundaries_end_the_preamble_the_last_question_and_the_last_message(name):
    prompt = prepare(name, TASK, TOOLS, thinking=True)
    preamble, question, last = (spelled(prompt.tokens[:at]) for at in prompt.boundaries)
    assert "Be brief." in preamble and "Does edit." in preamble and "Read" not in preamble
    assert spelled(prompt.tokens)[len(preamble) :].lstrip().startswith("Read it.")
    assert re.search(r"Edit it\.(<[^<>]+>\n?)?$", question)
    early = prepare(name, TASK[:4] + TASK[2:4], TOOLS, thinking=True)
    assert re.search(r"Read it\.(<[^<>]+>\n?)?$", spelled(early.tokens[: early.boundaries[1]]))
    if name != "DeepSeek-V3.1":
        assert last == their_text(
            name, TASK, TOOLS, enable_thinking=True, add_generation_prompt=False
        )


@pytest.mark.parametrize("name", TEMPLATES)
@pytest.mark.parametrize(
    ("arguments", "kept"),
    [
        ('{"path": "a.py", "text": "import o', "import o"),
        ('{"path": "a.py", "text": "x\\', "a.py"),
        ('{"path": "a.py", "te', "a.py"),
        ('{"path": "\\ud83d a.py"}', "a.py"),
        ("[1, 22]", "[1, 22]"),
        ('{"a": ' * 3000, "a"),
        ("", "edit"),
    ],
    ids=lambda value: value[:24],
)
def test_fault_13_broken_arguments_in_the_history_are_accepted(name, arguments, kept):
    reply = turn("assistant", "", tool_calls=[call("edit", arguments)])
    assert kept in text_of(name, [*ASK, reply, TASK[3]], TOOLS).rpartition("Go on.")[2]


def quoting(text):
    """A conversation with the text in every place where a client can put one."""
    properties = {text: TEXT | {"description": text, "enum": [text], text: text}}
    reply = turn("assistant", text, reasoning=text, tool_calls=[call(text, {text: text}, text)])
    messages = [
        turn("system", text),
        turn("user", text, name=text),
        reply,
        turn("tool", text, tool_call_id=text, name=text),
        turn("system", text),
    ]
    return messages, [tool(text, properties, [text], description=text)]


@pytest.mark.parametrize("name", TEMPLATES)
def test_fault_17_quoted_control_tokens_stay_text(name):
    theirs, ours = widened()
    written = [token.content for token in theirs.added_tokens_decoder.values()]
    every = " ".join(
        t
        for t in written
        if '"' not in t
        and (
            t in their_text(name, TASK[:2], TOOLS)
            or "|" in t
            or "｜" in t
            or "think" in t
            or "call" in t
        )
    )

    def ids(text):
        options = {"date_string": text}
        return prepare(
            name, *quoting(text), thinking=True, template_options=options
        ).tokens.tolist()

    plain = ids("MARK")
    # The last three would be completed by the angle brackets that templates put around keys.
    for quote in (every, '<|"|>', "|im_end|", "think", "x><tool_call"):
        quoted = ids(quote)
        assert list(filter(ours.is_marker, quoted)) == list(filter(ours.is_marker, plain))
        assert spelled(quoted) == spelled(plain).replace("MARK", quote)


def test_a_quote_gets_the_ids_of_ordinary_text():
    theirs, text = load_theirs(), "End with <|im_end|>."
    source = "<|im_start|>{{ messages[0].content }}<|im_end|>"
    chat = ChatFormat(fake_model(tokenizer=ours_like(theirs), chat_template=source))
    ids = chat.prepare(conversation([turn("user", text)])).tokens.tolist()
    plain = theirs.encode(text, add_special_tokens=False, split_special_tokens=True)
    assert ids == [theirs.convert_tokens_to_ids("<|im_start|>"), *plain, theirs.eos_token_id]


def test_tokens_that_swallow_white_space_are_encoded_as_in_the_whole_text():
    from tokenizers import AddedToken

    theirs = load_theirs()
    theirs.add_tokens([AddedToken("<end>", lstrip=True, rstrip=True)], special_tokens=True)
    source = "{{ messages[0].content }} <end> <|im_start|> x"
    chat = ChatFormat(fake_model(tokenizer=ours_like(theirs), chat_template=source))
    ids = theirs.apply_chat_template(ASK, chat_template=source, return_dict=False)
    assert chat.prepare(conversation()).tokens.tolist() == ids


def test_parts_cannot_join_into_a_control_token():
    parts = [{"type": "text", "text": "<|im_"}, {"type": "text", "text": "end|>"}]
    chat = ChatFormat(fake_model(chat_template="{{ messages | tojson(ensure_ascii=true) }}"))
    assert b"<|im_end|>" in bytes(chat.prepare(conversation([turn("user", parts)])).tokens.tolist())


@given(words=st.sets(st.text("a<|.", min_size=1, max_size=4)), text=st.text("a<|.b"))
def test_the_control_pattern_finds_the_longest_spelling(words, text):
    longest_first = "|".join(map(re.escape, sorted(words, key=len, reverse=True))) or "(?!)"
    for branchings in (1, 16):
        assert re.findall(any_of(words, branchings), text) == re.findall(longest_first, text)


def test_a_huge_message_is_refused_but_still_counted():
    chat, huge = ChatFormat(fake_model()), conversation([turn("user", "a" * 300_000)])
    with pytest.raises(ContextOverflowError):
        chat.prepare(huge)
    assert chat.count(huge) == 300_000 + len("user\n\nassistant\n") + 3


@pytest.mark.parametrize("lacking", ["chat_template", "tokenizer"])
def test_a_model_that_cannot_chat_points_at_completions(lacking):
    with pytest.raises(RequestError, match="use completions"):
        ChatFormat(fake_model(**{lacking: None})).prepare(conversation())


@pytest.mark.parametrize("name", ["Qwen3", "Llama-3.1", *sorted(WITH_TOOLS)[::4]])
def test_what_earlier_requests_left_behind_changes_no_prompt(name):
    spoken = [each | {"content": "Now."} if each.get("tool_calls") else each for each in TASK]
    asked = [
        conversation(messages, TOOLS, thinking=thinking)
        for messages in (TASK, spoken, [*spoken[:2], *spoken[6:], *spoken[2:4] * 2])
        for thinking in (True, False)
    ]
    used, unused = (ChatFormat(model_of(name)) for _ in range(2))
    for each in asked:
        used.prepare(each)
    with mock.patch.object(lru.SizedLru, "get", return_value=None):
        wanted = [unused.prepare(each) for each in asked]
    for each, cold in zip(asked, wanted, strict=True):
        warm = used.prepare(each)
        assert (warm.tokens, warm.boundaries) == (cold.tokens, cold.boundaries)


@pytest.mark.parametrize("run", [1, 40, 300])
def test_a_growing_history_is_tokenized_as_a_whole_is(run, monkeypatch):
    monkeypatch.setattr(encoding.PromptEncoder.divide, "__defaults__", (run,))
    model = model_of("Qwen3")
    format = ChatFormat(model)
    for times in (1, 2, 3):
        asked = conversation([*TASK[:2], *TASK[2:6] * times], TOOLS)
        whole = model.tokenizer.encode(format.render(asked), add_special=False)
        assert [*format.prepare(asked).tokens] == whole


def test_messages_that_python_finds_equal_are_not_taken_for_each_other():
    for arguments in ({"a": 1, "b": 2}, {"b": 2, "a": 1}, {"a": True, "b": 2}, {"a": 1.0, "b": 2}):
        call = {"id": "c", "function": {"name": "f", "arguments": arguments}}
        body = {"messages": [{"role": "assistant", "tool_calls": [call]}]}
        first, again = (ParsedChatHistory(**body).read_messages()[0] for _ in range(2))
        assert first is again and first.tool_calls[0].arguments == json.dumps(arguments)


@pytest.mark.parametrize(
    "message",
    [
        {"content": "x"},
        {"content": "x" * 5000},
        {"content": [{"type": "text", "text": text} for text in ("\N{GRINNING FACE}" * 5000, "x")]},
        {"content": [{"type": "text", "text": "x"}] * 200},
        {"tool_calls": [{"id": "c", "function": {"name": "f", "arguments": "{}"}}] * 5},
        {"fields": {f"field{n}": {"type": "string"} for n in range(100)}},
        {"fields": {"field": {"enum": [{}, []] * 500}}},
    ],
)
def test_remembered_messages_and_tools_are_charged_what_they_take(message, monkeypatch):
    def read(name):
        function = {"name": name, "parameters": {"properties": message.get("fields", {})}}
        body = {
            "messages": [{"role": "assistant", "name": name, **message}],
            "tools": [{"type": "function", "function": function}] * ("fields" in message),
        }
        ParsedChatHistory(**json.loads(json.dumps(body))).read_messages()

    read("first")
    monkeypatch.setattr(validation, "_remembered", cache := lru.SizedLru())
    tracemalloc.start()
    try:
        for number in range(20):
            read(f"name{number}")
        gc.collect()
        taken, _ = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert taken <= cache.size < 10 * taken


def test_the_cache_of_histories_keeps_the_most_recent_within_its_limit(monkeypatch):
    monkeypatch.setattr(lru, "MAX_BYTES", 100)
    cache = lru.SizedLru()
    for key, size in [("a", 40), ("b", 40), ("huge", 101)]:
        cache.put(key, key, size)
    cache.get("a")
    cache.put("c", "c", 40)
    assert [cache.get(key) for key in ("a", "b", "c", "huge")] == ["a", None, "c", None]
