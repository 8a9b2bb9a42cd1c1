"""What an architecture plugin contributes."""

import re
from collections.abc import Callable, Mapping
from typing import Any

from attrs import Attribute, field, frozen

from magnitude.checkpoint.base import Checkpoint
from magnitude.graph.graph import Graph
from magnitude.weights.source import Weights

THINK_TAGS = "<think>\n$text\n</think>\n\n"


def _holding(*slots: str) -> Callable[[object, "Attribute[Any]", str | None], None]:
    def check(_: object, attribute: "Attribute[Any]", pattern: str | None) -> None:
        if pattern is None:
            return
        if re.findall(r"\$\w+", pattern) != list(slots):
            raise ValueError(f"{attribute.name} must hold {', then '.join(slots)}: {pattern!r}")
        fixed = re.split(r"\$\w+", pattern)
        if attribute.name != "group" and not (fixed[0].strip() and fixed[-1].strip()):
            raise ValueError(f"{attribute.name} must start and end with fixed text: {pattern!r}")
        if "$key$value" in pattern:
            raise ValueError(f"{attribute.name} must part $key from $value: {pattern!r}")

    return check


@frozen(kw_only=True)
class CallSyntax:
    """How a family writes tool calls. The parser and the grammar are both derived from it.

    Patterns are spelled as the chat template writes them. Arguments are one JSON object, unless
    `argument` or `quote` says otherwise.
    """

    call: str = field(validator=_holding("$name", "$arguments"))
    """One call. Unless it or `group` starts with `<`, a call can only start the answer."""
    group: str = field(default="$calls", validator=_holding("$calls"))
    """All the calls of a reply, with the white space that parts them from the text before."""
    separator: str = ""
    """White space between two calls."""
    argument: str | None = field(default=None, validator=_holding("$key", "$value"))
    """One argument. A string is written as it is, and any other value as JSON."""
    json_argument: str | None = field(default=None, validator=_holding("$key", "$value"))
    """Replaces `argument` for values that are not strings."""
    quote: str | None = None
    """Arguments are like JSON, with sorted bare keys, and unescaped strings between two of this."""


@frozen(kw_only=True)
class Architecture:
    name: str
    families: tuple[str, ...]
    """The values of `Checkpoint.family` that it builds."""
    build: Callable[[Checkpoint, Weights], Graph]
    stop_tokens: tuple[str, ...] = ()
    """Tokens that end a turn, even where a checkpoint forgets to say so or to mark them special."""
    start_token: str | None = None
    """A token that every text must start with, whatever the checkpoint's tokenizer says."""
    sampling: Mapping[str, float] = field(factory=dict, hash=False)
    """Defaults for a checkpoint that states none, keyed by the field names of `Sampling`."""
    ignored_tensors: tuple[str, ...] = ()
    """Shell patterns of tensors that the graph may leave unused."""
    reasoning: str = field(default=THINK_TAGS, validator=_holding("$text"))
    """How a reply's reasoning is written. Used if the chat template holds its closing tag."""
    calls: tuple[CallSyntax, ...] = ()
    """The first that the chat template writes is the model's own. Replies may drift into others."""
