"""What a plugin may do while the server runs. Each does nothing until `--enable` names it."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from attrs import Attribute, field, frozen

from magnitude.weights.formats import Floats

MAX_TOOL_SECONDS = 60

Adjust = Callable[[Sequence[int], Sequence[int], Floats], None]


@frozen(kw_only=True)
class ThrottlePolicy:
    name: str
    start: Callable[[], Callable[[], float]]
    """Called once, and may raise `UnsupportedError`. Its result is asked four times a second, on a
    thread of its own, for the largest share of the time to spend computing, from 0 to 1."""


@frozen(kw_only=True)
class LogitsProcessor:
    name: str
    start: Callable[[Sequence[bytes]], Adjust]
    """Called once for a loaded model, with the spelling of each column of its logits.

    Its result takes a request's prompt, its output so far and the next token's logits, and changes
    those in place. It serves all requests in turn on the engine thread, so it must be quick, and
    depend on its arguments alone.
    """


def _seconds(_: object, __: "Attribute[float]", seconds: float) -> None:
    if not 0 < seconds <= MAX_TOOL_SECONDS:
        raise ValueError(f"a tool's seconds must be above 0 and at most {MAX_TOOL_SECONDS}")


@frozen(kw_only=True)
class InlineTool:
    """A tool that the server answers itself, in the middle of a reply."""

    name: str
    description: str
    parameters: Mapping[str, Any]
    """A JSON schema for the model to read. The arguments may not fit it: check them."""
    run: Callable[[Mapping[str, Any]], str]
    """Each call has a thread of its own. The model is told of any exception, with its message."""
    seconds: float = field(default=10.0, validator=_seconds)
    """After this the model is told that the call failed. The thread is left to end by itself."""


Control = ThrottlePolicy | LogitsProcessor | InlineTool
