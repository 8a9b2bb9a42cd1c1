"""State that outlives a step.

All state lives in pages. Layers with the same retention form a group, and one page holds every
layer of its group, so the engine forks, snapshots, restores and rolls back any kind of state by
moving page numbers, and a backend only has to commit, copy and release pages.
"""

from attrs import frozen

PAGE_ENTRIES = 64


@frozen
class Paged:
    """One entry for each `every` tokens, kept for the whole sequence."""

    every: int = 1

    @property
    def page_tokens(self) -> int:
        return PAGE_ENTRIES * self.every


@frozen
class Window:
    """One entry a token. Position p reads p - tokens + 1 to p; older pages are released."""

    tokens: int

    @property
    def page_tokens(self) -> int:
        return PAGE_ENTRIES


@frozen
class Recurrent:
    """One page a sequence, overwritten by every token, and read as zeros at position 0."""

    owner: str = ""
    """States of different owners have pages of their own, which are copied separately."""


Retention = Paged | Window | Recurrent


@frozen(eq=False)
class KVCache:
    """Keys and values of one attention layer."""

    heads: int
    key_dim: int
    value_dim: int
    retention: Paged | Window = Paged()
    latent: bool = False
    """Only keys are stored, and the first `value_dim` values of a key serve as its value."""
    sensitive: bool = False
    """The cache's values keep as many bits as keys do."""

    @property
    def entry_values(self) -> int:
        return self.heads * (self.key_dim + (0 if self.latent else self.value_dim))

    @property
    def every(self) -> int:
        """Entry j is written by position (j + 1) * every - 1, and is visible from there on."""
        return self.retention.every if isinstance(self.retention, Paged) else 1


@frozen(eq=False)
class RecurrentState:
    """`size` float32 values, in an order that is the backend's own."""

    size: int
    retention: Recurrent = Recurrent()


State = KVCache | RecurrentState
