from collections import defaultdict

import gguf
import numpy as np
import pytest

from magnitude.errors import CheckpointError
from magnitude_plugins.quantizers.encoders import RECIPES
from tests.support.resources import peer_gguf

CHOOSE = {recipe.name: recipe.choose for recipe in RECIPES}
ENCODERS = {
    encoder.format.name: encoder
    for columns in (32, 256)
    for sensitive in (False, True)
    for encoder in [CHOOSE["q4_k"](columns, sensitive)]
}
NORMAL_ERROR = {"Q8_0": 0.0055, "Q6_K": 0.0185, "Q5_0": 0.043, "Q4_K": 0.073}
every_format = pytest.mark.parametrize("name", ENCODERS)
pytestmark = pytest.mark.filterwarnings("error")


def rms(values):
    return np.sqrt(np.mean(np.square(values, dtype=np.float64)))


def round_trip(name, weights):
    return gguf.quants.dequantize(ENCODERS[name].encode(weights), gguf.GGMLQuantizationType[name])


def normal(rows=32, columns=512):
    return np.random.default_rng(0).standard_normal((rows, columns), np.float32)


@pytest.mark.parametrize(
    ("recipe", "columns", "sensitive", "expected"),
    [
        ("q8_0", 2048, False, "Q8_0"),
        ("q8_0", 96, True, "Q8_0"),
        ("q8_0", 48, False, None),
        ("q4_k", 2048, False, "Q4_K"),
        ("q4_k", 2048, True, "Q6_K"),
        ("q4_k", 960, False, "Q5_0"),
        ("q4_k", 960, True, "Q8_0"),
        ("q4_k", 100, True, None),
    ],
)
def test_recipes_choose_a_format_that_divides_the_row(recipe, columns, sensitive, expected):
    encoder = CHOOSE[recipe](columns, sensitive)
    assert (encoder and encoder.format.name) == expected


@every_format
@pytest.mark.parametrize("size", [1e-3, 0.05, 1, 1e4])
def test_error_on_normal_weights(name, size):
    weights = normal() * np.float32(size)
    before = weights.copy()
    assert rms(round_trip(name, weights) - weights) < NORMAL_ERROR[name] * size * 1.05
    assert np.array_equal(weights, before)


@every_format
@pytest.mark.parametrize(
    "weights",
    [
        np.zeros((2, 256)),
        np.full((2, 256), 0.37),
        np.full((2, 256), -0.37),
        np.abs(normal()) + 3,
        -np.abs(normal()) - 3,
        -1 + 1e-6 * normal(),
        np.eye(256) * 100,
        np.sign(normal()) * 2.0**17,
        normal() * np.logspace(-40, 0, 512),
        normal() * 1e-25,
        normal() * 1e-42,
    ],
    ids=lambda weights: f"{weights.min():.2g}..{weights.max():.2g}",
)
def test_degenerate_weights_stay_within_a_step(name, weights):
    weights = weights.astype(np.float32)
    step = 2 * np.abs(weights).max() / (2 ** ENCODERS[name].format.codes.bits - 1)
    assert np.abs(round_trip(name, weights) - weights).max() <= step + 1e-20


@every_format
def test_rows_are_encoded_independently(name):
    weights, encode = normal(), ENCODERS[name].encode
    assert np.array_equal(encode(weights), np.vstack([encode(row[None]) for row in weights]))


@every_format
@pytest.mark.parametrize(
    ("value", "message"),
    [(np.nan, "NaN or infinite"), (-np.inf, "NaN or infinite"), (1e30, "too large")],
)
def test_unusable_weights_are_refused(name, value, message):
    weights = normal()
    weights[3, 77] = value
    with pytest.raises(CheckpointError, match=message):
        ENCODERS[name].encode(weights)


@pytest.fixture(scope="module")
def errors_beside_llama_cpp():
    """For each format, (our error, theirs) on some real matrices."""
    originals = {tensor.name: tensor.data for tensor in gguf.GGUFReader(peer_gguf("f16")).tensors}
    errors = defaultdict(list)
    for tensor in gguf.GGUFReader(peer_gguf("q4_k_m")).tensors:
        name = tensor.tensor_type.name
        if name in ENCODERS:
            weights = originals[tensor.name][:48].astype(np.float32)
            theirs = gguf.quants.dequantize(tensor.data[:48], tensor.tensor_type)
            errors[name].append((rms(round_trip(name, weights) - weights), rms(theirs - weights)))
    return errors


@every_format
@pytest.mark.full
def test_error_on_real_weights_is_close_to_llama_cpp(name, errors_beside_llama_cpp):
    ours, theirs = np.transpose(errors_beside_llama_cpp[name])
    print(f"{name}: {np.mean(ours / theirs):.4f} of llama.cpp's error over {len(ours)} matrices")
    assert (ours < 1.03 * theirs).all()
