#!/usr/bin/env python3
"""Write the reference part of docs/cli.md from the commands. Run it with .venv's Python."""

import inspect
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from typer.main import get_command

from magnitude.cli.app import app
from magnitude.cli.options import engine_flags

PAGE = Path(__file__).parents[1] / "docs" / "cli.md"
START, END = "<!-- scripts/cli_reference.py writes from here -->", "<!-- to here -->"
ENGINE = inspect.signature(engine_flags).parameters
HEADER = ["| Option | Meaning |", "|---|---|"]


def commands(group: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, command in group.commands.items():
        if hasattr(command, "commands"):
            yield from commands(command, f"{prefix}{name} ")
        else:
            yield prefix + name, command


def row(option: Any) -> str:
    flag = " / ".join([*option.opts, *option.secondary_opts])
    value = (
        "" if option.is_flag else option.metavar if option.default in (None, "") else option.default
    )
    return f"| `{f'{flag} {value}'.strip()}` | {option.help}{' Repeatable.' * option.multiple} |"


def argument_usage(argument: Any) -> str:
    bracketed = argument.required or argument.metavar.startswith("[")
    return argument.metavar if bracketed else f"[{argument.metavar}]"


def section(name: str, command: Any, engine: dict[str, Any]) -> list[str]:
    """One command. `engine` has the engine options, which it names but does not explain."""
    usage, rows, shared, defaults = [f"magnitude {name}"], [], [], []
    for each in command.params:
        if each.param_type_name == "argument":
            usage.append(argument_usage(each))
        elif each.name == "as_json":
            usage.append("[--json]")
        elif each.name in engine and each.help == engine[each.name].help:
            shared.append(f"`{each.opts[0]}`")
            if each.default != engine[each.name].default:
                defaults.append(f"`{each.opts[0]} {each.default}`")
        else:
            rows.append(row(each))
    text = " ".join(inspect.cleandoc(command.help).partition("\n\n")[0].split())
    if shared:
        text += f" Engine options: {'all' if len(shared) == len(engine) else ', '.join(shared)}"
        text += f", by default with {' and '.join(defaults)}." if defaults else "."
    table = [*HEADER, *rows, ""] if rows else []
    return [f"### {name}", "", f"`{' '.join(usage)}`: {text}", "", *table]


def reference() -> str:
    found = dict(commands(get_command(app)))
    engine = {option.name: option for option in found["serve"].params if option.name in ENGINE}
    lines = ["## Commands", "", "An option is shown with its default, if it has one.", ""]
    for name, command in found.items():
        lines += section(name, command, engine)
    return "\n".join([*lines, "## Engine options", "", *HEADER, *map(row, engine.values())])


def updated(page: str) -> str:
    before, after = page[: page.index(START)], page[page.index(END) :]
    return f"{before}{START}\n\n{reference()}\n\n{after}"


if __name__ == "__main__":
    PAGE.write_text(updated(PAGE.read_text("utf-8")), "utf-8", newline="\n")
