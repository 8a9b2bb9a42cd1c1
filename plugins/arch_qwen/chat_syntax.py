"""How Qwen models call tools."""

from magnitude.api import CallSyntax

_PARAMETER = "<parameter=$key>\n$value\n</parameter>\n"

CALLS = (
    # Qwen3-Coder, and Qwen3.5 on.
    CallSyntax(
        call="<tool_call>\n<function=$name>\n$arguments</function>\n</tool_call>",
        group="\n\n$calls",
        separator="\n",
        argument=_PARAMETER,
    ),
    # Qwen2.5 and Qwen3.
    CallSyntax(
        call='<tool_call>\n{"name": "$name", "arguments": $arguments}\n</tool_call>',
        group="\n$calls",
        separator="\n",
    ),
    # No template writes this, but a model can forget the opening tag.
    CallSyntax(
        call="<function=$name>\n$arguments</function>\n</tool_call>",
        group="\n\n$calls",
        argument=_PARAMETER,
    ),
)
