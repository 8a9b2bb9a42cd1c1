import pytest

from magnitude.chat.messages import read_messages
from magnitude.errors import RequestError


def test_every_shape_of_content_becomes_text():
    parts = [{"type": "text", "text": "one "}, {"type": "text", "text": "two", "cache_control": {}}]
    assert read_messages(
        [
            {"role": "developer", "content": parts},
            {"role": "user", "content": "hi", "name": "ann", "unknown": 1},
            {"role": "assistant", "content": None, "tool_calls": [], "reasoning": "hm"},
        ]
    ) == [
        {"role": "system", "content": "one two"},
        {"role": "user", "content": "hi", "name": "ann"},
        {"role": "assistant", "content": "", "reasoning_content": "hm"},
    ]


def test_only_the_opening_system_messages_merge():
    turns = [("system", "a"), ("developer", "b"), ("user", "c"), ("system", "d"), ("system", "e")]
    read = read_messages([{"role": role, "content": text} for role, text in turns])
    assert [tuple(message.values()) for message in read] == [("system", "a\n\nb"), *turns[2:]]


@pytest.mark.parametrize(
    ("messages", "param"),
    [
        (None, "messages"),
        ([], "messages"),
        ("hi", "messages"),
        (["hi"], "messages[0]"),
        ([{"content": "hi"}], "messages[0].role"),
        ([{"role": ["user"]}], "messages[0].role"),
        ([{"role": "tool", "content": "1"}], "messages[0].role"),
        ([{"role": "user"}, {"role": "user", "content": 3}], "messages[1].content"),
        ([{"role": "user", "content": "\ud800"}], "messages[0].content"),
        ([{"role": "user", "content": ["hi"]}], "messages[0].content[0]"),
        ([{"role": "user", "content": [{"type": "text"}]}], "messages[0].content[0].text"),
        ([{"role": "user", "content": [{"type": "image_url"}]}], "messages[0].content[0].type"),
        ([{"role": "user", "name": 1}], "messages[0].name"),
        ([{"role": "assistant", "tool_calls": [{}]}], "messages[0].tool_calls"),
    ],
)
def test_a_fault_is_named(messages, param):
    with pytest.raises(RequestError) as raised:
        read_messages(messages)
    assert raised.value.param == param
    assert str(raised.value).startswith(param)
