"""Writes a DeepSeek-V2-Lite Q4_K_M of random weights, for speed measurements.

    python -m benchmarks.deepseek_lite CONFIG.json OUT.gguf [--layers N]

CONFIG.json is the published model's. The file has the tensors and types that llama.cpp's converter
and quantizer would give it, and `llama-bench` loads it too. It has no tokenizer, and its output is
noise. The random blocks come from `tools/synth_gguf.py` in the shared folder.
"""

import argparse
import json
import runpy
import sys
from collections.abc import Iterator
from math import prod
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type

from tests.support.resources import SHARED

Config = dict[str, Any]
Shape = tuple[int, ...]
SYNTH = SHARED / "tools/synth_gguf.py"


def mlp(width: int, inner: int, suffix: str, *experts: int) -> Iterator[tuple[str, Shape]]:
    yield f"ffn_gate{suffix}", (*experts, inner, width)
    yield f"ffn_up{suffix}", (*experts, inner, width)
    yield f"ffn_down{suffix}", (*experts, width, inner)


def layer_shapes(config: Config, layer: int) -> Iterator[tuple[str, Shape]]:
    width, heads = config["hidden_size"], config["num_attention_heads"]
    latent, value = config["kv_lora_rank"], config["v_head_dim"]
    plain, rotated = config["qk_nope_head_dim"], config["qk_rope_head_dim"]
    yield from [("attn_norm", (width,)), ("ffn_norm", (width,)), ("attn_kv_a_norm", (latent,))]
    yield "attn_q", (heads * (plain + rotated), width)
    yield "attn_kv_a_mqa", (latent + rotated, width)
    yield "attn_k_b", (heads, latent, plain)
    yield "attn_v_b", (heads, value, latent)
    yield "attn_output", (width, heads * value)
    if layer < config["first_k_dense_replace"]:
        yield from mlp(width, config["intermediate_size"], "")
        return
    experts, inner = config["n_routed_experts"], config["moe_intermediate_size"]
    yield "ffn_gate_inp", (experts, width)
    yield from mlp(width, inner, "_exps", experts)
    yield from mlp(width, inner * config["n_shared_experts"], "_shexp")


def tensors(config: Config, layers: int) -> Iterator[tuple[str, Shape, Type]]:
    table = config["vocab_size"], config["hidden_size"]
    yield from [("token_embd", table, Type.Q4_K), ("output", table, Type.Q6_K)]
    yield "output_norm", table[1:], Type.F32
    for layer in range(layers):
        eighth = layers // 8
        favoured = not eighth <= layer < 7 * layers // 8 or (layer - eighth) % 3 == 2
        for name, shape in layer_shapes(config, layer):
            more_bits = favoured and name.startswith("ffn_down")
            if len(shape) == 1 or name == "ffn_gate_inp":
                kind = Type.F32
            elif shape[-1] % 256:
                kind = Type.Q8_0 if more_bits else Type.Q5_0
            else:
                kind = Type.Q6_K if more_bits else Type.Q4_K
            yield f"blk.{layer}.{name}", shape, kind


def settings(config: Config, layers: int) -> dict[str, int | float | str]:
    latent, rotated = config["kv_lora_rank"], config["qk_rope_head_dim"]
    yarn = config["rope_scaling"]
    return {
        "block_count": layers,
        "leading_dense_block_count": config["first_k_dense_replace"],
        "vocab_size": config["vocab_size"],
        "context_length": config["max_position_embeddings"],
        "embedding_length": config["hidden_size"],
        "feed_forward_length": config["intermediate_size"],
        "attention.head_count": config["num_attention_heads"],
        "attention.head_count_kv": 1,
        "attention.layer_norm_rms_epsilon": config["rms_norm_eps"],
        "attention.q_lora_rank": 0,
        "attention.kv_lora_rank": latent,
        "attention.key_length": latent + rotated,
        "attention.value_length": latent,
        "attention.key_length_mla": config["qk_nope_head_dim"] + rotated,
        "attention.value_length_mla": config["v_head_dim"],
        "rope.dimension_count": rotated,
        "rope.freq_base": float(config["rope_theta"]),
        "rope.scaling.type": "yarn",
        "rope.scaling.factor": float(yarn["factor"]),
        "rope.scaling.original_context_length": yarn["original_max_position_embeddings"],
        "rope.scaling.yarn_log_multiplier": 0.1 * yarn["mscale_all_dim"],
        "expert_count": config["n_routed_experts"],
        "expert_used_count": config["num_experts_per_tok"],
        "expert_shared_count": config["n_shared_experts"],
        "expert_feed_forward_length": config["moe_intermediate_size"],
        "expert_weights_scale": config["routed_scaling_factor"],
        "expert_gating_func": int(gguf.ExpertGatingFuncType.SOFTMAX),
    }


def write_model(config: Config, output: Path, layers: int) -> None:
    synth, listed = runpy.run_path(str(SYNTH)), list(tensors(config, layers))
    writer = gguf.GGUFWriter(output, "deepseek2")
    writer.add_tokenizer_model("none")
    add = {int: writer.add_uint32, float: writer.add_float32, str: writer.add_string}
    for key, value in settings(config, layers).items():
        add[type(value)](f"deepseek2.{key}", value)
    for name, shape, kind in listed:
        block, size = gguf.GGML_QUANT_SIZES[kind]
        nbytes = prod(shape) // block * size
        writer.add_tensor_info(f"{name}.weight", shape, np.dtype("f4"), nbytes, kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    for name, shape, kind in listed:
        if name == "token_embd":  # of unit size, so that tokens spread evenly over the experts
            count = prod(shape) // gguf.GGML_QUANT_SIZES[kind][0]
            data = synth["block_pool"](kind, 1).take(range(count), axis=0, mode="wrap")
        else:
            data = synth["tensor_data"](name, shape, kind)
        writer.write_tensor_data(data)
    writer.close()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("config", type=Path)
    parser.add_argument("output", type=Path)
    parser.add_argument("--layers", type=int, help="keep only the first N")
    args = parser.parse_args()
    if args.layers is not None and args.layers < 1:
        parser.error("--layers must be at least 1")
    try:
        config = json.loads(args.config.read_text())
        write_model(config, args.output, args.layers or config["num_hidden_layers"])
    except (OSError, json.JSONDecodeError) as error:
        sys.exit(f"failed: {error}")


if __name__ == "__main__":
    main()
