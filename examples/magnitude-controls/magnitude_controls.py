"""magnitude serve MODEL --enable calculate --enable no-emoji --enable battery"""

import ast
import math
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import psutil

from magnitude.api import Floats, InlineTool, LogitsProcessor, ThrottlePolicy, hookimpl

OPERATORS: dict[type, Callable[[float, float], float]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
}


def calculate(arguments: Mapping[str, Any]) -> str:
    expression = arguments.get("expression")
    if not isinstance(expression, str) or len(expression) > 200:
        raise ValueError("expression must be a string of at most 200 characters")
    return str(evaluate(ast.parse(expression.strip(), mode="eval").body))


def evaluate(node: ast.expr) -> float:
    """Not `eval`: whoever writes a prompt can choose what the model sends here."""
    match node:
        case ast.Constant(value=int(number) | float(number)):
            return number
        case ast.UnaryOp(op=ast.USub(), operand=operand):
            return -evaluate(operand)
        case ast.BinOp(left=left, op=op, right=right) if type(op) in OPERATORS:
            return OPERATORS[type(op)](evaluate(left), evaluate(right))
    raise ValueError("use only numbers, + - * / and parentheses")


CALCULATE = InlineTool(
    name="calculate",
    description="Works out an arithmetic expression with + - * / and parentheses.",
    parameters={
        "type": "object",
        "properties": {"expression": {"type": "string"}},
        "required": ["expression"],
    },
    run=calculate,
)


def without_emoji(spellings: Sequence[bytes]) -> Callable[..., None]:
    """In UTF-8 this byte starts most emoji, and a few rare scripts. Tokens may split characters."""
    banned = [token for token, spelling in enumerate(spellings) if 0xF0 in spelling]

    def adjust(prompt: Sequence[int], output: Sequence[int], logits: Floats) -> None:
        logits[banned] = -math.inf

    return adjust


NO_EMOJI = LogitsProcessor(name="no-emoji", start=without_emoji)


def share_on_battery() -> float:
    battery = psutil.sensors_battery()
    return 0.3 if battery and battery.power_plugged is False else 1


BATTERY = ThrottlePolicy(name="battery", start=lambda: share_on_battery)


@hookimpl
def register_inline_tools(register: Callable[[InlineTool], None]) -> None:
    register(CALCULATE)


@hookimpl
def register_logits_processors(register: Callable[[LogitsProcessor], None]) -> None:
    register(NO_EMOJI)


@hookimpl
def register_throttle_policies(register: Callable[[ThrottlePolicy], None]) -> None:
    register(BATTERY)
