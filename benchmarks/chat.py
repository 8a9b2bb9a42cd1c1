"""What the chat layer costs on a long agent conversation, with no model behind it.

    python -m benchmarks.chat MODELS

MODELS is the folder `models` of llama.cpp's source, for its templates and vocabularies.
Times are processor seconds, those of the template's and the grammar's processes included.
"""

import argparse
import json
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import psutil
from attrs import evolve, frozen

from benchmarks.text import long_text
from magnitude.catalog.resolve import open_checkpoint
from magnitude.chat.chat_format import ChatFormat
from magnitude.chat.conversation import Conversation
from magnitude.chat.messages.reader import read_conversation
from magnitude.chat.model_info import unloaded
from magnitude.engine.request import Request
from magnitude.interfaces.registry import installed


@frozen
class Family:
    """`vocabulary` is the nearest that llama.cpp has, and `call` a reply that passes $text."""

    architecture: str
    template: str
    vocabulary: str
    call: str


FAMILIES = [
    Family(
        "qwen35",
        "Qwen3.5-4B",
        "qwen2",
        "<tool_call>\n<function=t1>\n<parameter=p0>\n$text\n</parameter>\n</function>\n</tool_call>",
    ),
    Family(
        "gemma4",
        "google-gemma-4-31B-it",
        "gemma-4",
        '<|tool_call>call:t1{p0:<|"|>$text<|"|>}<tool_call|>',
    ),
    Family(
        "llama",
        "meta-llama-Llama-3.1-8B-Instruct",
        "llama-bpe",
        '{"name": "t1", "parameters": {"p0": "$text"}}',
    ),
    Family(
        "deepseek2",
        "deepseek-ai-DeepSeek-V3.2",
        "deepseek-llm",
        '\n\n<｜DSML｜function_calls>\n<｜DSML｜invoke name="t1">\n'
        '<｜DSML｜parameter name="p0" string="true">$text</｜DSML｜parameter>\n'
        "</｜DSML｜invoke>\n</｜DSML｜function_calls>",
    ),
]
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
    properties = {
        f"p{n}": {"type": "string", "description": book[n * 200 :][:200]} for n in range(6)
    }
    function = {"parameters": {"type": "object", "properties": properties}, "strict": bool(fields)}
    tools = [{"type": "function", "function": {"name": f"t{n}", **function}} for n in range(30)]
    messages: list[dict[str, Any]] = [{"role": "system", "content": book[-40_000:]}]
    for n in range(exchanges):
        if n % 50 == 0:
            messages.append({"role": "user", "content": f"Task {n}."})
        called = {"name": "t0", "arguments": {"p0": f"file{n}.py"}}
        calls = [{"id": f"c{n}", "type": "function", "function": called}]
        result = book[n * RESULT_CHARACTERS : (n + 1) * RESULT_CHARACTERS]
        messages.append({"role": "assistant", "reasoning": f"Step {n}.", "tool_calls": calls})
        messages.append({"role": "tool", "content": result, "tool_call_id": f"c{n}"})
    read = read_conversation(messages, tools=tools, tool_choice="auto", schema=None, thinking=None)
    return evolve(read, **fields)


def measure(family: Family, models: Path, book: str) -> dict[str, Any]:
    checkpoint = open_checkpoint(models / f"ggml-vocab-{family.vocabulary}.gguf")
    template = (models / f"templates/{family.template}.jinja").read_text("utf-8")
    architecture = installed().architectures[family.architecture]
    model = unloaded(evolve(checkpoint, chat_template=template), architecture)
    chat = ChatFormat(model)
    chat.prepare(task(book, 1))
    first, later = task(book, EXCHANGES), task(book, EXCHANGES + 1)
    strict = task(book, 1, thinking=False)
    row = {
        "template": family.template,
        "new_s": seconds(partial(chat.prepare, first)),
        "next_turn_s": seconds(partial(chat.prepare, later)),
        "messages": len(later.messages),
        "tokens": chat.count(later),
        "first_grammar_s": seconds(partial(chat.prepare, strict)),
    }
    text = json.dumps(book[50_000:54_000], ensure_ascii=False)[1:-1]
    tokens = model.tokenizer.encode(family.call.replace("$text", text), add_special=False)

    def milliseconds_a_token(conversation: Conversation, masks: bool) -> float:
        prompt = chat.prepare(conversation)
        guide = prompt.guide(Request(prompt=prompt.tokens), 10_000)

        def follow() -> None:
            for token in tokens:
                assert not masks or (mask := guide.mask()) is None or mask[token]
                guide.read(token, (), last=False)

        return 1e3 * seconds(follow) / len(tokens)

    row["constrained_ms"] = milliseconds_a_token(strict, masks=True)
    row["parse_ms"] = milliseconds_a_token(task(book, 1), masks=False)
    return {key: round(value, 3) if type(value) is float else value for key, value in row.items()}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("models", type=Path)
    folder, book = parser.parse_args().models, long_text(600_000)
    for each in FAMILIES:
        print(json.dumps(measure(each, folder, book)), flush=True)
