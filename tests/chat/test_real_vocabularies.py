"""The publishers' own vocabularies, which llama.cpp's source holds without their weights."""

import pytest

from magnitude.catalog.resolve import open_checkpoint
from magnitude.chat.chat_format import ChatFormat
from tests.chat.families import ASK, TOOLS, as_written, call, conversation, dictate, model_of, turn
from tests.support.resources import peer

pytestmark = pytest.mark.full


@pytest.mark.parametrize(
    ("name", "vocabulary"),
    [("gemma-4-E4B-it", "gemma-4"), ("Llama-3.1", "llama-bpe"), ("Qwen2.5", "qwen2")],
)
def test_a_forced_call_is_allowed_read_and_replayed_token_for_token(name, vocabulary):
    path = peer(f"llama.cpp/models/ggml-vocab-{vocabulary}.gguf")
    tokenizer = open_checkpoint(path).load_tokenizer()
    chat = ChatFormat(model_of(name, tokenizer))
    prompt = chat.prepare(conversation(ASK, TOOLS, tool_choice="required"))
    written = as_written(name, [("edit", {"path": "鱿.html", "text": "  <b>🦑</b>\n"})])
    arguments = '{"path": "鱿.html", "text": "  <b>🦑</b>\\n"}'
    assert dictate(prompt, written, tokenizer) == ("", "", [("edit", arguments)], "stop")

    reply, made = tokenizer.encode(written, add_special=False), call("edit", arguments)
    history = [*ASK, turn("assistant", "", tool_calls=[made]), turn("tool", "")]
    replayed = chat.prepare(conversation(history, TOOLS)).tokens.tolist()
    assert replayed[: len(prompt.tokens) + len(reply)] == [*prompt.tokens, *reply]
