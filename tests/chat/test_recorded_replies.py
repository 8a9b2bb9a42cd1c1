"""Replies that SmolLM3-3B (Q4_K_M) really wrote to the tasks of `benchmarks.tool_use`.

The calls that each is meant to hold are model-labelled.
"""

import json
import re
from pathlib import Path

import pytest

from benchmarks.tool_use_tasks import TOOLS
from tests.chat.families import ASK, conversation, dictate, read
from tests.chat.smollm3 import chat_of_smollm3

LINES = Path(__file__).with_name("smollm3_replies.jsonl").read_text("utf-8").splitlines()


@pytest.mark.parametrize("number", range(len(LINES)))
def test_a_real_reply_gives_its_calls_and_loses_no_text(number):
    recorded, chat = json.loads(LINES[number]), chat_of_smollm3()
    reply, calls = recorded["reply"], [tuple(call) for call in recorded["calls"]]
    prompt = chat.prepare(conversation(ASK, TOOLS))
    reasoning, answer, found = read(prompt, reply)
    assert found == calls

    thought = re.match(r"<think>\n(.*?)\n</think>", reply, re.DOTALL)
    said = reply[thought.end() :] if thought else reply
    if calls:
        outside = r'(<tool_call>\n|^\s*)\{"name".*?\n</tool_call>'
        said = re.sub(outside, "", said, flags=re.DOTALL)
    assert answer.split() == said.split()
    assert reasoning == (thought[1] if thought else "")

    *_, by_token, reason = dictate(prompt, reply, chat._model.tokenizer)
    assert ([(name, json.loads(text)) for name, text in by_token], reason) == (calls, "stop")
