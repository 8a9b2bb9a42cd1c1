"""The functions that architectures build graphs with. Each checks its shapes, so that no backend
has to."""

from magnitude.graph import ops
from magnitude.graph.ops import Activation, Value
from magnitude.graph.rotary import Rotary
from magnitude.graph.state import KVCache
from magnitude.weights.tensor import Tensor


def embed(table: Tensor) -> Value:
    return Value(ops.Embed(table), (), table.columns)


def linear(x: Value, weight: Tensor, bias: Tensor | None = None) -> Value:
    _require(weight.columns == x.width, f"{weight.name} does not take {x.width} values")
    _require(not bias or bias.shape == (weight.rows,), f"the bias does not fit {weight.name}")
    return Value(ops.Linear(weight, bias), (x,), weight.rows)


def rms_norm(x: Value, gain: Tensor, epsilon: float) -> Value:
    _require(gain.rows == 1 and x.width % gain.columns == 0, f"{gain.name} does not fit its input")
    return Value(ops.RMSNorm(gain, epsilon), (x,), x.width)


def activate(x: Value, function: Activation) -> Value:
    return Value(ops.Activate(function), (x,), x.width)


def rope(x: Value, rotary: Rotary) -> Value:
    _require(x.width % rotary.head_dim == 0, f"{x.width} values are not whole heads")
    _require(0 < 2 * len(rotary.frequencies) <= rotary.head_dim, "the rotation exceeds its head")
    return Value(ops.Rope(rotary), (x,), x.width)


def cache_write(keys: Value, values: Value, cache: KVCache) -> Value:
    _require(keys.width == cache.heads * cache.key_dim, "the keys do not fit the cache")
    _require(values.width == cache.heads * cache.value_dim, "the values do not fit the cache")
    return Value(ops.CacheWrite(cache), (keys, values), 0)


def attention(queries: Value, written: Value, scale: float | None = None) -> Value:
    """Attend to a `cache_write`, this layer's or an earlier one's."""
    if not isinstance(written.op, ops.CacheWrite):
        raise ValueError("attention reads the result of cache_write")
    cache = written.op.cache
    _require(queries.width % (cache.heads * cache.key_dim) == 0, "the queries do not fit the cache")
    op = ops.Attention(cache, cache.key_dim**-0.5 if scale is None else scale)
    return Value(op, (queries, written), queries.width // cache.key_dim * cache.value_dim)


def _require(condition: bool, message: str) -> None:
    if not condition:
        raise ValueError(message)
