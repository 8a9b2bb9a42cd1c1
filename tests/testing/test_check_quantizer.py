"""`check_quantizer` passes the built-in quantizers, and names each fault of a broken one."""

import gguf
import numpy as np
import pytest
from attrs import evolve

from magnitude.api import (
    BlockFormat,
    Conversion,
    Encoder,
    Factor,
    Field,
    Quantizer,
    Recipe,
    Run,
)
from magnitude.interfaces.registry import installed
from magnitude.testing import ConformanceError, check_quantizer

LOW, HIGH = Run(0, 16, 2, 0, 4), Run(16, 16, 2, 4, 4)
Q4_0 = BlockFormat("Q4_0", 18, Field((LOW, HIGH), zero=8), Factor(0))
KIND = gguf.GGMLQuantizationType.Q4_0


def encode(values):
    return gguf.quantize(values, KIND)


STORED = encode(np.random.default_rng(0).standard_normal((8, 64), np.float32))
SAMPLES = {"Q4_0": (STORED, gguf.dequantize(STORED, KIND))}


def with_codes(*runs, **changes):
    return evolve(Q4_0, codes=evolve(Q4_0.codes, runs=runs or (LOW, HIGH), **changes))


def recipe(encode, fits=lambda columns: columns % 32 == 0):
    return Recipe("four", lambda columns, _: Encoder(Q4_0, encode) if fits(columns) else None)


def test_a_sound_quantizer_passes():
    conversion = Conversion("packed", lambda raw: gguf.dequantize(raw, KIND), Encoder(Q4_0, encode))
    quantizer = Quantizer("sound", (Q4_0,), (recipe(encode),), (conversion,), adapt=lambda c: c)
    check_quantizer(quantizer, SAMPLES | {"packed": SAMPLES["Q4_0"]})


@pytest.mark.parametrize("quantizer", installed().quantizers, ids=lambda quantizer: quantizer.name)
def test_the_built_in_quantizers_pass(quantizer):
    """With the types that `gguf` decodes; the tests of quantizers cover the others."""
    samples = {}
    for kind, decoder in gguf.quants._type_traits.items():
        raw = np.random.default_rng(0).integers(0, 256, (256, decoder.type_size), np.uint8)
        with np.errstate(all="ignore"):
            values = gguf.dequantize(raw, kind)
        finite = np.isfinite(values).all(1)
        samples[kind.name] = raw[finite], values[finite]
    formats = tuple(f for f in quantizer.formats if f.name in samples)
    conversions = tuple(c for c in quantizer.conversions if c.name in samples)
    check_quantizer(
        evolve(quantizer, formats=formats, conversions=conversions),
        {reader.name: samples[reader.name] for reader in formats + conversions},
    )


@pytest.mark.parametrize(
    ("format", "cause"),
    [
        (with_codes(evolve(LOW, shift=4), evolve(HIGH, shift=0)), "decodes .* wrongly"),
        (with_codes(zero=7), "decodes .* wrongly"),
        (evolve(Q4_0, scale=Factor(0, "bf16")), "decodes .* wrongly"),
        (with_codes(LOW), "decodes to the shape"),
        (with_codes(LOW, evolve(HIGH, byte=3)), "outside their block"),
        (with_codes(LOW, evolve(HIGH, shift=5)), "outside their block"),
        (with_codes(LOW, evolve(HIGH, byte=-1)), "outside their block"),
        (with_codes(LOW, evolve(HIGH, first=15)), "element 15 2 times"),
        (with_codes(LOW, evolve(HIGH, first=17)), "element 16 0 times"),
        (with_codes(LOW, evolve(HIGH, into=6)), "more than 8 bits"),
        (with_codes(table=(0, 1, 2)), "table"),
        (evolve(Q4_0, minimum=Factor(17)), "factor of Q4_0 lies outside"),
        (evolve(Q4_0, scale=Factor(0, groups=Field((Run(0, 3, 2, 0, 4),)))), "divide its block"),
    ],
)
def test_broken_formats_fail(format, cause):
    with pytest.raises(ConformanceError, match=cause):
        check_quantizer(Quantizer("broken", (format,)), SAMPLES)


def test_a_broken_conversion_fails():
    conversion = Conversion("Q4_0", lambda raw: gguf.dequantize(raw, KIND) * 1.001)
    with pytest.raises(ConformanceError, match="wrongly"):
        check_quantizer(Quantizer("broken", conversions=(conversion,)), SAMPLES)


@pytest.mark.parametrize(
    ("broken", "cause"),
    [
        (recipe(encode, fits=lambda columns: True), "rows of 100 .* not whole blocks"),
        (recipe(encode, fits=lambda columns: False), "quantizes no rows"),
        (recipe(lambda x: encode(x).ravel()), "expected .* bytes"),
        (recipe(lambda x: encode(x * (1 + len(x) / 1000))), "depend on"),
        (recipe(lambda x: encode(x + 1e-4)), "zeros do not stay"),
        (recipe(lambda x: encode(x.clip(-1, 1))), "relative error"),
        (recipe(lambda x: encode(x * 0.8)), "relative error"),
    ],
)
def test_broken_recipes_fail(broken, cause):
    with pytest.raises(ConformanceError, match=cause):
        check_quantizer(Quantizer("broken", recipes=(broken,)))


@pytest.mark.parametrize(
    ("adapt", "cause"),
    [
        (None, "methods, but no adapt"),
        (lambda checkpoint: evolve(checkpoint, tensors={}), "changes the tensors"),
        (lambda checkpoint: checkpoint.tensors["layer.weight"].read(0, 1), "reads weights"),
    ],
)
def test_broken_adapting_fails(adapt, cause):
    with pytest.raises(ConformanceError, match=cause):
        check_quantizer(Quantizer("broken", adapt=adapt, methods=("mine",)))


@pytest.mark.parametrize(
    "samples",
    [{}, {"Q4_0": (STORED * 0, np.zeros((8, 64)))}, {"Q4_0": (STORED.ravel(), np.ones(512))}],
)
def test_samples_that_would_prove_nothing_are_refused(samples):
    with pytest.raises(ValueError, match="sample"):
        check_quantizer(Quantizer("sound", (Q4_0,)), samples)
