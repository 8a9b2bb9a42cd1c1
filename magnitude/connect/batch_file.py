"""Passes arguments through a batch file, as which npm installs every program on Windows.

cmd.exe reads the line before the program does. It knows no backslash before a quote, acts on `&`,
`|`, `<`, `>` and `^` outside quotes, and expands `%NAME%` even inside them.
"""

import re
from collections.abc import Sequence

from magnitude.errors import OptionError

SUFFIXES = (".cmd", ".bat")
_PLAIN = re.compile(r"[A-Za-z0-9_.:/\\@+-]+")
_PERCENT = "%%cd:~,%"
"""A percent sign, then none of the characters of a variable. No name can start at that sign."""


def command_line(program: str, arguments: Sequence[str]) -> str:
    """For cmd.exe, with the extensions that `_PERCENT` needs and no expansion of `!NAME!`."""
    if any(re.search("[\r\n]", argument) for argument in arguments):
        raise OptionError(
            f"{program} is a batch file, so its arguments cannot hold a line break: "
            "pipe the text in instead"
        )
    return f'cmd.exe /d /e:on /v:off /s /c "{" ".join(map(_quoted, [program, *arguments]))}"'


def _quoted(argument: str) -> str:
    if _PLAIN.fullmatch(argument):
        return argument
    # The program halves the backslashes before a quote, and takes two quotes for one.
    argument = re.sub(r'(\\+)(?="|\Z)', r"\1\1", argument)
    return '"' + argument.replace('"', '""').replace("%", _PERCENT) + '"'
