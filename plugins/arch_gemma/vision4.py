"""Gemma 4's towers. Most sizes have a transformer much like the decoder, with 2D RoPE, whose
patches are averaged in nines. The 12B has none, and projects patches nine times as large."""

from collections.abc import Iterator
from itertools import count, takewhile
from math import floor, isqrt, sqrt
from typing import TYPE_CHECKING

import numpy as np
from attrs import frozen

from magnitude.api import (
    POSITION_AXES,
    Checkpoint,
    CheckpointError,
    Config,
    EncoderAttention,
    FloatFormat,
    Floats,
    Graph,
    ImageLayout,
    Tensor,
    UnsupportedError,
    Value,
    VisionTower,
    Weights,
    apply,
    axial_offsets,
    axial_rotary,
    embed,
    layer_norm,
    linear,
    maximum,
    minimum,
    patches_of,
    projector_type,
    resized,
    rms_norm,
    rope,
    round_up,
    row_input,
)

from .settings import IMAGE_TOKENS, PLACEHOLDER

if TYPE_CHECKING:
    from PIL.Image import Image

BUDGETS = 280, 560, IMAGE_TOKENS[4]
"""Token counts that the models were trained with. An image gets the first that holds its pixels."""
_MERGE, _ROPE_BASE, _LAYER_NORM_EPSILON, _BLOCK = 3, 100.0, 1e-5, 32
_LARGEST_PATCH = 64
_NAMES = {
    "projection": ("embed_vision.embedding_projection", "mm.input_projection"),
    # The transformer.
    "patches": ("vision_tower.patch_embedder.input_proj", "v.patch_embd"),
    "positions": ("vision_tower.patch_embedder.position_embedding_table", "v.position_embd.weight"),
    "mean": ("vision_tower.std_bias", "v.std_bias"),
    "scale": ("vision_tower.std_scale", "v.std_scale"),
    "layers": ("vision_tower.encoder.layers.", "v.blk."),
    # Within a layer.
    "attention_norm": ("input_layernorm", "ln1"),
    "query": ("self_attn.q_proj", "attn_q"),
    "key": ("self_attn.k_proj", "attn_k"),
    "value": ("self_attn.v_proj", "attn_v"),
    "query_norm": ("self_attn.q_norm", "attn_q_norm"),
    "key_norm": ("self_attn.k_norm", "attn_k_norm"),
    "output": ("self_attn.o_proj", "attn_out"),
    "after_attention": ("post_attention_layernorm", "attn_post_norm"),
    "mlp_norm": ("pre_feedforward_layernorm", "ln2"),
    "gate": ("mlp.gate_proj", "ffn_gate"),
    "up": ("mlp.up_proj", "ffn_up"),
    "down": ("mlp.down_proj", "ffn_down"),
    "after_mlp": ("post_feedforward_layernorm", "ffn_post_norm"),
    # The 12B's.
    "pixel_norm": ("vision_embedder.patch_ln1", "v.patch_norm.1"),
    "large_patches": ("vision_embedder.patch_dense", "v.patch_embd"),
    "patch_norm": ("vision_embedder.patch_ln2", "v.patch_norm.2"),
    "large_positions": ("vision_embedder.pos_embedding", "v.position_embd.weight"),
    "position_norm": ("vision_embedder.pos_norm", "v.patch_norm.3"),
}


