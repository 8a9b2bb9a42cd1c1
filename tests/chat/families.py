"""Every published template, over SmolLM2's tokenizer widened with all their control tokens."""

import json
import re
from functools import cache

import tokenizers
from attrs import evolve

from magnitude.chat import ChatFormat
from magnitude.chat.conversation import Answer, CallStart, Reasoning
from magnitude.chat.messages import read_conversation
from magnitude.checkpoint.tokenizer import Spelling, Tokenizer
from magnitude_plugins import arch_deepseek, arch_gemma, arch_llama, arch_qwen
from tests.support.fake_model import fake_model
from tests.support.resources import hub_folder, shared_file

TEMPLATES = {
    "DeepSeek-V3.1": "deepseek",
    "DeepSeek-V3.2": "deepseek",
    "DeepSeek-V4": "deepseek4",
    "Llama-3.1": "llama",
    "Qwen2.5": "qwen2",
    "Qwen3": "qwen3",
    "Qwen3-Coder": "qwen3",
    "Qwen3-Instruct-2507": "qwen3",
    "Qwen3.5-nothink": "qwen3",
    "Qwen3.5-think": "qwen3",
    "Qwen3.6": "qwen3",
    "Qwen3.8": "qwen3",
    "gemma-3": "gemma3",
    "gemma-4-31B-it": "gemma4",
    "gemma-4-edge-unsloth": "gemma4",
}
WITH_TOOLS = [name for name in TEMPLATES if name != "gemma-3"]
ONE_OF_EACH_SYNTAX = [
    "DeepSeek-V3.1",
    "DeepSeek-V4",
    "Llama-3.1",
    "Qwen3",
    "Qwen3.6",
    "gemma-4-31B-it",
]
BOS = "<s>"
TAGS = ["<think>", "</think>", "<tool_call>", "</tool_call>", "<tool_response>", "｜DSML｜"]
CONTROL_TOKEN = re.compile(r"<\|[\w\"]+\|?>|<\w+\|>|<｜[^｜]+｜>|<\w+_of_turn>")


def turn(role, content, **more):
    return {"role": role, "content": content, **more}


def tool(name, properties, required=(), **more):
    parameters = {"type": "object", "properties": properties, "required": list(required)}
    function = {"name": name, "description": f"Does {name}.", "parameters": parameters, **more}
    return {"type": "function", "function": function}


def call(name, arguments, id="c1"):
    return {"id": id, "type": "function", "function": {"name": name, "arguments": arguments}}


TEXT = {"type": "string"}
TOOLS = [
    tool("read", {"path": TEXT, "lines": {"type": "integer"}}, ["path"]),
    tool("edit", {"path": TEXT, "text": TEXT, "options": {"type": "object"}, "any": {}}),
]
ASK = [turn("user", "Go on.")]


def source_of(name):
    return shared_file(f"data/templates/{name}.jinja").read_text(encoding="utf-8")


def load_theirs():
    # AutoTokenizer rebuilds this tokenizer without the digit splitting in its tokenizer.json.
    from transformers import PreTrainedTokenizerFast

    return PreTrainedTokenizerFast.from_pretrained(hub_folder())


@cache
def widened():
    """transformers' tokenizer, and ours."""
    theirs = load_theirs()
    found = {token for name in TEMPLATES for token in CONTROL_TOKEN.findall(source_of(name))}
    theirs.add_special_tokens({"bos_token": BOS, "extra_special_tokens": sorted(found)})
    theirs.add_tokens(TAGS)
    return theirs, ours_like(theirs)


def ours_like(theirs):
    return Tokenizer(
        tokenizers.Tokenizer.from_str(theirs.backend_tokenizer.to_str()),
        Spelling(byte_level=True),
        bos_token=theirs.bos_token,
        eos_token=theirs.eos_token,
        prefix=[theirs.bos_token_id],
    )


def architecture(name):
    found = []
    for plugin in (arch_deepseek, arch_gemma, arch_llama, arch_qwen):
        plugin.register_architectures(found.append)
    return next(each for each in found if each.name == TEMPLATES[name])


def model_of(name, tokenizer=None):
    tokenizer, family = tokenizer or widened()[1], architecture(name)
    return evolve(
        fake_model(tokenizer=tokenizer, chat_template=source_of(name), context=300_000),
        architecture=family,
        vocabulary=tokenizer.size + 5,
        stop_tokens=frozenset(map(tokenizer.token_id, family.stop_tokens)) - {None},
    )


@cache
def chat_of(name):
    return ChatFormat(model_of(name))


def conversation(messages=ASK, tools=None, **fields):
    read = read_conversation(messages, tools=tools, tool_choice="auto", schema=None, thinking=None)
    return evolve(read, **fields)


def prepare(name, messages=ASK, tools=None, **fields):
    return chat_of(name).prepare(conversation(messages, tools, **fields))


def spelled(tokens):
    return b"".join(map(widened()[1].token_bytes, tokens)).decode(errors="replace")


def their_text(name, messages, tools=None, **options):
    options = {"add_generation_prompt": True, "tokenize": False} | options
    return widened()[0].apply_chat_template(
        messages, tools, chat_template=source_of(name), **options
    )


def as_written(name, calls, text=""):
    """A reply that calls tools, as the template itself writes it, without reasoning or ending."""
    if text and "gemma" in name:  # Its template moves the text after the results.
        return text + as_written(name, calls)
    reply = turn("assistant", text, tool_calls=[call(*each) for each in calls])
    whole = their_text(name, [*ASK, reply], TOOLS, add_generation_prompt=False)
    written = whole.rpartition(ASK[0]["content"])[2]
    opening = r"<\|im_start\|>assistant\n|<\|turn>model\n|<｜Assistant｜>|<\|end_header_id\|>\n\n"
    written = re.split(opening, written, maxsplit=1)[1]
    written = re.sub(r"^(<think>\s*)?</think>(\n\n(?!<｜))?", "", written)
    return re.sub(
        r"(<\|im_end\|>\n|<\|eot_id\|>|<｜end▁of▁sentence｜>|<\|tool_response>)$", "", written
    )


def parse(prompt, pieces, cut_short=False):
    """The reasoning, the answer, and each call's name and argument text."""
    parser = prompt.parser()
    parts = [part for piece in pieces for part in parser.feed(piece)] + parser.finish(cut_short)
    texts, calls = {Reasoning: "", Answer: ""}, []
    for part in parts:
        if isinstance(part, CallStart):
            calls.append((part.name, ""))
        elif type(part) in texts:
            texts[type(part)] += part.text
        else:
            calls[-1] = (calls[-1][0], calls[-1][1] + part.text)
    return texts[Reasoning], texts[Answer], calls


def read(prompt, text, cut_short=False):
    """As `parse`, with arguments decoded, after checking that no way of streaming it differs."""
    whole = parse(prompt, [text], cut_short)
    assert parse(prompt, text, cut_short) == whole
    for at in range(0, len(text), 1 + len(text) // 50):
        assert parse(prompt, [text[:at], text[at:]], cut_short) == whole
    reasoning, answer, calls = whole
    return reasoning, answer, calls if cut_short else [(n, json.loads(a)) for n, a in calls]
