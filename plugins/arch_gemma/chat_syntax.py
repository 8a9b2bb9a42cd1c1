"""How Gemma 4 reasons and calls tools. Gemma 3 has a syntax for neither."""

from magnitude.api import CallSyntax

_QUOTE = '<|"|>'

REASONING = "<|channel>thought\n$text\n<channel|>"
CALLS = (
    CallSyntax(call="<|tool_call>call:$name$arguments<tool_call|>", quote=_QUOTE),
    # No template writes these, but a model can forget a part of the opening.
    CallSyntax(call="<|tool_call>$name$arguments<tool_call|>", quote=_QUOTE),
    CallSyntax(call="call:$name$arguments<tool_call|>", quote=_QUOTE),
)
