"""Writes a DeepSeek-V2-Lite of a few layers and random weights, for speed measurements.

    python -m benchmarks.deepseek_lite CONFIG.json OUT.gguf [--layers 4] [--quant q4_k_m]

CONFIG.json is the published model's. The file is made by llama.cpp's converter and quantizer, found
as the tests find them, and `llama-bench` loads it too. It has no tokenizer, and its output is
noise. Four layers need 10 GB of free disk beside OUT.gguf while they are made.
"""

import argparse
import json
import shutil
import sys
import tempfile
from pathlib import Path
from typing import Any

import pytest
import torch
from safetensors.torch import save_file

from tests.support.converter import convert, quantize
from tests.support.full_size import meta_shapes
from tests.support.resources import peer

SHARD_BYTES = 1 << 30
# llama.cpp lets only models of 26 or 27 layers leave this key out.
PLAIN_QUERIES = ("--override-kv", "deepseek2.attention.q_lora_rank=int:0")


def random_weight(name: str, shape: tuple[int, ...]) -> torch.Tensor:
    """Each matrix keeps its input's size, so that tokens spread evenly over the experts."""
    if len(shape) == 1:
        return torch.ones(shape, dtype=torch.bfloat16)
    deviation = 1 if "embed_tokens" in name else shape[-1] ** -0.5
    return torch.randn(shape).mul_(deviation).bfloat16()


def write_safetensors(settings: dict[str, Any], folder: Path) -> None:
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(settings))
    torch.manual_seed(0)
    shapes, shard = meta_shapes(settings), {}
    for number, (name, (shape, _)) in enumerate(shapes.items(), 1):
        shard[name] = random_weight(name, shape)
        if number == len(shapes) or sum(t.nbytes for t in shard.values()) >= SHARD_BYTES:
            save_file(shard, folder / f"model-{number}.safetensors")
            shard = {}


def write_model(config: Path, output: Path, layers: int, quant: str) -> None:
    peer("bin/llama-quantize")  # found missing now, rather than after minutes
    settings = json.loads(config.read_text()) | {"num_hidden_layers": layers}
    settings.pop("auto_map", None)
    flags = () if settings.get("q_lora_rank") else PLAIN_QUERIES
    output.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=output.parent) as scratch:
        folder = Path(scratch) / "random"
        write_safetensors(settings, folder)
        converted = convert(folder, outtype="bf16")
        shutil.rmtree(folder)
        quantize(converted, quant, *flags).replace(output)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("config", type=Path)
    parser.add_argument("output", type=Path)
    parser.add_argument("--layers", type=int, default=4)
    parser.add_argument("--quant", default="q4_k_m")
    args = parser.parse_args()
    if args.layers < 1:
        parser.error("--layers must be at least 1")
    try:
        write_model(args.config, args.output, args.layers, args.quant)
    except (OSError, json.JSONDecodeError, pytest.skip.Exception) as error:
        sys.exit(f"failed: {error}")


if __name__ == "__main__":
    main()
