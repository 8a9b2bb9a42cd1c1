"""A DeepSeek's settings, in one form whatever the container."""

import math
from typing import Literal

from attrs import evolve, frozen

from magnitude.api import (
    Checkpoint,
    CheckpointError,
    Config,
    Rotary,
    Routing,
    UnsupportedError,
    is_mtp_file,
)

Scoring = Literal["softmax", "sigmoid", "sqrtsoftplus"]

MAX_HEAD_DIM = 1024
MAX_CHOSEN_ENTRIES = 1 << 16
MAX_COMPANION_LAYERS = 1024
MAX_RATIO = 1024
MAX_STREAMS = 16
MAX_SINKHORN_ITERATIONS = 100
MAX_CONTEXT = 1 << 22
"""Compressors work out their place in a group from the position, as a float32."""


@frozen(kw_only=True)
class Indexer:
    heads: int
    head_dim: int
    chosen: int


@frozen(kw_only=True)
class LatentAttention:
    """Multi-head latent attention (MLA), as in V2 to V3.2."""

    heads: int
    query_rank: int
    """`q_lora_rank`, or 0 where queries come straight from the residual."""
    rank: int
    content_dim: int
    """The part of each query and key that is not rotated."""
    value_dim: int
    rotary: Rotary
    """The RoPE of the rotated part alone."""
    scale_gain: float
    indexer: Indexer | None

    def __attrs_post_init__(self) -> None:
        if self.indexer and not self.query_rank:
            raise CheckpointError("an indexer needs a q_lora_rank")
        if self.indexer:
            _check_rotation(self.rotary, self.indexer.head_dim)


@frozen(kw_only=True)
class Streams:
    count: int
    iterations: int
    eps: float
    single_pass: bool
    """A block reads the streams by weights that the block before it worked out."""


@frozen
class Compression:
    ratio: int
    indexed: bool
    """An indexer chooses among entries. In V4, each then also pools the group before its own."""


@frozen(kw_only=True)
class Candidates:
    """The indexers after `layer` search only the blocks of entries that its indexer ranks best."""

    layer: int
    blocks: int
    block_size: int


@frozen(kw_only=True)
class Sharing:
    """In V4.1, a layer uses the latest entries that were written, and the latest choice."""

    writers: frozenset[int]
    choosers: frozenset[int]
    candidates: Candidates | None


@frozen(kw_only=True)
class CompressedAttention:
    """V4's attention over a window and compressed entries."""

    heads: int
    head_dim: int
    query_rank: int
    output_groups: int
    output_rank: int
    window: int
    compressions: tuple[Compression | None, ...]
    """Each layer's compression."""
    window_rotary: Rotary
    """The RoPE of the rotated part alone, in layers that have nothing but their window."""
    compressed_rotary: Rotary
    indexer: Indexer | None
    """None if no layer has compressed entries."""
    sharing: Sharing | None
    """None in V4, whose layers each have their own entries, and normalize their queries."""
    streams: Streams
    """This attention comes with several residual streams."""

    def __attrs_post_init__(self) -> None:
        if self.heads * self.head_dim % self.output_groups:
            raise CheckpointError(
                f"{self.heads} heads cannot be split into {self.output_groups} output groups"
            )
        _check_rotation(self.window_rotary, self.head_dim)
        if self.indexer:
            _check_rotation(self.compressed_rotary, min(self.head_dim, self.indexer.head_dim))


@frozen(kw_only=True)
class Experts(Routing):
    intermediate_size: int
    shared: int
    scoring: Scoring
    single_as_scored: bool
    """If a token has only one expert, its weight is not renormalized to 1."""
    biased: bool
    """A bias, added to the scores only to choose by, is required rather than merely allowed."""
    hashed_layers: frozenset[int] = frozenset()
    limits: tuple[tuple[float, float], ...] = ()
    """Each layer's SwiGLU limits for routed and shared experts; empty if there are none."""


@frozen(kw_only=True)
class Settings:
    vocab_size: int
    context: int
    hidden_size: int
    layers: int
    prediction_layers: int
    """The MTP layers, stored after the model's own and only of use in drafting."""
    eps: float
    attention: LatentAttention | CompressedAttention
    intermediate_sizes: tuple[int, ...]
    """Each layer's MLP size, should it be dense."""
    experts: Experts | None
    may_tie: bool

    def for_drafter(self) -> "Settings":
        """A drafter's layers are each a layer 0 like the last, neither hashed nor compressed."""
        attention, experts = self.attention, self.experts
        if isinstance(attention, CompressedAttention):
            attention = evolve(attention, compressions=(None,))
        if experts:
            experts = evolve(experts, hashed_layers=frozenset(), limits=experts.limits[-1:])
        return evolve(
            self,
            attention=attention,
            experts=experts,
            intermediate_sizes=self.intermediate_sizes[-1:],
        )


def layer_count(config: Config, key: str, checkpoint: Checkpoint) -> int:
    most = MAX_COMPANION_LAYERS if is_mtp_file(checkpoint) else len(checkpoint.tensors)
    if (layers := config.count(key)) > most:
        raise CheckpointError(f"{checkpoint.name} has too few tensors for a {key} of {layers}")
    return layers


def each_layer(config: Config, key: str, layers: int) -> list[Config]:
    if listed := config.items(key, length=layers):
        return listed
    raise CheckpointError(f"the model's settings lack {key}")


def compression(ratio: int) -> Compression | None:
    """An item of `compress_ratios`, where the number also names the kind of layer."""
    if ratio not in (0, 4, 128):
        raise unsupported(f"{ratio} in compress_ratios")
    return Compression(ratio, indexed=ratio == 4) if ratio else None


def scale_gain(factor: float, weight: float) -> float:
    """YaRN's m², by which latent attention scales its scores at every length."""
    return (1 + weight * math.log(max(factor, 1))) ** 2


def unsupported(what: str) -> UnsupportedError:
    return UnsupportedError(f"{what[:120]} is not supported in a DeepSeek model")


def _check_rotation(rotary: Rotary, head_dim: int) -> None:
    if rotary.head_dim > head_dim:
        raise CheckpointError(f"RoPE cannot rotate {rotary.head_dim} values of {head_dim}")
