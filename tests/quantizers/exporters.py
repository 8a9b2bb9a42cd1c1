"""Quantized safetensors, as compressed-tensors and MLX themselves write and read them.

An exporter takes {name: float tensor} and returns an `Export`.
"""

import re

import numpy as np
import pytest
import torch
from attrs import frozen


@frozen
class Export:
    stored: dict
    decoded: dict
    """The original names, with the values that the exporting library reads back."""
    settings: dict
    """Keys for config.json."""


def compressed(tensors, preset, chosen=r"_proj\.weight"):
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.quantization import QuantizationConfig, preset_name_to_scheme

    packing = {"NVFP4": "nvfp4-pack", "MXFP4": "mxfp4-pack", "MXFP8": "mxfp8"}.get(
        preset[:5], "float"
    ) + "-quantized"
    scheme = preset_name_to_scheme(preset, ["Linear"])
    compressor = BaseCompressor.get_value_from_registry(packing)
    stored, decoded = dict(tensors), dict(tensors)
    for name in filter(re.compile(chosen).search, tensors):
        weight = stored.pop(name)
        parts = compressor.compress({"weight": weight, **_scales(weight, scheme.weights)}, scheme)
        decoded[name] = _decompressed(compressor, parts, scheme)
        if scheme.input_activations and scheme.input_activations.dynamic is not True:
            parts["input_global_scale" if preset == "NVFP4" else "input_scale"] = torch.rand(1)
        stored |= {name.removesuffix("weight") + key: part.data for key, part in parts.items()}
    config = QuantizationConfig(
        config_groups={"group_0": scheme}, format=packing, quantization_status="compressed"
    )
    return Export(stored, decoded, {"quantization_config": config.model_dump(mode="json")})


def _scales(weight, arguments):
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    tile = {
        "tensor": weight.shape,
        "channel": (1, weight.shape[1]),
        "block": arguments.block_structure,
    }.get(arguments.strategy, (1, arguments.group_size))
    peaks = torch.nn.functional.max_pool2d(weight.abs()[None], tuple(tile), ceil_mode=True)[0]
    peaks = peaks[0] if arguments.strategy == "tensor" else peaks
    scales = {}
    if arguments.strategy == "tensor_group":
        scales["weight_global_scale"] = generate_gparam(weight.min(), weight.max())
    scale, _ = calculate_qparams(-peaks, peaks, arguments, scales.get("weight_global_scale"))
    return scales | {"weight_scale": scale}


def _decompressed(compressor, parts, scheme):
    """The library multiplies in bfloat16, which is exact until the overall scale is applied."""
    overall = {key: torch.ones(1) for key in parts if key == "weight_global_scale"}
    weight = compressor.decompress(parts | overall, scheme)["weight"].float()
    return weight / parts.get("weight_global_scale", 1)


def block_fp8(tensors):
    """As DeepSeek and Qwen publish it."""
    export = compressed(tensors, "FP8_BLOCK")
    stored = {re.sub("weight_scale$", "weight_scale_inv", n): t for n, t in export.stored.items()}
    settings = {"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": [128, 128]}
    return Export(stored, export.decoded, {"quantization_config": settings})


def modelopt(tensors):
    """As NVIDIA publishes it: FP8 attention with scales for its cache, NVFP4 MLPs and head."""
    eight = compressed(tensors, "FP8", r"self_attn\.._proj\.weight")
    four = compressed(eight.stored, "NVFP4", r"(mlp\..*_proj|lm_head)\.weight")
    stored, layers = {}, {}
    for name, tensor in four.stored.items():
        stem, _, part = name.rpartition(".")
        if part == "weight_packed":
            part, layers[stem] = "weight", {"quant_algo": "NVFP4", "group_size": 16}
        elif part.endswith("global_scale"):
            part, tensor = {"w": "weight_scale_2", "i": "input_scale"}[part[0]], 1 / tensor[0]
        elif part == "weight_scale" and "self_attn" in stem:
            tensor, layers[stem] = tensor[0], {"quant_algo": "FP8"}
        stored[f"{stem}.{part}"] = tensor
        if stem.endswith(("k_proj", "v_proj")):
            stored[f"{stem}.{stem[-6]}_scale"] = torch.tensor(0.5)
    decoded = {name: (eight if "self_attn" in name else four).decoded[name] for name in tensors}
    settings = {"quant_method": "modelopt", "quant_algo": "MIXED_PRECISION"}
    return Export(stored, decoded, {"quantization_config": settings | {"quantized_layers": layers}})


def mlx(tensors, bits=4, group_size=64, mode="affine", dtype=torch.bfloat16):
    """As mlx-lm converts: every matrix, with experts stacked and routers kept at 8 bits."""
    stored, decoded = dict(tensors), dict(tensors)
    usual = {"bits": bits, "group_size": group_size, "mode": mode}
    settings = dict(usual)
    for name in [name for name, tensor in tensors.items() if tensor.ndim > 1]:
        stem = name.removesuffix(".weight")
        if stem.endswith(".gate"):
            settings[stem] = {"bits": 8, "group_size": 64}
        parts, decoded[name] = _mlx_quantized(tensors[name], dtype, settings.get(stem, usual))
        stored |= zip((name, f"{stem}.scales", f"{stem}.biases"), parts, strict=False)
    stacks = {}
    for name in sorted(stored):
        if ".experts." in name:
            stacks.setdefault(re.sub(r"experts\.\d+", "switch_mlp", name), []).append(name)
    for stack, names in stacks.items():
        stored[stack] = torch.stack([stored.pop(name) for name in names])
    return Export(stored, decoded, {"quantization": settings, "quantization_config": settings})


def _mlx_quantized(weight, dtype, options):
    mx = pytest.importorskip("mlx.core")
    mx.disable_compile()  # on a CPU that needs a C++ compiler
    with mx.stream(mx.cpu):
        rounded = mx.array(weight.numpy()).astype(getattr(mx, str(dtype).removeprefix("torch.")))
        codes, *factors = mx.quantize(rounded, **options)
        if affine := len(factors) == 2:
            factors = [factor.astype(mx.float32) for factor in factors]
        values = np.array(mx.dequantize(codes, *factors, **options, dtype=mx.float32))
        codes, *factors = (torch.from_numpy(np.array(part)) for part in (codes, *factors))
    return [codes, *(f.to(dtype) if affine else f for f in factors)], torch.from_numpy(values)
