"""Chooses a GEMV's kernel, and the size of its blocks."""

from bisect import bisect_left
from collections.abc import Sequence
from functools import partial

from attrs import frozen

from magnitude.api import Choice, ceil_div, round_up

from ...gpu import Space
from ..layout import TILE_COLUMNS, TILE_ROWS, Tile
from ..source import Blocks, Code, KernelWriter, struct
from .context import FEW_ROWS, GEMV_EIGHTS, Context, CudaGridOp
from .gemv_fusion import MOST_MIXING_WARPS, GemvFusion

ROOM_FOR_STAGING = 160 << 10
"""With less shared memory, staged inputs leave room for fewer blocks than registers do."""
_STAGED_TOKEN_BYTES = 2 * TILE_COLUMNS + 64
_FIXED_POINT_BYTES = 2 * TILE_COLUMNS + 80
_STREAMING_ROOM = 81 << 10
"""Half of the shared memory that `Chip.carveout` sets aside. With all of it, the L1 cache would be
too small for the plain kernel's loads."""
_MOST_STREAMED_STRIPS, _MOST_DEPTH = 16, 16
_STREAMED_KIB = range(2, 1025, 2)
_MOST_KIB_BY_DEFAULT = 256
"""Longer kernels gain little from their neighbours, and the plain one reads memory in order."""


@frozen
class Section:
    name: str
    """Of a template in kernels/, and of its header."""
    config: Code
    blocks: Blocks
    shared_bytes: int