@frozen
class _Parts:
    """The tensors of the tower, or of one layer."""

    weights: Weights
    gguf: bool
    prefix: str
    epsilon: float

    def __getitem__(self, role: str) -> str:
        return self.prefix + _NAMES[role][self.gguf]

    def shape(self, role: str) -> tuple[int, ...]:
        return self.weights.shape(self._weight(role))

    def weight(self, role: str, *shape: int) -> Tensor:
        return self.weights.tensor(self._weight(role), *shape)

    def layers(self) -> Iterator["_Parts"]:
        each = (
            _Parts(self.weights, self.gguf, f"{self['layers']}{i}.", self.epsilon) for i in count()
        )
        return takewhile(lambda layer: f"{layer['mlp_norm']}.weight" in self.weights, each)

    def norm(self, x: Value, role: str) -> Value:
        return rms_norm(x, self.weight(role, x.width), self.epsilon)

    def layer_norm(self, x: Value, role: str) -> Value:
        bias = self.weights.tensor(f"{self[role]}.bias", x.width)
        return layer_norm(x, self.weight(role, x.width), bias, _LAYER_NORM_EPSILON)

    def project(self, x: Value, role: str, matrix: Tensor | None = None) -> Value:
        matrix = self.weights.quantized(matrix or self.weight(role, x.width, x.width))
        return self._clamp(
            linear(self._clamp(x, f"{self[role]}.input"), matrix), f"{self[role]}.output"
        )

    def _clamp(self, x: Value, name: str) -> Value:
        for end, limit in ("min", maximum), ("max", minimum):
            if (key := f"{name}_{end}") in self.weights:
                stored = self.weights.tensor(key, *[1] * self.gguf)
                x = limit(x, stored.computed(np.nan_to_num, (1,)))
        return x

    def _weight(self, role: str) -> str:
        wrapped = f"{self[role]}.linear.weight"
        return wrapped if wrapped in self.weights else f"{self[role]}.weight"


