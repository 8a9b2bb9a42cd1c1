"""What each container calls a Qwen's tensors."""

from attrs import evolve, frozen

from magnitude.api import Checkpoint

IGNORED_TENSORS = (
    "model.visual.*",
    "model.language_model.visual.*",
    "visual.*",
    "vision_tower.*",
    "mtp.*",
    "*.mtp.*",
    "*.rotary_emb.inv_freq",
)
_DECODER_PREFIXES = ("model", "model.language_model", "language_model.model")


@frozen(kw_only=True)
class Names:
    """Tensor names, those after `layer` within a layer. An empty one is a layout not in use."""

    embedding: str
    final_norm: str
    head: str
    layer: str
    mixer_norm: str
    mlp_norm: str

    qkv: tuple[str, str, str]
    fused_qkv: str = ""
    query_norm: str
    key_norm: str
    attention_output: str

    delta_qkv: str
    delta_gate: str
    fused_qkvz: str = ""
    interleaved_qkvz: str
    beta: str
    time_step: str
    fused_ba: str = ""
    interleaved_ba: str
    time_step_bias: str
    decay: str
    convolution: str
    delta_norm: str
    delta_output: str

    mlp: tuple[str, str, str]
    router: str
    stacked_experts: tuple[str, str, str]
    fused_experts: tuple[str, str]
    numbered_experts: tuple[str, ...] = ()
    shared_expert: tuple[str, str, str]
    shared_gate: str


def _projections(module: str, suffix: str = "") -> tuple[str, str, str]:
    return f"{module}.gate_proj{suffix}", f"{module}.up_proj{suffix}", f"{module}.down_proj{suffix}"


def _safetensors_names(decoder: str) -> Names:
    return Names(
        embedding=f"{decoder}.embed_tokens",
        final_norm=f"{decoder}.norm",
        head="language_model.lm_head" if decoder.startswith("language_model") else "lm_head",
        layer=f"{decoder}.layers",
        mixer_norm="input_layernorm",
        mlp_norm="post_attention_layernorm",
        qkv=("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
        query_norm="self_attn.q_norm",
        key_norm="self_attn.k_norm",
        attention_output="self_attn.o_proj",
        delta_qkv="linear_attn.in_proj_qkv",
        delta_gate="linear_attn.in_proj_z",
        interleaved_qkvz="linear_attn.in_proj_qkvz",
        beta="linear_attn.in_proj_b",
        time_step="linear_attn.in_proj_a",
        interleaved_ba="linear_attn.in_proj_ba",
        time_step_bias="linear_attn.dt_bias",
        decay="linear_attn.A_log",
        convolution="linear_attn.conv1d",
        delta_norm="linear_attn.norm",
        delta_output="linear_attn.out_proj",
        mlp=_projections("mlp"),
        router="mlp.gate",
        stacked_experts=_projections("mlp.switch_mlp", ".weight"),  # as MLX writes them
        fused_experts=("mlp.experts.gate_up_proj", "mlp.experts.down_proj"),
        numbered_experts=_projections("mlp.experts.{}", ".weight"),
        shared_expert=_projections("mlp.shared_expert"),
        shared_gate="mlp.shared_expert_gate",
    )


_GGUF_NAMES = Names(
    embedding="token_embd",
    final_norm="output_norm",
    head="output",
    layer="blk",
    mixer_norm="attn_norm",
    mlp_norm="ffn_norm",
    qkv=("attn_q", "attn_k", "attn_v"),
    fused_qkv="attn_qkv",
    query_norm="attn_q_norm",
    key_norm="attn_k_norm",
    attention_output="attn_output",
    delta_qkv="attn_qkv",
    delta_gate="attn_gate",
    fused_qkvz="attn_qkv_gate",
    interleaved_qkvz="ssm_in",
    beta="ssm_beta",
    time_step="ssm_alpha",
    fused_ba="ssm_beta_alpha",
    interleaved_ba="ssm_ba",
    time_step_bias="ssm_dt.bias",
    decay="ssm_a",
    convolution="ssm_conv1d",
    delta_norm="ssm_norm",
    delta_output="ssm_out",
    mlp=("ffn_gate", "ffn_up", "ffn_down"),
    router="ffn_gate_inp",
    stacked_experts=("ffn_gate_exps.weight", "ffn_up_exps.weight", "ffn_down_exps.weight"),
    fused_experts=("ffn_gate_up_exps.weight", "ffn_down_exps.weight"),
    shared_expert=("ffn_gate_shexp", "ffn_up_shexp", "ffn_down_shexp"),
    shared_gate="ffn_gate_inp_shexp",
)


def names_in(checkpoint: Checkpoint, hybrid: bool) -> Names:
    if checkpoint.container == "gguf":
        # Despite its name, this norm comes before the MLP, outside the attention's residual.
        return evolve(_GGUF_NAMES, mlp_norm="post_attention_norm") if hybrid else _GGUF_NAMES
    outer = ("embed_tokens.weight", "norm.weight")
    found = (p for p in _DECODER_PREFIXES for name in outer if f"{p}.{name}" in checkpoint.tensors)
    return _safetensors_names(next(found, "model"))


@frozen
class PredictionNames:
    layer: str
    projection: str
    token_norm: str
    hidden_norm: str
    final_norm: str


def prediction_names(checkpoint: Checkpoint) -> PredictionNames | None:
    """The names of the multi-token prediction head, if the checkpoint holds one."""
    for name in checkpoint.tensors:
        if (at := name.removesuffix(".nextn.eh_proj.weight")) != name:
            parts = ("eh_proj", "enorm", "hnorm", "shared_head_norm")
            return PredictionNames(f"{at}.", *(f"{at}.nextn.{part}" for part in parts))
        if (at := name.removesuffix("mtp.fc.weight")) != name:
            parts = ("fc", "pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm")
            return PredictionNames(f"{at}mtp.layers.0.", *(f"{at}mtp.{part}" for part in parts))
    return None
