"""Whether a drafter was made for the model that it is to draft for."""

from collections.abc import Collection, Sequence

from magnitude.errors import CheckpointError, UnsupportedError
from magnitude.graph.graph import Taps
from magnitude.interfaces.drafter import DraftSource


def target_taps(
    source: DraftSource,
    *,
    width: int,
    vocabulary: int | None,
    families: Collection[str] | None = None,
    layers: int | None = None,
    tapped: Sequence[int] = (),
    padding: float = 0,
) -> Taps:
    """The target's taps, if it is of one of the `families` and has the sizes that the drafter
    expects, and the `tapped` layers. None is any. `padding` is the share of a vocabulary
    by which the two may differ."""
    taps, target = source.graph.taps, source.target
    refusal = f"{source.checkpoint.name} cannot draft for {target.name}"
    if families is not None and target.family not in families:
        raise CheckpointError(f"{refusal}: it was not made for a {target.family} model")
    if not taps:
        raise UnsupportedError(f"{refusal}: that model's plugin gives drafters no taps")
    for what, expected, found, slack in (
        ("a hidden size", width, taps.embedding.columns, 0),
        ("a vocabulary", vocabulary, taps.head.rows, padding),
        ("a layer count", layers, len(taps.layers), 0),
    ):
        if expected and abs(expected - found) > slack * found:
            raise CheckpointError(f"{refusal}: it was made for {what} of {expected}, not {found}")
    if missing := [index for index in tapped if not 0 <= index < len(taps.layers)]:
        raise CheckpointError(f"{refusal}: it reads layer {missing[0]} of {len(taps.layers)}")
    return taps
