"""Hands a checkpoint's tensors to an architecture, checked, and quantized where asked."""

from collections.abc import Iterable, Mapping
from fnmatch import fnmatchcase

import numpy as np

from magnitude.checkpoint.base import Checkpoint, StoredTensor
from magnitude.errors import CheckpointError, UnsupportedError
from magnitude.weights.formats import Bytes, Conversion, Encoder, FloatFormat, Format, Recipe
from magnitude.weights.tensor import Tensor


class Weights:
    """Reads no weights itself, so a graph of any size is built in an instant."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        formats: Mapping[str, Format | Conversion],
        recipe: Recipe | None = None,
    ) -> None:
        self._checkpoint = checkpoint
        self._formats = formats
        self._recipe = recipe
        self._taken: set[str] = set()
        self._converted: set[str] = set()
        self._to_encode: list[tuple[Tensor, Encoder]] = []
        self._encoded: list[Tensor] = []

    def __contains__(self, name: str) -> bool:
        return name in self._checkpoint.tensors

    def shape(self, name: str) -> tuple[int, ...]:
        if name not in self:
            raise CheckpointError(f"{self._checkpoint.name} lacks the tensor {name}")
        return self._checkpoint.tensors[name].shape

    def tensor(self, name: str, *shape: int) -> Tensor:
        """A tensor as it is stored, unless its type has to be converted."""
        if self.shape(name) != shape:
            raise CheckpointError(
                f"{name} has shape {self.shape(name)}, but the model's settings call for {shape}"
            )
        stored = self._checkpoint.tensors[name]
        if stored.type not in self._formats:
            raise UnsupportedError(
                f"{name} has the type {stored.type}, which no installed plugin reads "
                f"(known: {', '.join(self._formats)})"
            )
        self._taken.add(name)
        format = self._formats[stored.type]
        if not isinstance(format, Conversion):
            return Tensor(name, shape, format, stored.read)
        self._converted.add(format.name)
        tensor = _decoded(stored, format)
        if format.encoder and tensor.columns % format.encoder.format.block == 0:
            return self._encoding(tensor, format.encoder)
        return tensor

    def optional(self, name: str, *shape: int) -> Tensor | None:
        return self.tensor(name, *shape) if name in self else None

    def matrix(self, name: str, rows: int, columns: int, sensitive: bool = False) -> Tensor:
        """A matrix that `--quantize` applies to. Sensitive ones keep more bits."""
        return self.quantized(self.tensor(name, rows, columns), sensitive)

    def quantized(self, tensor: Tensor, sensitive: bool = False) -> Tensor:
        """Applies `--quantize` to a matrix, or a stack of them, made from stored tensors."""
        if not self._recipe or not isinstance(tensor.format, FloatFormat):
            return tensor
        if tensor.format.name in self._converted:  # such as integers, which must stay exact
            return tensor
        encoder = self._recipe.choose(tensor.columns, sensitive)
        return self._encoding(tensor, encoder) if encoder else tensor

    def _encoding(self, tensor: Tensor, encoder: Encoder) -> Tensor:
        index = len(self._to_encode)
        self._to_encode.append((tensor, encoder))
        return Tensor(
            tensor.name, tensor.shape, encoder.format, lambda a, b: self._encoded[index].read(a, b)
        )

    def _check_all_taken(self, ignored: Iterable[str]) -> None:
        """A tensor that the graph leaves out would change the answers without a sign."""
        left = sorted(
            name
            for name in self._checkpoint.tensors.keys() - self._taken
            if not any(fnmatchcase(name, pattern) for pattern in ignored)
        )
        if left:
            names = ", ".join(left[:3]) + (f" and {len(left) - 3} more" if len(left) > 3 else "")
            raise UnsupportedError(
                f"{self._checkpoint.name} has tensors that its architecture does not use: {names}"
            )

    def _encode(self, threads: int) -> None:
        """Make the matrices that are to be quantized readable."""
        if self._to_encode:
            from magnitude.weights.cache import quantize_all

            self._encoded = quantize_all(self._to_encode, self._checkpoint.fingerprint, threads)


def _decoded(stored: StoredTensor, conversion: Conversion) -> Tensor:
    def read(start: int, stop: int) -> Bytes:
        raw = stored.read(start, stop)
        try:
            return np.ascontiguousarray(conversion.decode(raw), "<f4").view(np.uint8)
        except CheckpointError as error:
            raise CheckpointError(f"cannot read {stored.name}: {error}") from error

    return Tensor(stored.name, stored.shape, FloatFormat(conversion.name, "f32"), read)
