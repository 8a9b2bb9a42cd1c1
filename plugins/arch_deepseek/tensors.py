"""Finds a DeepSeek's tensors by their GGUF names, whatever the checkpoint calls them."""

from attrs import evolve, frozen

from magnitude.api import (
    Checkpoint,
    CheckpointError,
    Tensor,
    Value,
    Weights,
    linear,
    rms_norm,
)

from . import names


@frozen
class Tensors:
    """The tensors of the model, or of one layer. A name without a suffix ends in `.weight`."""

    checkpoint: Checkpoint
    weights: Weights
    eps: float
    prefix: str = ""

    def layer(self, index: int) -> "Tensors":
        if self.checkpoint.container == "gguf":
            return evolve(self, prefix=f"blk.{index}.")
        unwrapped = "embed.weight" in self.weights or "layers.0.attn_norm.weight" in self.weights
        return evolve(self, prefix=f"layers.{index}." if unwrapped else f"model.layers.{index}.")

    def stage(self, index: int) -> "Tensors":
        """A layer of V4's drafter, in safetensors."""
        wrapped = any(name.startswith("model.mtp.") for name in self.checkpoint.tensors)
        return evolve(self, prefix=f"{'model.' * wrapped}mtp.{index}.")

    def __contains__(self, name: str) -> bool:
        return any(spelling in self.weights for spelling in self._spellings(name))

    def stored(self, name: str, *shape: int) -> Tensor:
        return self.weights.tensor(self._find(self._spellings(name)), *shape)

    def stack(self, name: str, count: int, *shape: int) -> Tensor:
        """Tensors that are stored one by one, with their number in place of `{}`."""
        patterns = self._spellings(name)
        parts = [
            self.weights.tensor(self._find([p.format(number) for p in patterns]), *shape)
            for number in range(count)
        ]
        return Tensor.stack(f"{parts[0].name} to {parts[-1].name}", parts)

    def skip(self, name: str) -> None:
        for spelling in self._spellings(name):
            self.weights.skip(spelling)

    def linear(self, x: Value, name: str, rows: int, sensitive: bool = False) -> Value:
        return linear(x, self.weights.quantized(self.stored(name, rows, x.width), sensitive))

    def exact_linear(self, x: Value, name: str, rows: int) -> Value:
        """Applies a small matrix that steers a choice, which `--quantize` leaves alone."""
        return linear(x, self.stored(name, rows, x.width))

    def norm(self, x: Value, name: str, eps: float | None = None) -> Value:
        return rms_norm(x, self.stored(name, x.width), eps or self.eps)

    def _spellings(self, name: str) -> list[str]:
        name = name if name.endswith(".bias") else f"{name}.weight"
        if self.checkpoint.container == "gguf":
            return [self.prefix + name]
        return [self.prefix + n for n in (names.LAYER if self.prefix else names.MODEL)[name]]

    def _find(self, spellings: list[str]) -> str:
        if found := next((name for name in spellings if name in self.weights), None):
            return found
        raise CheckpointError(f"{self.checkpoint.name} lacks the tensor {' or '.join(spellings)}")
