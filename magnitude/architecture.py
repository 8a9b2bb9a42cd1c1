"""What an architecture plugin contributes."""

from collections.abc import Callable, Mapping

from attrs import field, frozen

from magnitude.checkpoint.base import Checkpoint
from magnitude.graph.graph import Graph
from magnitude.weights.source import Weights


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
