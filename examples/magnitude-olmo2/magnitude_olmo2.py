"""OLMo 2: a Llama that normalizes each branch's output, and its queries and keys."""

from collections.abc import Callable

from magnitude import api

# Each part's name in safetensors, and in GGUF. {} stands for the layer.
NAMES = {
    "embedding": ("model.embed_tokens", "token_embd"),
    "query": ("model.layers.{}.self_attn.q_proj", "blk.{}.attn_q"),
    "key": ("model.layers.{}.self_attn.k_proj", "blk.{}.attn_k"),
    "value": ("model.layers.{}.self_attn.v_proj", "blk.{}.attn_v"),
    "query_norm": ("model.layers.{}.self_attn.q_norm", "blk.{}.attn_q_norm"),
    "key_norm": ("model.layers.{}.self_attn.k_norm", "blk.{}.attn_k_norm"),
    "output": ("model.layers.{}.self_attn.o_proj", "blk.{}.attn_output"),
    "attention_norm": ("model.layers.{}.post_attention_layernorm", "blk.{}.post_attention_norm"),
    "gate": ("model.layers.{}.mlp.gate_proj", "blk.{}.ffn_gate"),
    "up": ("model.layers.{}.mlp.up_proj", "blk.{}.ffn_up"),
    "down": ("model.layers.{}.mlp.down_proj", "blk.{}.ffn_down"),
    "mlp_norm": ("model.layers.{}.post_feedforward_layernorm", "blk.{}.post_ffw_norm"),
    "final_norm": ("model.norm", "output_norm"),
    "head": ("lm_head", "output"),
}


class Olmo2:
    def __init__(self, checkpoint: api.Checkpoint, weights: api.Weights) -> None:
        self.weights = weights
        self.gguf = checkpoint.container == "gguf"
        config = api.Config(checkpoint.config, "olmo2." if self.gguf else "")
        if "attention.sliding_window" in config:
            raise api.UnsupportedError("this is OLMo 3, whose GGUF files also say olmo2")
        if config.text("hidden_act", default="silu") != "silu":
            raise api.UnsupportedError("the hidden_act of OLMo 2 must be silu")
        self.layers = config.count("num_hidden_layers", "block_count")
        self.context = config.count("max_position_embeddings", "context_length")
        self.width = config.count("hidden_size", "embedding_length")
        self.mlp_width = config.count("intermediate_size", "feed_forward_length")
        self.epsilon = config.positive("rms_norm_eps", "attention.layer_norm_rms_epsilon")
        self.kv_heads = config.count("num_key_value_heads", "attention.head_count_kv")
        heads = config.count("num_attention_heads", "attention.head_count")
        self.head_dim = self.width // heads
        if self.gguf:
            self.rotary = api.gguf_rotary(self.head_dim, config)
        else:
            rope = config.section("rope_scaling", "rope_parameters")
            base = (rope if "rope_theta" in rope else config).positive("rope_theta")
            self.rotary = api.scaled_rotary(self.head_dim, self.head_dim, base, rope)

    def name(self, part: str, layer: int = 0) -> str:
        return NAMES[part][self.gguf].format(layer) + ".weight"

    def project(self, x: api.Value, part: str, layer: int, width: int) -> api.Value:
        name, sensitive = self.name(part, layer), part == "value"
        return api.linear(x, self.weights.matrix(name, width, x.width, sensitive))

    def norm(self, x: api.Value, part: str, layer: int = 0) -> api.Value:
        return api.rms_norm(x, self.weights.tensor(self.name(part, layer), x.width), self.epsilon)

    def attend(self, x: api.Value, layer: int) -> api.Value:
        kv_width = self.kv_heads * self.head_dim
        queries = self.norm(self.project(x, "query", layer, self.width), "query_norm", layer)
        keys = self.norm(self.project(x, "key", layer, kv_width), "key_norm", layer)
        values = self.project(x, "value", layer, kv_width)
        cache = api.KVCache(self.kv_heads, self.head_dim, self.head_dim)
        written = api.cache_write(api.rope(keys, self.rotary), values, cache)
        mixed = api.attention(api.rope(queries, self.rotary), written)
        return self.project(mixed, "output", layer, self.width)

    def mlp(self, x: api.Value, layer: int) -> api.Value:
        gate = api.apply("silu", self.project(x, "gate", layer, self.mlp_width))
        hidden = gate * self.project(x, "up", layer, self.mlp_width)
        return self.project(hidden, "down", layer, self.width)

    def graph(self) -> api.Graph:
        vocabulary = self.weights.shape(self.name("embedding"))[0]
        table = self.weights.matrix(self.name("embedding"), vocabulary, self.width)
        head = self.weights.matrix(self.name("head"), vocabulary, self.width, sensitive=True)
        x, layers = api.embed(table), []
        for layer in range(self.layers):
            x = x + self.norm(self.attend(x, layer), "attention_norm", layer)
            x = x + self.norm(self.mlp(x, layer), "mlp_norm", layer)
            layers.append(x)
        hidden = self.norm(x, "final_norm")
        taps = api.Taps(embedding=table, layers=layers, hidden=hidden, head=head)
        return api.Graph({"logits": api.linear(hidden, head)}, self.context, taps)


@api.hookimpl
def register_architectures(register: Callable[[api.Architecture], None]) -> None:
    register(
        api.Architecture(
            name="olmo2",
            families=("olmo2",),
            build=lambda checkpoint, weights: Olmo2(checkpoint, weights).graph(),
            stop_tokens=("<|endoftext|>",),
        )
    )
