"""What the chat layer costs on a long agent conversation, with no model behind it.

    python -m benchmarks.chat

Times are processor seconds, those of the template's and the grammar's processes included.
"""

import json
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import psutil

from magnitude.catalog.resolve import open_checkpoint
from magnitude.chat.chat_format import ChatFormat
from magnitude.chat.conversation import Conversation
from tests.chat.families import (
    TEXT,
    as_written,
    call,
    conversation,
    guide_of,
    model_of,
    tool,
    turn,
    widened,
)
from tests.support.resources import peer, shared_file

# The nearest vocabulary in llama.cpp's source. None is SmolLM2's, with the control tokens added.
VOCABULARIES = {
    "Qwen3.6": "qwen2",
    "gemma-4-31B-it": "gemma-4",
    "Llama-3.1": "llama-bpe",
    "DeepSeek-V3.2": None,
}
EXCHANGES = 1500
RESULT_CHARACTERS = 330


def seconds(work: Callable[[], object]) -> float:
    def used() -> float:
        children = psutil.Process().children()
        return time.process_time() + sum(sum(child.cpu_times()[:2]) for child in children)

    start = used()
    work()
    return used() - start


def task(book: str, exchanges: int, **fields: Any) -> Conversation:
    properties = {f"p{n}": TEXT | {"description": book[n * 200 :][:200]} for n in range(6)}
    tools = [tool(f"t{n}", properties, strict=bool(fields)) for n in range(30)]
    messages = [turn("system", book[-40_000:])]
    for n in range(exchanges):
        if n % 50 == 0:
            messages.append(turn("user", f"Task {n}."))
        calls = [call("t0", {"p0": f"file{n}.py"}, f"c{n}")]
        result = book[n * RESULT_CHARACTERS : (n + 1) * RESULT_CHARACTERS]
        messages.append(turn("assistant", "", reasoning=f"Step {n}.", tool_calls=calls))
        messages.append(turn("tool", result, tool_call_id=f"c{n}"))
    return conversation(messages, tools, **fields)


def measure(name: str, book: str) -> dict[str, Any]:
    tokenizer = widened()[1]
    if vocabulary := VOCABULARIES[name]:
        path = peer(f"llama.cpp/models/ggml-vocab-{vocabulary}.gguf")
        tokenizer = open_checkpoint(path).load_tokenizer()
    chat = ChatFormat(model_of(name, tokenizer))
    chat.prepare(task(book, 1))
    first, later = task(book, EXCHANGES), task(book, EXCHANGES + 1)
    strict = task(book, 1, thinking=False)
    row = {
        "template": name,
        "new_s": seconds(partial(chat.prepare, first)),
        "next_turn_s": seconds(partial(chat.prepare, later)),
        "messages": len(later.messages),
        "tokens": chat.count(later),
        "first_grammar_s": seconds(partial(chat.prepare, strict)),
    }
    prompt = chat.prepare(strict)
    reply = as_written(name, [("t1", {"p0": book[50_000:54_000]})])
    tokens = tokenizer.encode(reply, add_special=False)
    guide = guide_of(prompt)

    def follow(masks: bool) -> None:
        for token in tokens:
            assert not masks or (mask := guide.mask()) is None or mask[token]
            guide.read(token, (), last=False)

    row["constrained_ms"] = 1e3 * seconds(partial(follow, True)) / len(tokens)
    guide = guide_of(chat.prepare(task(book, 1)))
    row["parse_ms"] = 1e3 * seconds(partial(follow, False)) / len(tokens)
    return {key: round(value, 3) if type(value) is float else value for key, value in row.items()}


if __name__ == "__main__":
    text = shared_file("data/moby-dick.txt").read_text(encoding="utf-8")
    for template in VOCABULARIES:
        print(json.dumps(measure(template, text)), flush=True)
