"""Whether a drafter was made for the model that it is to draft for."""

from collections.abc import Collection, Sequence

from magnitude.drafter import DraftSource
from magnitude.errors import CheckpointError
from magnitude.graph.graph import Taps


def target_taps(
    source: DraftSource,
    *,
    families: Collection[str],
    width: int,
    vocabulary: int,
    layers: int | None = None,
    tapped: Sequence[int] = (),
) -> Taps:
    """The target's taps, if it is of one of the `families` and has the sizes that the drafter
    expects, and the `tapped` layers."""
    taps, target = source.graph.taps, source.target
    refusal = f"{source.checkpoint.name} cannot draft for {target.name}"
    if not taps or target.family not in families:
        raise CheckpointError(f"{refusal}: it was not made for a {target.family} model")
    for what, expected, found in (
        ("a hidden size", width, taps.embedding.columns),
        ("a vocabulary", vocabulary, taps.head.rows),
        ("a layer count", layers or len(taps.layers), len(taps.layers)),
    ):
        if expected != found:
            raise CheckpointError(f"{refusal}: it was made for {what} of {expected}, not {found}")
    if missing := [index for index in tapped if not 0 <= index < len(taps.layers)]:
        raise CheckpointError(f"{refusal}: it reads layer {missing[0]} of {len(taps.layers)}")
    return taps
