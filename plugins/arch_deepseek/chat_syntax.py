"""How DeepSeek models reason and call tools. The bars are U+FF5C."""

from magnitude.api import CallSyntax


def _markup(group: str) -> CallSyntax:
    parameter = '<｜DSML｜parameter name="$key" string="{}">$value</｜DSML｜parameter>\n'
    return CallSyntax(
        call='<｜DSML｜invoke name="$name">\n$arguments</｜DSML｜invoke>',
        group=f"\n\n<｜DSML｜{group}>\n$calls\n</｜DSML｜{group}>",
        separator="\n",
        argument=parameter.format("true"),
        json_argument=parameter.format("false"),
    )


REASONING = "<think>$text</think>"
CALLS = (
    _markup("tool_calls"),  # V4
    _markup("function_calls"),  # V3.2
    CallSyntax(  # V3.1
        call="<｜tool▁call▁begin｜>$name<｜tool▁sep｜>$arguments<｜tool▁call▁end｜>",
        group="<｜tool▁calls▁begin｜>$calls<｜tool▁calls▁end｜>",
    ),
)
