import gguf
import numpy as np
import pytest

from magnitude.weights.formats import FLOAT_BYTES, BlockFormat
from magnitude_plugins.quantizers import register_quantizers
from magnitude_plugins.quantizers.formats import FORMATS

BLOCK_FORMATS = [format for format in FORMATS if isinstance(format, BlockFormat)]


@pytest.mark.parametrize("format", FORMATS, ids=lambda format: format.name)
def test_random_bytes_decode_exactly_as_in_gguf(format):
    kind = gguf.GGMLQuantizationType[format.name]
    assert (format.block, format.block_bytes) == gguf.GGML_QUANT_SIZES[kind]
    raw = np.random.default_rng(0).integers(0, 256, (64, 5 * format.block_bytes), np.uint8)
    with np.errstate(all="ignore"):  # random scales include NaN and infinity
        ours, theirs = format.decode(raw), gguf.quants.dequantize(raw, kind)
    numbers = ~np.isnan(theirs)
    assert np.array_equal(np.isnan(ours), ~numbers)
    assert np.array_equal(ours[numbers].view(np.uint32), theirs[numbers].view(np.uint32))


@pytest.mark.parametrize("format", BLOCK_FORMATS, ids=lambda format: format.name)
def test_every_bit_of_a_block_has_one_meaning(format):
    uses = np.zeros((format.block_bytes, 8), int)
    factors = [factor for factor in (format.scale, format.minimum) if factor]
    for factor in factors:
        uses[factor.byte : factor.byte + FLOAT_BYTES[factor.kind]] += 1
    for field in [format.codes, *(factor.groups for factor in factors if factor.groups)]:
        for run in field.runs:
            uses[run.byte : run.byte + run.count, run.shift : run.shift + run.width] += 1
    assert (uses == 1).all()


def test_the_plugin_offers_its_formats_and_one_automatic_recipe():
    offered = []
    register_quantizers(offered.append)
    (quantizer,) = offered
    assert quantizer.formats == FORMATS
    assert {r.name: r.automatic for r in quantizer.recipes} == {"q8_0": True, "q4_k": False}
