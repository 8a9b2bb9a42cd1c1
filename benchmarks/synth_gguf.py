"""Writes a GGUF file with a published model's shape and random weights, for speed measurements.

    python -m benchmarks.synth_gguf MODEL OUT.gguf [--quant q4_k_m|q4_0] [--layers N] [--experts N]
                                    [--vocab VOCAB.gguf --template CHAT.jinja] [--mmproj]

MODEL is a name from `shapes.py`, such as Qwen3.6-35B-A3B. llama.cpp loads the file too, so both
engines can be timed on the same bytes. Its output is noise, which says nothing about quality or
about how many drafts are accepted.

The file has no tokenizer, which `magnitude bench` does not need. To time a Qwen through a server,
name `models/ggml-vocab-qwen35.gguf` and `models/templates/Qwen3.5-4B.jinja` in llama.cpp's source.
"""

import argparse
import sys
from math import log2, prod
from pathlib import Path

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type

from benchmarks.shapes import ALL_MODELS, Config, model_config
from benchmarks.synth_families import (
    ARCHITECTURES,
    DEEPSEEK_V4,
    Shape,
    metadata,
    model_tensors,
    v41_sample,
)

VISION_TAGS = "<|vision_start|>", "<|vision_end|>", "<|image_pad|>"
POOL_BLOCKS = 1 << 20
"""Matrices draw their blocks from a pool of this many, which is faster than making each anew."""


