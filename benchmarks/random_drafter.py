"""Writes a DFlash, DFlash2 or DSpark drafter with random weights, to measure what drafting costs.

    python -m benchmarks.random_drafter DRAFTER FOLDER [--flat]

DRAFTER is a name from `shapes.py`, such as Qwen3.8-27B-DFlash2, or a config.json that has
`dflash_config`. The drafts are noise, so their acceptance means nothing. With `--flat`, the last
norm is zero: all tokens score alike, and the sampler's noise alone chooses the draft.
"""

import argparse
import json
from math import prod
from pathlib import Path

import numpy as np

from benchmarks.shapes import DRAFTERS, Config

Shapes = dict[str, tuple[int, ...]]
POOL = 4_000_037
"""Values repeat after this many: a prime, so that no two rows are the same."""


def tensor_shapes(config: Config) -> Shapes:
    c = config | config["dflash_config"]
    width, mlp, vocabulary = c["hidden_size"], c["intermediate_size"], c["vocab_size"]
    queries, keys = (c[f"num_{kind}_heads"] * c["head_dim"] for kind in ("attention", "key_value"))
    shapes = {
        "fc.weight": (width, len(c["target_layer_ids"]) * width),
        "hidden_norm.weight": (width,),
        "norm.weight": (width,),
    }
    layer = {
        "input_layernorm.weight": (width,),
        "self_attn.q_proj.weight": (queries, width),
        "self_attn.k_proj.weight": (keys, width),
        "self_attn.v_proj.weight": (keys, width),
        "self_attn.o_proj.weight": (width, queries),
        "self_attn.q_norm.weight": (c["head_dim"],),
        "self_attn.k_norm.weight": (c["head_dim"],),
        "post_attention_layernorm.weight": (width,),
        "mlp.gate_proj.weight": (mlp, width),
        "mlp.up_proj.weight": (mlp, width),
        "mlp.down_proj.weight": (width, mlp),
    }
    if taps := c.get("conv_kernel_size"):
        groups = width // c["conv_group_size"]
        for part in ("attention_conv", "mlp_conv"):
            layer[f"{part}.base_kernel"] = (2, taps, width)
            layer[f"{part}.kernel_projection.weight"] = (2 * taps * groups, width)
    if rank := c.get("selector_rank"):
        shapes["candidate_selector.predecessor_codebook"] = (vocabulary, rank)
        shapes["candidate_selector.successor_codebook"] = (vocabulary, rank)
        shapes["candidate_selector.hidden_projection.weight"] = (rank, width)
    if rank := c.get("markov_rank", 0):
        shapes["markov_head.markov_w1.weight"] = (vocabulary, rank)
        shapes["markov_head.markov_w2.weight"] = (vocabulary, rank)
    if c.get("enable_confidence_head"):
        inputs = width + rank * c.get("confidence_head_with_markov", False)
        shapes |= {"confidence_head.proj.weight": (1, inputs), "confidence_head.proj.bias": (1,)}
    for index in range(c["num_hidden_layers"]):
        shapes |= {f"layers.{index}.{name}": shape for name, shape in layer.items()}
    return shapes


def bfloat16(values: np.ndarray) -> np.ndarray:
    return (values.astype("<f4").view("<u4") >> 16).astype("<u2")


def write_weights(shapes: Shapes, path: Path, flat: bool) -> int:
    header, end = {}, 0
    for name, shape in shapes.items():
        start, end = end, end + 2 * prod(shape)
        header[name] = {"dtype": "BF16", "shape": shape, "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    random = np.random.default_rng(0)
    noise = random.standard_normal(POOL, np.float32)
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for name, shape in shapes.items():
            if name.endswith("norm.weight"):
                pool = bfloat16(np.full(shape, not (flat and name == "norm.weight")))
            else:
                pool = bfloat16(np.roll(noise, random.integers(POOL)) * shape[-1] ** -0.5)
            for done in range(0, prod(shape), POOL):
                file.write(pool[: prod(shape) - done])
    return end


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("drafter")
    parser.add_argument("folder", type=Path)
    parser.add_argument("--flat", action="store_true")
    arguments = parser.parse_args()
    if any(arguments.folder.glob("*.safetensors")):
        parser.error(f"{arguments.folder} already holds weights")
    try:
        config = DRAFTERS.get(arguments.drafter) or json.loads(Path(arguments.drafter).read_bytes())
        shapes = tensor_shapes(config)
    except KeyError as error:
        parser.error(f"{arguments.drafter} lacks {error}")
    except (OSError, TypeError, ValueError) as error:
        parser.error(f"cannot read {arguments.drafter}: {error}")
    arguments.folder.mkdir(parents=True, exist_ok=True)
    (arguments.folder / "config.json").write_text(json.dumps(config, indent=2))
    size = write_weights(shapes, arguments.folder / "model.safetensors", arguments.flat)
    print(f"Wrote {size / 1e9:.2f} GB to {arguments.folder}")


if __name__ == "__main__":
    main()
