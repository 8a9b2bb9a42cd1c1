"""The tower of Qwen3.5 and later: a vision transformer on the whole image, with learned positions
and 2D RoPE, whose patches are merged in fours by an MLP."""

from collections.abc import Iterator
from math import ceil, floor, isqrt, sqrt
from typing import TYPE_CHECKING

import numpy as np
from attrs import evolve, frozen

from magnitude.api import (
    POSITION_AXES,
    Checkpoint,
    Floats,
    Graph,
    ImageLayout,
    Tensor,
    UnsupportedError,
    VisionTower,
    Vit,
    VitNames,
    Weights,
    apply,
    axial_offsets,
    axial_rotary,
    embed,
    patches_of,
    projector_type,
    resized,
    rope,
    row_input,
)

if TYPE_CHECKING:
    from PIL.Image import Image

LEAST_TOKENS, MOST_TOKENS = 64, 2048
"""A screenshot of 1920 x 1080 takes 2,040, and so keeps its size."""
_PLACEHOLDER, _MERGE, _ROPE_BASE, _CORNERS = "<|image_pad|>", 2, 1e4, 4
_ROOTS = "model.visual.", "model.language_model.visual.", "visual.", "vision_tower."


@frozen
class _Parts:
    """What the two containers name or store differently."""

    kernel: Tensor
    bias: str
    positions: str
    merger: tuple[str, str, str]
    layers: VitNames


def build_tower(checkpoint: Checkpoint, weights: Weights) -> VisionTower | None:
    if checkpoint.container == "gguf":
        if (kind := projector_type(checkpoint)) != "qwen3vl_merger":
            raise UnsupportedError(f"a tower of the kind {kind[:80]!r} is not supported")
        # The converter writes the language model's epsilon.
        parts = _from_mmproj(vit := evolve(Vit.read(checkpoint, weights), epsilon=1e-6))
    elif root := next((r for r in _ROOTS if f"{r}pos_embed.weight" in weights), None):
        parts = _from_safetensors(vit := Vit.read(checkpoint, weights), root)
    else:
        return None
    if any("deepstack" in name for name in checkpoint.tensors):
        raise UnsupportedError("a tower with DeepStack layers is not supported")
    side = isqrt(weights.shape(parts.positions)[0])
    table = weights.tensor(parts.positions, side**2, vit.width)
    x = vit.embed_patches(parts.kernel, weights.tensor(parts.bias, vit.width))
    corners, shares = row_input("corners", _CORNERS), row_input("shares", _CORNERS)
    for corner in range(_CORNERS):
        x += embed(table, corners[corner]) * shares[corner]
    rotary = axial_rotary(vit.width // vit.heads, _ROPE_BASE)
    offsets = row_input("offsets", POSITION_AXES)
    x = vit.transform(x, parts.layers, lambda each: rope(each, rotary, offsets))
    norm, first, second = parts.merger
    hidden = apply("gelu", vit.project(row_input("patches", _MERGE**2 * vit.width), first))
    patching = _Patching(vit.patch_size, side)
    return VisionTower(
        placeholder=_PLACEHOLDER,
        lay_out=patching.lay_out,
        tiles=patching.tiles,
        encoder=Graph.encoder({"patches": vit.norm(x, norm)}, _MERGE**2 * MOST_TOKENS),
        projector=Graph.encoder({"embeddings": vit.project(hidden, second)}, MOST_TOKENS),
    )


def _from_mmproj(vit: Vit) -> _Parts:
    """A still image fills both of the kernel's slots for time, so they are added."""
    shape = vit.width, 3, vit.patch_size, vit.patch_size
    first, second = (vit.weights.tensor(f"v.patch_embd.weight{n}", *shape) for n in ("", ".1"))
    return _Parts(
        first.computed(lambda values: values + second.floats()),
        "v.patch_embd.bias",
        "v.position_embd.weight",
        ("v.post_ln", "mm.0", "mm.2"),
        VitNames(qkv=("attn_qkv",)),
    )


def _from_safetensors(vit: Vit, root: str) -> _Parts:
    name, size = f"{root}patch_embed.proj.weight", vit.patch_size
    shape = vit.width, 3, size, size
    if vit.weights.shape(name)[-1] == 3 != size:  # MLX puts the channels last.
        stored = vit.weights.tensor(name, vit.width, 2, size, size, 3)
        kernel = stored.computed(lambda values: np.moveaxis(values.sum(1), -1, 1), shape)
    else:
        stored = vit.weights.tensor(name, vit.width, 3, 2, size, size)
        kernel = stored.computed(lambda values: values.sum(2), shape)
    return _Parts(
        kernel,
        f"{root}patch_embed.proj.bias",
        f"{root}pos_embed.weight",
        (f"{root}merger.norm", f"{root}merger.linear_fc1", f"{root}merger.linear_fc2"),
        VitNames(
            layer=f"{root}blocks.{{}}.",
            norms=("norm1", "norm2"),
            qkv=("attn.qkv",),
            output="attn.proj",
            mlp=("mlp.linear_fc1", "mlp.linear_fc2"),
        ),
    )


@frozen
class _Patching:
    patch_size: int
    side: int
    """That of the table of positions."""

    def lay_out(self, width: int, height: int) -> ImageLayout:
        rows, columns = self._grid(width, height)
        text = f"<|vision_start|>{_PLACEHOLDER * (rows * columns)}<|vision_end|>"
        return ImageLayout(text, (rows, columns))

    def tiles(self, image: "Image") -> Iterator[dict[str, Floats]]:
        from PIL.Image import Resampling

        rows, columns = (_MERGE * count for count in self._grid(*image.size))
        size = columns * self.patch_size, rows * self.patch_size
        image = resized(image, size, Resampling.BICUBIC)
        pixels, places = patches_of(image, self.patch_size, _MERGE)
        # The table is interpolated bilinearly, with its corners at the image's.
        within = places * (self.side - 1) / np.array([rows - 1, columns - 1])
        first, steps = np.floor(within)[:, None], np.array([[0, 0], [0, 1], [1, 0], [1, 1]])
        corners = np.minimum(first + steps, self.side - 1) @ [self.side, 1]
        shares = (1 - abs(within[:, None] - first - steps)).prod(-1)
        offsets = axial_offsets(places)
        given = {"pixels": pixels, "corners": corners, "shares": shares, "offsets": offsets}
        yield {name: rows.astype(np.float32, copy=False) for name, rows in given.items()}

    def _grid(self, width: int, height: int) -> tuple[int, int]:
        """The rows and columns of tokens, by transformers' `smart_resize`. That refuses a very thin
        image, which is squeezed here."""
        unit = _MERGE * self.patch_size
        rows, columns = round(height / unit), round(width / unit)
        if rows * columns > MOST_TOKENS:
            scale = sqrt(height * width / (MOST_TOKENS * unit**2))
            rows, columns = (max(floor(size / scale / unit), 1) for size in (height, width))
        elif rows * columns < LEAST_TOKENS:
            scale = sqrt(LEAST_TOKENS * unit**2 / (height * width))
            rows, columns = (ceil(size * scale / unit) for size in (height, width))
        return min(rows, MOST_TOKENS), min(columns, MOST_TOKENS)