class RandomWeights:
    """Weights that keep activations near unit size. The same requests get the same bytes."""

    def __init__(self) -> None:
        self._random = np.random.default_rng(0)
        self._pools: dict[tuple[Type, int], np.ndarray] = {}

    def tensor(self, name: str, shape: Shape, kind: Type) -> np.ndarray:
        if kind != Type.F32:
            picks = self._random.integers(0, POOL_BLOCKS, block_count(shape, kind))
            return self._pool(kind, shape[-1]).take(picks, axis=0)
        if name.endswith("ssm_a"):
            return -self._random.uniform(0.01, 1, shape).astype(np.float32)
        if name == "rope_freqs.weight":  # Only the first quarter of each global head rotates.
            return np.where(np.arange(shape[0]) < shape[0] // 4, 1, 1e30).astype(np.float32)
        if name.endswith("exp_probs_b.bias"):  # A trained one evens out the experts' loads.
            return np.zeros(shape, np.float32)
        if "norm" in name or "scale" in name:
            return np.ones(shape, np.float32)
        return (self._random.standard_normal(shape) / shape[-1] ** 0.5).astype(np.float32)

    def unit_table(self, shape: Shape, kind: Type) -> np.ndarray:
        """An embedding whose entries have unit size."""
        return self._pool(kind, 1).take(range(block_count(shape, kind)), axis=0, mode="wrap")

    def routes(self, shape: Shape, experts: int) -> np.ndarray:
        """For each token, its distinct experts."""
        every = np.tile(np.arange(experts, dtype=np.int32), (shape[0], 1))
        return self._random.permuted(every, axis=1)[:, : shape[1]].copy()

    def _pool(self, kind: Type, fan_in: int) -> np.ndarray:
        if (kind, fan_in) not in self._pools:
            spread = gguf.quants.dequantize(self._blocks(kind, 4096, 1.0), kind).std()
            self._pools[kind, fan_in] = self._blocks(kind, POOL_BLOCKS, 1 / (spread * fan_in**0.5))
        return self._pools[kind, fan_in]

    def _blocks(self, kind: Type, count: int, scale: float) -> np.ndarray:
        """Blocks with random codes, a mean of zero and this scale."""
        blocks = self._random.integers(0, 256, (count, gguf.GGML_QUANT_SIZES[kind][1]), np.uint8)
        if kind == Type.MXFP4:  # Its scale is a power of two.
            blocks[:, 0] = 128 + round(log2(scale))
            return blocks
        halves = blocks.view(np.float16)
        if kind == Type.Q4_K:  # Each minimum equals its scale, which centres the codes on 7.5.
            blocks[:, 8:12] = blocks[:, 4:8]
            blocks[:, 12:16] = (blocks[:, 12:16] & 15) * 17
            halves[:, 0], halves[:, 1] = scale, 7.5 * scale
        else:
            halves[:, -1 if kind == Type.Q6_K else 0] = scale * self._random.choice([-1, 1], count)
        return blocks


def block_count(shape: Shape, kind: Type) -> int:
    return prod(shape) // gguf.GGML_QUANT_SIZES[kind][0]


def tensor_type(arch: str, name: str, shape: Shape, quant: str, layers: int) -> Type:
    """A mixture like llama-quantize's. DeepSeek V2's is exactly that one."""
    deepseek = arch == "deepseek2"
    if len(shape) == 1 or shape[-1] == 1 or any(x in name for x in ("gate_inp", "conv1d", "norm")):
        return Type.F32
    if "tid2eid" in name:
        return Type.I32
    if any(part in name for part in ("_fn.", "_ape.", "engram_gate", "indexer.proj")):
        return Type.F32
    if arch in ("gpt-oss", *DEEPSEEK_V4):  # Their experts are published in MXFP4.
        return Type.F32 if ".bias" in name else Type.MXFP4 if "_exps" in name else Type.Q8_0
    if name == "per_layer_token_embd.weight":
        return Type.Q4_0
    if name.startswith("output_hc_"):
        return Type.Q8_0
    if not name.startswith("blk."):
        if shape[-1] % 256:
            return Type.Q8_0
        return Type.Q4_K if deepseek and name == "token_embd.weight" else Type.Q6_K
    if quant == "q4_0":
        return Type.Q4_0
    layer, eighth = int(name.split(".")[1]), layers // 8
    favoured = not eighth <= layer < 7 * layers // 8 or (layer - eighth) % 3 == 2
    more_bits = favoured and any(part in name for part in ("ffn_down", "attn_v.", "attn_qkv"))
    if shape[-1] % 256:
        fewer = arch in ("deepseek2", "qwen4exp", "nemotron_h_moe") and not more_bits
        return Type.Q5_0 if fewer else Type.Q8_0
    return Type.Q6_K if more_bits else Type.Q4_K


def add_qwen_tokenizer(writer: gguf.GGUFWriter, vocab: Path, template: Path, size: int) -> None:
    """The vocabulary is padded to the model's size with made-up words."""
    fields = gguf.GGUFReader(vocab).fields
    tokens = fields["tokenizer.ggml.tokens"].contents()
    tokens = tokens[: tokens.index("<|im_end|>") + 1]
    kinds = fields["tokenizer.ggml.token_type"].contents()[: len(tokens)]
    writer.add_eos_token_id(len(tokens) - 1)
    tags = [f"<{end}{tag}>" for tag in ("think", "tool_call", "tool_response") for end in ("", "/")]
    kinds += [gguf.TokenType.USER_DEFINED] * len(tags) + [gguf.TokenType.CONTROL] * len(VISION_TAGS)
    tags += VISION_TAGS
    words = [f"\u0120w{number}" for number in range(size - len(tokens) - len(tags))]
    kinds += [gguf.TokenType.NORMAL] * len(words)
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("qwen35")
    writer.add_token_list(tokens + tags + words)
    writer.add_token_types([int(kind) for kind in kinds])
    writer.add_token_merges(fields["tokenizer.ggml.merges"].contents())
    writer.add_add_bos_token(False)
    writer.add_chat_template(template.read_text("utf-8"))


def can_write(config: Config) -> bool:
    per_layer_embeddings = config.get("text_config", config).get("hidden_size_per_layer_input")
    return config["model_type"] in ARCHITECTURES and not per_layer_embeddings


def write_gguf(
    path: Path,
    name: str,
    config: Config,
    quant: str = "q4_k_m",
    layers: int | None = None,
    tokenizer: tuple[Path, Path] | None = None,
) -> None:
    """Writes the first `layers` of a model. `tokenizer` is a Qwen's vocabulary and template."""
    arch, c = ARCHITECTURES[config["model_type"]], config.get("text_config", config)
    layers = layers or c["num_hidden_layers"]
    if arch == "deepseek41":
        c = v41_sample(c, layers)
    writer = gguf.GGUFWriter(path, arch)
    writer.add_name(f"{name} (random weights)")
    if tokenizer:
        add_qwen_tokenizer(writer, *tokenizer, c["vocab_size"])
    else:
        writer.add_tokenizer_model("none")
    add = {int: writer.add_uint32, float: writer.add_float32, bool: writer.add_bool}
    add |= {str: writer.add_string, list: writer.add_array, np.int32: writer.add_int32}
    for key, value in metadata(arch, c, layers).items():
        if isinstance(value, np.ndarray):
            kinds = gguf.GGUFValueType.ARRAY, gguf.GGUFValueType.UINT64
            writer.add_key_value(key, value.tolist(), *kinds)
        else:
            add[type(value)](key, value)
    tensors = [
        (key, shape, tensor_type(arch, key, shape, quant, layers))
        for key, shape in model_tensors(arch, c, layers, (c | config)["tie_word_embeddings"])
    ]
    for key, shape, kind in tensors:
        size = block_count(shape, kind) * gguf.GGML_QUANT_SIZES[kind][1]
        writer.add_tensor_info(key, shape, np.dtype("f4"), size, kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    weights = RandomWeights()
    for key, shape, kind in tensors:
        # A larger embedding spreads these models' tokens more evenly over their experts.
        if arch.startswith(("deepseek", "nemotron")) and key == "token_embd.weight":
            data = weights.unit_table(shape, kind)
        elif kind == Type.I32:
            data = weights.routes(shape, c["n_routed_experts"])
        else:
            data = weights.tensor(key, shape, kind)
        writer.write_tensor_data(data)
    writer.close()


def write_mmproj(path: Path, width: int) -> None:
    """The tower of the larger Qwen3.5 models and later ones, for a model of this width."""
    hidden, inner, layers, patch, random = 1152, 4304, 27, 16, np.random.default_rng(0)
    writer = gguf.GGUFWriter(path, "clip")
    writer.add_type("mmproj")
    writer.add_string("clip.projector_type", "qwen3vl_merger")
    for flag in ("has_vision_encoder", "use_gelu"):
        writer.add_bool(f"clip.{flag}", True)
    sizes = {"image_size": 768, "patch_size": patch, "spatial_merge_size": 2}
    sizes |= {"embedding_length": hidden, "feed_forward_length": inner, "block_count": layers}
    for key, size in (sizes | {"projection_dim": width, "attention.head_count": 16}).items():
        writer.add_uint32(f"clip.vision.{key}", size)
    writer.add_float32("clip.vision.attention.layer_norm_epsilon", 1e-6)
    writer.add_array("clip.vision.is_deepstack_layers", [False] * layers)
    for key in ("image_mean", "image_std"):
        writer.add_array(f"clip.vision.{key}", [0.5] * 3)

    def add(name: str, *shape: int) -> None:
        values = random.standard_normal(shape, np.float32) / prod(shape[1:]) ** 0.5
        writer.add_tensor(name, values.astype("f2" if len(shape) == 2 else "f4"))

    block = {"ln1": (hidden,), "attn_qkv": (3 * hidden, hidden), "attn_out": (hidden, hidden)}
    block |= {"ln2": (hidden,), "ffn_up": (inner, hidden), "ffn_down": (hidden, inner)}
    parts = {f"v.blk.{n}.{name}": shape for n in range(layers) for name, shape in block.items()}
    parts |= {"v.patch_embd": (hidden, 3, patch, patch), "v.post_ln": (hidden,)}
    parts |= {"mm.0": (4 * hidden, 4 * hidden), "mm.2": (width, 4 * hidden)}
    for name, shape in parts.items():
        add(f"{name}.weight", *shape)
        writer.add_tensor(f"{name}.bias", np.zeros(shape[0], np.float32))
    add("v.patch_embd.weight.1", *parts["v.patch_embd"])
    writer.add_tensor("v.position_embd.weight", random.standard_normal((48**2, hidden), np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", choices=[name for name, c in ALL_MODELS.items() if can_write(c)])
    parser.add_argument("out", type=Path)
    parser.add_argument("--quant", choices=["q4_k_m", "q4_0"], default="q4_k_m")
    parser.add_argument("--layers", type=int, help="keep the first N; for V4.1, 3 has each indexer")
    parser.add_argument("--experts", type=int, help="keep only N experts of DeepSeek V4 or V4.1")
    parser.add_argument("--vocab", type=Path, help="a Qwen vocabulary, as GGUF")
    parser.add_argument("--template", type=Path, help="the chat template that goes with --vocab")
    parser.add_argument("--mmproj", action="store_true", help="also write a Qwen's vision tower")
    args = parser.parse_args()
    config = model_config(args.model)
    text = config.get("text_config", config)
    most = text["num_hidden_layers"]
    if args.layers is not None and not 1 <= args.layers <= most:
        parser.error(f"--layers must be from 1 to {most}")
    if args.experts is not None:
        if ARCHITECTURES[config["model_type"]] not in DEEPSEEK_V4:
            parser.error("only DeepSeek V4 and V4.1 can be given fewer experts")
        least, most = text["num_experts_per_tok"], text["n_routed_experts"]
        if not least <= args.experts <= most:
            parser.error(f"--experts must be from {least} to {most}")
        text["n_routed_experts"] = args.experts
    if bool(args.vocab) != bool(args.template):
        parser.error("--vocab and --template go together")
    if args.mmproj and not config["model_type"].startswith(("qwen3_5", "qwen4")):
        parser.error("only Qwen3.5 and later can be given a tower")
    if args.vocab and not args.model.startswith("Qwen"):
        parser.error("only a Qwen can be given a vocabulary")
    tokenizer = (args.vocab, args.template) if args.vocab else None
    try:
        write_gguf(args.out, args.model, config, args.quant, args.layers, tokenizer)
        if args.mmproj:
            write_mmproj(args.out.with_name(f"mmproj-{args.out.name}"), text["hidden_size"])
    except OSError as error:
        sys.exit(f"failed: {error}")
    print(f"{args.out}: {args.out.stat().st_size / 1e9:.2f} GB")


if __name__ == "__main__":
    main()
