"""Fetches tensors by their role, however the checkpoint lays them out."""

import numpy as np
from attrs import evolve, frozen

from magnitude.api import CheckpointError, Tensor, Weights

from .names import Names
from .settings import Experts, LayerSettings, Settings


@frozen
class Tensors:
    """The tensors of the whole decoder, or of one layer."""

    settings: Settings
    names: Names
    weights: Weights

    def layer(self, index: int) -> "Tensors":
        return evolve(self, names=self.names.layer(index))

    def stored(self, role: str, *shape: int) -> Tensor:
        return self.weights.tensor(self.names[role], *shape)

    def matrix(self, role: str, rows: int, columns: int, sensitive: bool = False) -> Tensor:
        return self.weights.matrix(self.names[role], rows, columns, sensitive)

    def gain(self, role: str, size: int, factor: float = 1) -> Tensor:
        """A norm's gain, with a constant `factor` of the norm's output folded in."""
        gain, offset = self.stored(role, size), self.settings.gain_offset
        return gain.computed(lambda g: (g + offset) * factor) if offset or factor != 1 else gain

    def table(
        self, role: str, columns: int, least_rows: int = 1, sensitive: bool = False
    ) -> Tensor:
        """Converters trim and pad vocabularies, so only the tensor knows its number of rows."""
        name = self.names[role]
        if role == "embedding" and self.settings.tied and self.names.head in self.weights:
            name = self.names.head  # A tied table may be stored under either name.
        shape = self.weights.shape(name)
        if len(shape) != 2 or shape[0] < least_rows:
            raise CheckpointError(f"{name} of shape {shape} lacks a row for each token")
        return self.weights.matrix(name, shape[0], columns, sensitive)

    def head(self, embedding: Tensor) -> Tensor:
        if self.settings.tied:
            return embedding
        return self.weights.matrix(self.names.head, embedding.rows, embedding.columns, True)

    def attention_inputs(self, layer: LayerSettings) -> list[Tensor]:
        """The query projection, then those of keys and values, as far as the layer uses them."""
        roles, width = ("query", "key", "value"), self.settings.hidden_size
        rows = [heads * layer.head_dim for heads in (layer.heads, layer.kv_heads, layer.kv_heads)]
        used = 1 if layer.shares_cache else 2 if layer.values_from_keys else 3
        if self._has("query_key_value"):
            fused = self.stored("query_key_value", sum(rows), width)
            runs = np.split(np.arange(fused.rows), np.cumsum(rows))
            parts = [fused.take_rows(run) for run in runs[:used]]
        else:
            parts = [self.stored(roles[i], rows[i], width) for i in range(used)]
        if layer.shares_cache:  # some checkpoints keep what such a layer never reads
            for role in ("key", "value", "key_norm"):
                self.weights.skip(self.names[role])
        return [self.weights.quantized(p, roles[i] == "value") for i, p in enumerate(parts)]

    def mlp(self, inner: int) -> tuple[Tensor, Tensor, Tensor]:
        width = self.settings.hidden_size
        gate, up = self.matrix("gate", inner, width), self.matrix("up", inner, width)
        return gate, up, self.matrix("down", width, inner)

    def experts(self, experts: Experts) -> tuple[Tensor, Tensor, Tensor]:
        """The stacked gate, up and down."""
        count, inner, width = experts.count, experts.intermediate_size, self.settings.hidden_size
        if self._has("fused_experts_gate_up"):
            fused = self.stored("fused_experts_gate_up", count, 2 * inner, width)
            rows = np.arange(fused.rows).reshape(count, 2, inner)
            gate, up = fused.take_rows(rows[:, 0]), fused.take_rows(rows[:, 1])
            down = self.stored("fused_experts_down", count, width, inner)
        else:
            gate, up = (self._stack(name, count, inner, width) for name in ("gate", "up"))
            down = self._stack("down", count, width, inner)
        quantized = self.weights.quantized
        return quantized(gate), quantized(up), quantized(down)

    def expert_scales(self, count: int) -> Tensor | None:
        """Each expert's scale. A GGUF names it as the scale of NVFP4 weights, which absorb it."""
        if self.names.gguf and not self._has("expert_scales"):
            return None
        return self.stored("expert_scales", count)

    def _stack(self, projection: str, count: int, rows: int, columns: int) -> Tensor:
        role = f"experts_{projection}"
        if self.names.expert(0, projection) not in self.weights:
            return self.stored(role, count, rows, columns)
        names = (self.names.expert(index, projection) for index in range(count))
        return Tensor.stack(
            self.names[role], [self.weights.tensor(n, rows, columns) for n in names]
        )

    def _has(self, role: str) -> bool:
        return self.names[role] in self.weights
