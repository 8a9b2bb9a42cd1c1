"""What one reply may hold, for its parser and its grammar."""

from collections.abc import Callable, Mapping, Sequence
from typing import Literal

from attrs import field, frozen

from magnitude.chat.conversation import Tool
from magnitude.chat.syntax import Calls, Section


@frozen(kw_only=True)
class Expectation:
    thought: Section | None = None
    reasoning: Literal["open", "possible", "over"] = "over"
    """Where the prompt left it."""
    answer: Section | None = None
    """What some families write around an answer."""
    syntaxes: Sequence[Calls] = ()
    """The model's own, then those that it may drift into. Empty if nothing may be called."""
    after_text: Calls | None = None
    """The one of `syntaxes` that the model uses after some text."""
    tools: Mapping[str, Tool] = field(factory=dict)
    """Those that may be called."""
    parallel: bool = True
    constrained: bool = False
    """A grammar shapes the answer."""
    must_call: bool = False
    allows: Callable[[str], bool] = lambda reply: True
    """Whether that grammar allows a whole reply."""
    structured: bool = False
    """The answer is JSON, so no call can be inside it."""
    spellings: Mapping[int, str] = field(factory=dict)
    """The control tokens that the reply may hold, by the code of the character that stands in."""
    special: str = ""
    """The characters of those that are never ordinary text."""
