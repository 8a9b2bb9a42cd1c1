"""The Llama decoder: pre-norm layers of grouped-query attention and SwiGLU."""

from attrs import frozen

from magnitude.api import (
    Checkpoint,
    Graph,
    KVCache,
    Value,
    Weights,
    apply,
    attention,
    cache_write,
    embed,
    linear,
    rms_norm,
    rope,
)

from .settings import Settings, read_settings


def build(checkpoint: Checkpoint, weights: Weights) -> Graph:
    s = read_settings(checkpoint, weights)
    table = weights.matrix(f"{s.names.embedding}.weight", s.vocabulary, s.width, sensitive=s.tied)
    x = embed(table)
    for index in range(s.layers):
        layer = Layer(s, weights, f"{s.names.layer}.{index}")
        x = x + layer.attend(layer.norm(x, s.names.attention_norm))
        x = x + layer.mlp(layer.norm(x, s.names.mlp_norm))
    x = rms_norm(x, weights.tensor(f"{s.names.final_norm}.weight", s.width), s.epsilon)
    if not s.tied:
        table = weights.matrix(f"{s.names.head}.weight", s.vocabulary, s.width, sensitive=True)
    return Graph({"logits": linear(x, table)}, s.context)


@frozen
class Layer:
    settings: Settings
    weights: Weights
    prefix: str

    def attend(self, x: Value) -> Value:
        s, head_dim = self.settings, self.settings.rotary.head_dim
        queries = self.project(x, s.names.query, s.heads * head_dim)
        keys = self.project(x, s.names.key, s.kv_heads * head_dim)
        values = self.project(x, s.names.value, s.kv_heads * head_dim, sensitive=True)
        cache = KVCache(s.kv_heads, head_dim, head_dim, s.retention)
        written = cache_write(rope(keys, s.rotary), values, cache)
        mixed = attention(rope(queries, s.rotary), written)
        return self.project(mixed, s.names.attention_output, s.width)

    def mlp(self, x: Value) -> Value:
        s = self.settings
        gate = apply("silu", self.project(x, s.names.gate, s.mlp_width))
        return self.project(gate * self.project(x, s.names.up, s.mlp_width), s.names.down, s.width)

    def norm(self, x: Value, name: str) -> Value:
        gain = self.weights.tensor(f"{self.prefix}.{name}.weight", x.width)
        return rms_norm(x, gain, self.settings.epsilon)

    def project(self, x: Value, name: str, width: int, sensitive: bool = False) -> Value:
        weight = self.weights.matrix(f"{self.prefix}.{name}.weight", width, x.width, sensitive)
        return linear(x, weight, self.weights.optional(f"{self.prefix}.{name}.bias", width))