@frozen(kw_only=True, eq=False)
class Gemv:
    context: Context
    fused: GemvFusion
    formats: Sequence[Tile]
    strips: int
    tiles: int
    slots: int
    routed: bool

    @property
    def mixed(self) -> int:
        """The slots that one block adds up."""
        return self.slots if self.fused.routing_weights else 1

    @property
    def can_stream(self) -> bool:
        one_token = self.routed or self.context.rows == 1
        return self.context.chip.streams and one_token and all(tile.group for tile in self.formats)

    @property
    def tile_bytes(self) -> int:
        return sum(tile.nbytes for tile in self.formats)

    def streamed_strips(self, kib: int) -> int:
        fitting = (kib << 10) // (self.mixed * self.tiles * self.tile_bytes)
        most = max(min(fitting, _MOST_STREAMED_STRIPS), 1)
        return ceil_div(self.strips, ceil_div(self.strips, most))

    def blocks(self, rows: int, strips: int, tokens: int) -> int:
        return ceil_div(self.strips, strips) * self.slots // self.mixed * ceil_div(rows, tokens)

    def section(self, kernel: KernelWriter, choice: Choice, early_indices: bool) -> Section:
        streams = self.can_stream and choice.get("streaming")
        if streams and (section := self._streaming(kernel, choice, early_indices)):
            return section
        return self._plain(kernel, choice, early_indices)

    def _streaming(
        self, kernel: KernelWriter, choice: Choice, early_indices: bool
    ) -> Section | None:
        """None if the inputs and tiles are too large."""
        warps = choice.get("warps", 8)
        strips = self.streamed_strips(choice["kib"] // choice["streaming"])
        units, team = self.mixed * strips, min(warps, self.tiles)
        fixed = self.mixed * self.tiles * _FIXED_POINT_BYTES + self.fused.shared_bytes(1, strips)
        fixed += 4 * TILE_ROWS * len(self.formats) * units * team + 16
        each, turns = warps * (self.tile_bytes + 8), ceil_div(units * self.tiles, warps)
        if (depth := min((_STREAMING_ROOM - fixed) // each, turns, _MOST_DEPTH)) < 1:
            return None
        _occupy(kernel, warps, together=16 // warps)
        config = struct("Streaming", strips=strips, depth=depth, early_indices=early_indices)
        blocks = partial(self.blocks, strips=strips, tokens=1)
        return Section("streaming_gemv", config, blocks, fixed + depth * each)

    def _plain(self, kernel: KernelWriter, choice: Choice, early_indices: bool) -> Section:
        """`resident` warps are to fit on a multiprocessor, if the tiles leave registers for it."""
        eights = 1 if self.routed else GEMV_EIGHTS[self.context.rows]
        split = min(choice["split"], choice.get("warps", 8), 1 << (self.tiles - 1).bit_length())
        warps = split * self.slots if self.fused.routing_weights else choice["warps"]
        strips, tokens = warps // (split * self.mixed), 1 if self.routed else 8 * eights
        registers = sum(tile.registers for tile in self.formats)
        other_registers = 8 * (1 + len(self.formats)) + 16 * eights
        resident = min(choice["resident"], 2048 // round_up(registers + other_registers, 8))
        together = max(resident // warps, 1)
        room = min(2048 // (together * warps), 255) - other_registers
        depth = max(min(choice["depth"], room // registers), 1)
        refills = self.tiles > split * depth
        staged = bool(choice["staged"]) and refills and eights <= 2 and not self.routed
        _occupy(kernel, warps, together)
        config = struct(
            "GemvConfig",
            split=split,
            depth=depth,
            eights=eights,
            staged=staged,
            early_indices=early_indices,
        )
        parts = 4 * len(self.formats) * tokens * TILE_ROWS
        each_warp = max(parts, (tokens if staged else 1) * _STAGED_TOKEN_BYTES)
        shared_bytes = warps * each_warp + self.fused.shared_bytes(tokens, strips)
        blocks = partial(self.blocks, strips=strips, tokens=tokens)
        return Section("plain_gemv", config, blocks, shared_bytes)


@frozen(eq=False, kw_only=True)
class GemvOp(CudaGridOp):
    """Its parameters depend on all of a kernel's GEMVs, so they come from `gemv_space`."""

    gemv: Gemv


def _occupy(kernel: KernelWriter, warps: int, together: int) -> None:
    kernel.threads = 32 * warps
    kernel.blocks_together = together if kernel.empty else min(kernel.blocks_together, together)


def gemv_space(gemvs: Sequence[Gemv]) -> Space:
    """The parameters of a kernel that has these GEMVs."""
    first, context = gemvs[0], gemvs[0].context
    chip, few_rows = context.chip, context.rows <= FEW_ROWS
    blocks = sum(each.slots * ceil_div(each.strips * min(each.tiles, 8), 8) for each in gemvs)
    one_wave = blocks <= 2 * chip.multiprocessors
    if first.fused.routing_weights:  # A block that mixes has `split` warps for each slot.
        blocks_of = {"split": [n for n in (2, 1, 4) if n * first.slots <= MOST_MIXING_WARPS]}
    else:
        # Where each warp would have one tile, taking two can save a second wave.
        halved = chip.streams and context.rows == FEW_ROWS and first.tiles == 8 and not first.routed
        halved &= 4 < blocks / chip.multiprocessors <= 6
        blocks_of = {"warps": [8, 4], "split": [4, 8, 2] if halved else [8, 4, 2]}
    return {
        **_streaming_space([each for each in gemvs if each.can_stream], one_wave),
        "staged": (1, 0) if chip.shared_bytes >= ROOM_FOR_STAGING and few_rows else (0, 1),
        **blocks_of,
        "depth": (2, 1) if one_wave else (1, 2),
        "resident": (16, 24) if one_wave else (24, 16, 20, 32),
    }


def _streaming_space(gemvs: Sequence[Gemv], one_wave: bool) -> Space:
    """With `kib` KiB of weights in each block, every multiprocessor gets one, when a step has half
    of its program's rows, or `FEW_ROWS` if that is fewer. `streaming` divides that size, or is 0
    for the plain kernel."""
    if not gemvs:
        return {}
    context = gemvs[0].context
    rows = min(ceil_div(context.rows, 2), FEW_ROWS)

    def fits(kib: int) -> bool:
        blocks = (each.blocks(rows, each.streamed_strips(kib), 1) for each in gemvs)
        return sum(blocks) <= context.chip.multiprocessors

    kib = _STREAMED_KIB[bisect_left(_STREAMED_KIB[:-1], True, key=fits)]
    if rows > 1:
        order = 1, 0, 2
    elif one_wave:  # The plain kernel then has all its weights in registers before it waits.
        order = 0, 1, 2
    elif all(tile.has_table for each in gemvs for tile in each.formats):
        order = 2, 1, 0  # Looking codes up takes longer than reading them, and needs more warps.
    else:
        gains = kib <= _MOST_KIB_BY_DEFAULT and not gemvs[0].fused.routing_weights
        order = (1, 0, 2) if gains else (0, 1, 2)
    return {"streaming": order, "kib": (kib,)}
