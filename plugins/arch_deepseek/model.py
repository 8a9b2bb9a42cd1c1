"""The DeepSeek decoder: pre-norm layers of attention, then SwiGLU or a mixture of experts."""

from magnitude.api import Checkpoint, Graph, Value, Weights, embed, linear

from . import compressed, from_gguf, from_transformers, latent
from .experts import feed_forward
from .pooling import Schedules
from .settings import MAX_CONTEXT, LatentAttention, Settings
from .streams import HyperConnections
from .tensors import Tensors


def build(checkpoint: Checkpoint, weights: Weights) -> Graph:
    if checkpoint.container == "gguf":
        s = from_gguf.read_settings(checkpoint, weights)
    else:
        s = from_transformers.read_settings(checkpoint)
    model = Tensors(checkpoint, weights, s.epsilon)
    tied = s.may_tie and "output" not in model
    table = weights.quantized(model.stored("token_embd", s.vocabulary, s.width), sensitive=tied)
    x = model.norm(_layers(embed(table), model, s), "output_norm")
    logits = linear(x, table) if tied else model.linear(x, "output", s.vocabulary, sensitive=True)
    for index in range(s.layers, s.layers + s.prediction_layers):
        weights.skip(model.layer(index).prefix)
    return Graph({"logits": logits}, min(s.context, MAX_CONTEXT))


def _layers(x: Value, model: Tensors, s: Settings) -> Value:
    layers = [model.layer(index) for index in range(s.layers)]
    if isinstance(s.attention, LatentAttention):
        for index, layer in enumerate(layers):
            x += latent.attend(layer.norm(x, "attn_norm"), layer, s.attention)
            x = feed_forward(layer.norm(x, "ffn_norm"), layer, s, index, residual=x)
        return x
    connections, schedules = HyperConnections(s.attention.streams), Schedules()
    streams = connections.spread(x)
    for index, layer in enumerate(layers):
        x, write = connections.read(streams, layer, "hc_attn")
        x = compressed.attend(layer.norm(x, "attn_norm"), layer, s.attention, index, schedules)
        streams = write(x)
        x, write = connections.read(streams, layer, "hc_ffn")
        streams = write(feed_forward(layer.norm(x, "ffn_norm"), layer, s, index))
    return connections.merge(streams, model)