def build_tower(checkpoint: Checkpoint, weights: Weights) -> VisionTower | None:
    config = Config(checkpoint.config)
    if gguf := checkpoint.container == "gguf":
        if (kind := projector_type(checkpoint)) not in ("gemma4v", "gemma4uv"):
            raise UnsupportedError(f"a tower of the kind {kind[:80]!r} is not supported")
        root, epsilon = "", config.positive("clip.vision.attention.layer_norm_epsilon")
    else:
        root, config = (
            "model." * any(n.startswith("model.embed_vision.") for n in checkpoint.tensors),
            config.section("vision_config"),
        )
        epsilon = config.positive("rms_norm_eps", default=1e-6)
        if config.count("pooling_kernel_size", default=_MERGE) != _MERGE:
            raise UnsupportedError(f"only a pooling_kernel_size of {_MERGE} is supported")
    parts = _Parts(weights, gguf, root, epsilon)
    if not gguf and f"{parts['projection']}.weight" not in weights:
        return None
    has_layers = f"{parts['pixel_norm']}.weight" not in weights
    role, merge = ("patches", _MERGE) if has_layers else ("large_patches", 1)
    width, *columns = parts.shape(role)
    patching = _Patching(isqrt(int(np.prod(columns)) // 3), merge, gguf)
    if not 0 < patching.size <= _LARGEST_PATCH:
        raise CheckpointError("the sizes of its vision tower are not plausible")
    pixels = row_input("pixels", 3 * patching.size**2) / 255
    x = (_transform if has_layers else _embed_large)(parts, pixels, width)
    pooled = row_input("patches", merge**2 * width).reshape(-1, width).mean(0)
    pooled = pooled * sqrt(width) if has_layers else pooled
    if parts["mean"] in weights:
        pooled = (pooled - weights.tensor(parts["mean"], width)) * weights.tensor(
            parts["scale"], width
        )
    text_width = parts.shape("projection")[0]
    normed = rms_norm(
        pooled, Tensor.constant("unscaling", np.full(width, text_width**-0.5)), epsilon
    )
    projected = linear(normed, parts.weight("projection", text_width, width))
    return VisionTower(
        placeholder=PLACEHOLDER,
        lay_out=patching.lay_out,
        tiles=patching.tiles,
        encoder=Graph.encoder({"patches": x}, merge**2 * BUDGETS[-1]),
        projector=Graph.encoder({"embeddings": projected}, BUDGETS[-1]),
    )


def _embed_large(parts: _Parts, pixels: Value, width: int) -> Value:
    bias = parts.weights.tensor(f"{parts['large_patches']}.bias", width)
    matrix = parts.weight("large_patches", width, pixels.width)
    x = parts.layer_norm(linear(parts.layer_norm(pixels, "pixel_norm"), matrix, bias), "patch_norm")
    return parts.layer_norm(x + _positions(parts, "large_positions", width), "position_norm")


def _transform(parts: _Parts, pixels: Value, width: int) -> Value:
    kernel = parts.weight("patches", *parts.shape("patches"))
    x = linear(2 * pixels - 1, kernel.computed(np.ravel, (width, pixels.width)))
    x += _positions(parts, "positions", width)
    if not (layers := [*parts.layers()]):
        raise CheckpointError("its vision tower has no layers")
    if (head_dim := layers[0].shape("query_norm")[0]) % 4 or width % (head_dim or width + 1):
        raise CheckpointError(f"a vision tower cannot have heads of {head_dim} values")
    attend = EncoderAttention(width // head_dim, head_dim)
    rotary, offsets = axial_rotary(head_dim, _ROPE_BASE), row_input("offsets", POSITION_AXES)
    # Each half of a head has pairs of its own. In this order, a pair is half a head apart.
    order = np.arange(head_dim).reshape(2, 2, -1).swapaxes(0, 1).ravel()
    rows = (np.arange(0, width, head_dim)[:, None] + order).ravel()

    def rotated(layer: _Parts, x: Value, role: str) -> Value:
        heads = layer.project(x, role, layer.weight(role, width, width).take_rows(rows))
        gain = layer.weight(f"{role}_norm", head_dim).computed(lambda gain: gain[order])
        return rope(rms_norm(heads, gain, parts.epsilon), rotary, offsets)

    for layer in layers:
        normed = layer.norm(x, "attention_norm")
        queries, keys = rotated(layer, normed, "query"), rotated(layer, normed, "key")
        values = rms_norm(layer.project(normed, "value"), head_dim, parts.epsilon)
        x += layer.norm(
            layer.project(attend(queries, keys, values, 1), "output"), "after_attention"
        )
        x += layer.norm(_mlp(layer, layer.norm(x, "mlp_norm")), "after_mlp")
    return x


def _mlp(layer: _Parts, x: Value) -> Value:
    inner = layer.shape("gate")[0]
    gate, up = (layer.weight(role, inner, x.width) for role in ("gate", "up"))
    down = layer.weight("down", x.width, inner)
    if inner % _BLOCK and isinstance(down.format, FloatFormat):
        # The usual 4,304 columns could not be quantized.
        inner = round_up(inner, _BLOCK)
        gate, up, down = (
            gate.padded(inner, x.width),
            up.padded(inner, x.width),
            down.padded(x.width, inner),
        )
    hidden = apply("gelu_tanh", layer.project(x, "gate", gate)) * layer.project(x, "up", up)
    return layer.project(hidden, "down", down)


def _positions(parts: _Parts, role: str, width: int) -> Value:
    """The sum of a row for the patch's column and one for its row."""
    interleaved = role == "large_positions" and not parts.gguf
    size = int(np.prod(parts.weights.shape(parts[role])[:2])) // 2
    shape = (size, 2) if interleaved else (2, size)
    table, places = parts.weights.tensor(parts[role], *shape, width), row_input("places", 2)
    rows = np.arange(2 * size).reshape(shape)
    across, down = rows.T if interleaved else rows
    return embed(table.take_rows(across), places[0]) + embed(table.take_rows(down), places[1])


@frozen
class _Patching:
    size: int
    merge: int
    channels_first: bool

    def lay_out(self, width: int, height: int) -> ImageLayout:
        columns, rows = self._grid(width, height)
        return ImageLayout(f"<|image>{PLACEHOLDER * (columns * rows)}<image|>")

    def tiles(self, image: "Image") -> Iterator[dict[str, Floats]]:
        from PIL.Image import Resampling

        width, height = (count * self.merge * self.size for count in self._grid(*image.size))
        pixels, places = patches_of(
            resized(image, (width, height), Resampling.BICUBIC), self.size, self.merge
        )
        if self.channels_first:
            pixels = pixels.reshape(len(pixels), -1, 3).swapaxes(1, 2).reshape(pixels.shape)
        inputs = {"pixels": pixels, "places": places[:, ::-1]}
        yield inputs | ({"offsets": axial_offsets(inputs["places"])} if self.merge > 1 else {})

    def _grid(self, width: int, height: int) -> tuple[int, int]:
        """The columns and rows of tokens. An image is scaled up or down to fill its budget."""
        unit, area = self.merge * self.size, width * height
        budget = next((each for each in BUDGETS if area <= each * unit**2), BUDGETS[-1])
        scale = sqrt(budget * unit**2 / area)
        columns, rows = (floor(scale * side / unit) for side in (width, height))
        if not (columns and rows):
            along = min(max(width, height) // min(width, height), budget)
            return (along, 1) if columns else (1, along)
        return columns, rows
