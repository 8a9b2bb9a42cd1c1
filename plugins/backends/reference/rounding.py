"""What a cache of a given format gives back, in float32."""

import torch
from torch import Tensor

CLIP_RATIOS = (1.0, 0.94, 0.88, 0.82, 0.76, 0.70)


def rounded(heads: Tensor, bits: int) -> Tensor:
    """What a cache of `bits` gives back for [..., head]. Scales are bfloat16."""
    if bits >= 16:
        return heads.half().float() if bits == 16 else heads
    x = hadamard(heads)
    peak = x.abs().amax(-1, keepdim=True).clamp(min=1e-30)
    if bits == 8:
        rounded_up = ((peak / 127).view(torch.int32) + 0xFFFF) & ~0xFFFF
        scale = rounded_up.view(torch.float32)
        return hadamard((x / scale).round() * scale)
    # Levels -7.5 to 7.5. Clipping the largest values spaces the rest more finely.
    tries = [(x * (7.5 / (peak * ratio))).floor().clamp(-8, 7) + 0.5 for ratio in CLIP_RATIOS]
    options = torch.stack(tries)
    fit = (options * x).sum(-1, keepdim=True) ** 2 / options.square().sum(-1, keepdim=True)
    levels = options.take_along_dim(fit.argmax(0, keepdim=True), 0)[0]
    # This scale keeps each head's component along itself, so that errors average out over tokens.
    along = (x * levels).sum(-1, keepdim=True).clamp(min=1e-30)
    scale = x.square().sum(-1, keepdim=True) / along
    return hadamard(levels * scale.bfloat16().float())


def hadamard(heads: Tensor) -> Tensor:
    """An orthogonal transform, its own inverse, on the largest power-of-two blocks of a head."""
    block = heads.shape[-1] & -heads.shape[-1]
    matrix = torch.ones(1, 1)
    while len(matrix) < block:
        matrix = torch.kron(torch.tensor([[1.0, 1.0], [1.0, -1.0]]), matrix)
    return (heads.reshape(-1, block) @ matrix).view(heads.shape).div(block**0.5)
