"""Tensor names in each container."""

from attrs import frozen


@frozen(kw_only=True)
class Names:
    embedding: str
    head: str
    context_norm: str
    final_norm: str
    layer: str
    attention_norm: str
    query: str
    key: str
    value: str
    query_norm: str
    key_norm: str
    attention_output: str
    mlp_norm: str
    gate: str
    up: str
    down: str
    attention_convolution: tuple[str, str]
    """The fixed part of the kernel, and the projection that gives the rest."""
    mlp_convolution: tuple[str, str]
    predecessors: str
    successors: str
    selector_projection: str


SAFETENSORS = Names(
    embedding="embed_tokens",
    head="lm_head",
    context_norm="hidden_norm",
    final_norm="norm",
    layer="layers",
    attention_norm="input_layernorm",
    query="self_attn.q_proj",
    key="self_attn.k_proj",
    value="self_attn.v_proj",
    query_norm="self_attn.q_norm",
    key_norm="self_attn.k_norm",
    attention_output="self_attn.o_proj",
    mlp_norm="post_attention_layernorm",
    gate="mlp.gate_proj",
    up="mlp.up_proj",
    down="mlp.down_proj",
    attention_convolution=("attention_conv.base_kernel", "attention_conv.kernel_projection"),
    mlp_convolution=("mlp_conv.base_kernel", "mlp_conv.kernel_projection"),
    predecessors="candidate_selector.predecessor_codebook",
    successors="candidate_selector.successor_codebook",
    selector_projection="candidate_selector.hidden_projection",
)
GGUF = Names(
    embedding="token_embd",
    head="output",
    context_norm="enc.output_norm",
    final_norm="output_norm",
    layer="blk",
    attention_norm="attn_norm",
    query="attn_q",
    key="attn_k",
    value="attn_v",
    query_norm="attn_q_norm",
    key_norm="attn_k_norm",
    attention_output="attn_output",
    mlp_norm="ffn_norm",
    gate="ffn_gate",
    up="ffn_up",
    down="ffn_down",
    attention_convolution=("attn_conv_base", "attn_conv_proj"),
    mlp_convolution=("ffn_conv_base", "ffn_conv_proj"),
    predecessors="selector_predecessor",
    successors="selector_successor",
    selector_projection="selector_hidden",
)
