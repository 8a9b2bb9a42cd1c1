"""A tiny random Llama with a byte tokenizer, written without torch so that tests can spoil it."""

import gguf
import numpy as np
from tokenizers.pre_tokenizers import ByteLevel

WIDTH, MLP_WIDTH, LAYERS, CONTEXT = 128, 256, 2, 32768
Q8_0 = gguf.GGMLQuantizationType.Q8_0


def write_tiny(path, family="llama", scales=None, adjust=None):
    """`scales` multiplies the matrices that it names, such as `attn_v`. `adjust(writer)` may
    change the metadata."""
    tokens = [*sorted(ByteLevel.alphabet()), "ab", "<|im_end|>"]
    writer = gguf.GGUFWriter(path, family)
    writer.add_context_length(CONTEXT)
    writer.add_block_count(LAYERS)
    writer.add_embedding_length(WIDTH)
    writer.add_feed_forward_length(MLP_WIDTH)
    writer.add_head_count(2)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("gpt-2")
    writer.add_token_list(tokens)
    writer.add_token_types([1] * (len(tokens) - 1) + [3])
    writer.add_token_merges(["a b"])
    writer.add_eos_token_id(len(tokens) - 1)
    writer.add_chat_template("{% for message in messages %}{{ message.content }}{% endfor %}")
    if adjust:
        adjust(writer)
    random = np.random.default_rng(0)

    def add_matrix(prefix, name, rows, columns):
        size = (scales or {}).get(name, 1) / columns**0.5
        values = random.normal(0, size, (rows, columns)).astype(np.float32)
        writer.add_tensor(f"{prefix}{name}.weight", gguf.quantize(values, Q8_0), raw_dtype=Q8_0)

    add_matrix("", "token_embd", len(tokens), WIDTH)
    add_matrix("", "output", len(tokens), WIDTH)
    writer.add_tensor("output_norm.weight", np.ones(WIDTH, np.float32))
    for prefix in (f"blk.{layer}." for layer in range(LAYERS)):
        for name in ("attn_norm", "ffn_norm"):
            writer.add_tensor(f"{prefix}{name}.weight", np.ones(WIDTH, np.float32))
        for name in ("attn_q", "attn_k", "attn_v", "attn_output"):
            add_matrix(prefix, name, WIDTH, WIDTH)
        add_matrix(prefix, "ffn_gate", MLP_WIDTH, WIDTH)
        add_matrix(prefix, "ffn_up", MLP_WIDTH, WIDTH)
        add_matrix(prefix, "ffn_down", WIDTH, MLP_WIDTH)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path
