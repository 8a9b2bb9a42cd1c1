"""Checks a quantizer's formats against an independent decoder, and its recipes against rounding."""

from collections import Counter
from collections.abc import Mapping
from itertools import product

import numpy as np
from attrs import astuple
from numpy.typing import ArrayLike

from magnitude.checkpoint.base import Checkpoint, StoredTensor
from magnitude.interfaces.quantizer import Quantizer
from magnitude.testing.comparison import ConformanceError, require, row_errors
from magnitude.weights.formats import (
    FLOAT_BYTES,
    BlockFormat,
    Bytes,
    Conversion,
    Encoder,
    Field,
    Format,
)

COLUMNS = (32, 96, 100, 256, 768)
ROW_SIZES = (0.01, 0.1, 1.0, 10.0)
DECODING = 1e-6
"""Factors may be multiplied in another order."""
ROUNDING = 3.0
"""Rounding normal values to b bits costs about 1.7 / 2 ** b of their size."""


def check_quantizer(
    quantizer: Quantizer, samples: Mapping[str, tuple[Bytes, ArrayLike]] | None = None
) -> None:
    """`samples` has an entry for each format and conversion, by name: stored bytes as
    [rows, row bytes], and what an independent decoder makes of them as [rows, columns].

    Raises `ConformanceError` if a layout is impossible or decodes to other values, an encoder loses
    more than its bits explain, or `adapt` disturbs an ordinary checkpoint.
    """
    samples = samples or {}
    readers: list[Format | Conversion] = [*quantizer.formats, *quantizer.conversions]
    if differing := {reader.name for reader in readers} ^ samples.keys():
        raise ValueError(f"each format and conversion needs one sample: see {sorted(differing)}")
    for reader in readers:
        if isinstance(reader, BlockFormat):
            _check_layout(reader)
        _check_decoding(reader, *samples[reader.name])
        if isinstance(reader, Conversion) and reader.encoder:
            _check_encoder(reader.encoder, 8 * reader.encoder.format.block, reader.name)
    for recipe in quantizer.recipes:
        chosen = [(c, recipe.choose(c, s)) for c, s in product(COLUMNS, (False, True))]
        require(any(e for _, e in chosen), f"{recipe.name} quantizes no rows of {COLUMNS} values")
        for columns, encoder in chosen:
            if encoder:
                _check_encoder(encoder, columns, recipe.name)
    _check_adapting(quantizer)


def _check_layout(format: BlockFormat) -> None:
    """Native code follows the description, so it must stay within the block."""
    name = format.name
    _check_field(format.codes, format.block_bytes, f"the codes of {name}")
    for factor in filter(None, (format.scale, format.minimum)):
        inside = 0 <= factor.byte <= format.block_bytes - FLOAT_BYTES[factor.kind]
        require(inside, f"a factor of {name} lies outside its block")
        if factor.groups:
            _check_field(factor.groups, format.block_bytes, f"the group factors of {name}")
            fits = factor.groups.count * format.group == format.block
            require(fits, f"the group factors of {name} do not divide its block evenly")


def _check_field(field: Field, block_bytes: int, label: str) -> None:
    require(field.runs, f"{label} have no runs")
    filled: Counter[tuple[int, int]] = Counter()
    for run in field.runs:
        inside = run.byte + run.count <= block_bytes and run.shift + run.width <= 8
        require(inside and min(astuple(run)) >= 0, f"{label} lie outside their block: {run}")
        elements = range(run.first, run.first + run.count)
        filled.update(product(elements, range(run.into, run.into + run.width)))
    require(field.bits <= 8, f"{label} have more than 8 bits")
    for element, bit in product(range(field.count), range(field.bits)):
        times = filled[element, bit]
        require(times == 1, f"{label} set bit {bit} of element {element} {times} times")
    if table := field.table:
        fits = len(table) == 2**field.bits <= 16 and -128 <= min(table) <= max(table) <= 127
        require(fits, f"{label} need a table of one signed byte for each code, of up to 4 bits")


def _check_decoding(reader: Format | Conversion, stored: Bytes, values: ArrayLike) -> None:
    expected = np.asarray(values, np.float32)
    if stored.dtype != np.uint8 or stored.ndim != 2 or expected.shape[:-1] != stored.shape[:1]:
        raise ValueError(f"the sample of {reader.name} must be rows of bytes and rows of values")
    if not (np.isfinite(expected).all() and expected.any()):
        raise ValueError(f"the sample of {reader.name} must be finite, and not all zeros")
    decoded = reader.decode(stored)
    require(decoded.shape == expected.shape, f"{reader.name} decodes to the shape {decoded.shape}")
    # Value by value, since a block with a small scale would vanish from its row's norm.
    wrong = ~np.isclose(decoded, expected, DECODING, DECODING * np.median(np.abs(expected)))
    first = np.argwhere(wrong)[:1].ravel().tolist()
    require(not first, f"{reader.name} decodes {wrong.sum()} values wrongly, from {first}")


def _check_encoder(encoder: Encoder, columns: int, owner: str) -> None:
    format = encoder.format
    label = f"{owner}, encoding rows of {columns} as {format.name}"
    _check_layout(format)
    require(columns % format.block == 0, f"{label}: they are not whole blocks of {format.block}")
    sizes = np.repeat([0.0, *ROW_SIZES], 16)[:, None]
    values = (np.random.default_rng(0).standard_normal((len(sizes), columns)) * sizes).astype("f4")
    stored = encoder.encode(values.copy())
    shape = (len(values), columns // format.block * format.block_bytes)
    require(stored.dtype == np.uint8 and stored.shape == shape, f"{label}: expected {shape} bytes")
    pieces = [encoder.encode(rows) for rows in np.split(values.copy(), [1, 37])]
    require(
        np.array_equal(np.concatenate(pieces), stored),
        f"{label}: a row's bytes depend on chance, or on the rows encoded with it",
    )
    by_size = (1 + len(ROW_SIZES), -1)
    decoded, exact = format.decode(stored).reshape(by_size), values.reshape(by_size)
    require(not decoded[0].any(), f"{label}: zeros do not stay zeros")
    error = row_errors(decoded[1:], exact[1:]).max()
    limit = min(ROUNDING / 2**format.codes.bits, 0.9)
    require(error <= limit, f"{label}: relative error {error:.2g} exceeds {limit:.2g}")


def _check_adapting(quantizer: Quantizer) -> None:
    if not quantizer.adapt:
        require(not quantizer.methods, f"{quantizer.name} has methods, but no adapt")
        return

    def read(start: int, stop: int) -> Bytes:
        raise ConformanceError(f"the adapt of {quantizer.name} reads weights")

    shapes = {"layer.weight": (64, 256), "layer.bias": (64,), "norm.weight": (256,)}
    tensors = {name: StoredTensor(name, shape, "F16", read) for name, shape in shapes.items()}
    for container in ("gguf", "safetensors"):
        ordinary = Checkpoint(
            name="ordinary",
            container=container,
            family="ordinary",
            config={},
            tensors=dict(tensors),
            files=(),
            fingerprint="ordinary",
            load_tokenizer=lambda: None,
            chat_template=None,
            stop_tokens=frozenset(),
            sampling={},
        )
        require(
            quantizer.adapt(ordinary).tensors == tensors,
            f"the adapt of {quantizer.name} changes the tensors of an ordinary {container} model",
        )
