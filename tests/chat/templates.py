"""The chat templates of the built-in families, from llama.cpp's source.

A release that is not there is stood in for by its nearest relative, changed to behave as it does.
"""

from functools import cache

from tests.support.resources import peer

FOLDER = "llama.cpp/models/templates"
_FILES = {
    "DeepSeek-V3.1": "deepseek-ai-DeepSeek-V3.1",
    "DeepSeek-V3.2": "deepseek-ai-DeepSeek-V3.2",
    "DeepSeek-V4": "deepseek-ai-DeepSeek-V4-Flash-0731",
    "Llama-3.1": "meta-llama-Llama-3.1-8B-Instruct",
    "Qwen2.5": "Qwen-Qwen2.5-7B-Instruct",
    "Qwen3": "Qwen-Qwen3-0.6B",
    "Qwen3-Coder": "Qwen3-Coder",
    "Qwen3-Instruct-2507": "Qwen-Qwen2.5-7B-Instruct",  # Qwen3's calls, and no reasoning
    "Qwen3.5-think": "Qwen3.5-4B",
    "gemma-4-31B-it": "google-gemma-4-31B-it",
}
_EFFORTS = """
{%- set effort = '' if enable_thinking is false else reasoning_effort | default('xhigh') %}
{%- if enable_thinking is not false and effort not in ['low', 'medium', 'xhigh'] %}
    {{- raise_exception('The effort is low, medium or xhigh.') }}
{%- endif %}
{%- set advice = {'low': 'Think little.\\n', 'xhigh': 'Think hard.\\n'}.get(effort, '') %}
{%- if advice and not tools and messages[0].role != 'system' %}
    {{- '<|im_start|>system\\n' + advice + '<|im_end|>\\n' }}
{%- endif %}
"""
_TOOLS_OR_SYSTEM = "{%- if tools and tools is iterable"
_CHANGES = {
    # The small models reason only when asked to.
    "Qwen3.5-nothink": (
        "Qwen3.5-think",
        {"enable_thinking is defined and enable_thinking is false": "enable_thinking is not true"},
    ),
    # Earlier turns can keep their reasoning, and every argument but a string is JSON.
    "Qwen3.6": (
        "Qwen3.5-think",
        {
            "if loop.index0 > ns": "if preserve_thinking is true or loop.index0 > ns",
            "args_value is mapping or (args_value is sequence and ": "(",
        },
    ),
    # They keep it by default, and the system's turn states one of three efforts.
    "Qwen3.8": (
        "Qwen3.6",
        {
            "preserve_thinking is true": "preserve_thinking is not false",
            "'<|im_start|>system\\n'": "'<|im_start|>system\\n' + advice",
            "'</think>' in content": "false",
            _TOOLS_OR_SYSTEM: _EFFORTS + _TOOLS_OR_SYSTEM,
        },
    ),
    # With reasoning off, the prompt has no empty thought.
    "gemma-4-E4B-it": ("gemma-4-31B-it", {"'<|channel>thought\\n<channel|>'": "''"}),
}
_GEMMA_3 = """
{{- bos_token }}
{%- set system = messages[0].content + '\\n\\n' if messages[0].role == 'system' else '' %}
{%- for message in messages[1 if system else 0:] %}
    {%- if (message.role == 'user') != (loop.index is odd) %}
        {{- raise_exception('The user and the model must take turns.') }}
    {%- endif %}
    {{- '<start_of_turn>' + message.role.replace('assistant', 'model') + '\\n' }}
    {{- (system if loop.first else '') + message.content | trim + '<end_of_turn>\\n' }}
{%- endfor %}
{{- '<start_of_turn>model\\n' if add_generation_prompt else '' }}"""
"""It has no tools and no turn for the system, whose text starts the first message."""


def published_source(file):
    return peer(f"{FOLDER}/{file}.jinja").read_text(encoding="utf-8")


@cache
def source_of(release):
    if release == "gemma-3":
        return _GEMMA_3
    if release in _FILES:
        return published_source(_FILES[release])
    relative, changes = _CHANGES[release]
    source = source_of(relative)
    for old, new in changes.items():
        assert old in source, f"{relative}'s template no longer has {old}"
        source = source.replace(old, new)
    return source
