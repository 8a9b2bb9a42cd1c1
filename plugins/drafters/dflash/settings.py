"""A block drafter's settings, in one form whatever its packaging."""

from typing import NoReturn

from attrs import frozen

from magnitude.api import (
    Checkpoint,
    CheckpointError,
    Config,
    Paged,
    Rotary,
    UnsupportedError,
    Window,
)

from .names import Names

LIMIT = 1024
"""The limit on counts that the graph grows with, before any tensor can contradict them."""


@frozen
class LayerKind:
    retention: Paged | Window
    causal: bool


@frozen(kw_only=True)
class Refinements:
    """What DFlash2 adds."""

    kernel_size: int
    group_size: int
    rank: int
    candidates: int

    @classmethod
    def read(cls, config: Config) -> "Refinements | None":
        if "conv_kernel_size" not in config and "selector_rank" not in config:
            return None
        return cls(
            kernel_size=config.count("conv_kernel_size", most=LIMIT),
            group_size=config.count("conv_group_size"),
            rank=config.count("selector_rank"),
            candidates=config.count("selector_top_k", most=LIMIT),
        )


@frozen(kw_only=True)
class Settings:
    names: Names
    hidden_size: int
    intermediate_size: int
    heads: int
    kv_heads: int
    eps: float
    rotary: Rotary
    layers: tuple[LayerKind, ...]
    block: int
    mask: int
    skips_first: bool
    taps: tuple[int, ...]
    """The target's layers whose outputs it reads, from 0; -1 is the embedding."""
    target_layers: int | None
    vocab_size: int | None
    embedding_scale: float | None
    """The embedding's scale, or None for the target's own."""
    logit_scale: float
    softcap: float
    refinements: Refinements | None


def refuse(checkpoint: Checkpoint, option: str) -> NoReturn:
    raise UnsupportedError(f"the drafter {checkpoint.name} uses {option}, which is not supported")


def check_consistent(s: Settings, checkpoint: Checkpoint) -> None:
    windows = [kind.retention for kind in s.layers if isinstance(kind.retention, Window)]
    if any(window.tokens < s.block for window in windows):
        refuse(checkpoint, "a sliding_window shorter than its block")
    if s.heads % s.kv_heads:
        raise CheckpointError(
            f"{s.heads} attention heads cannot share {s.kv_heads} key-value heads"
        )
    if s.refinements and s.hidden_size % s.refinements.group_size:
        raise CheckpointError(
            f"the drafter's conv_group_size does not divide its {s.hidden_size} values"
        )
    if not s.taps:
        raise CheckpointError(f"the drafter {checkpoint.name} names no layers of its target")
