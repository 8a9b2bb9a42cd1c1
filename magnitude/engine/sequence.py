"""What the scheduler knows of a request."""

from collections.abc import Sequence

from attrs import define, field

from magnitude.kvcache.state import SequenceState, Snapshot


@define(eq=False)
class TokenSequence:
    """Tokens to compute. After a step that reaches their end, the owner appends or removes."""

    tokens: list[int]
    wanted: int
    """The first position whose output is still needed. Earlier ones only build state."""
    origin: Snapshot | None = None
    """State for a prefix of `tokens[:wanted]`. Borrowed: if it was released, it is recomputed."""
    boundaries: Sequence[int] | None = None
    """As in `Request`. With None, the sequence neither uses the prefix cache nor adds to it."""
    state: SequenceState | None = field(default=None, init=False)
    """None while the sequence waits."""
    draft: Sequence[int] = field(default=(), init=False)
    """Guesses that the last step computed after `tokens`, until the owner settles them."""
    cached: int | None = field(default=None, init=False)
    """How many tokens its state held when it first ran."""
    diverged_at: int | None = field(default=None, init=False)
