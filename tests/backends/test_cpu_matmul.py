"""Packing, lookups and matmuls against numpy. Needs no torch, so it also runs under emulation."""

import numpy as np
import pytest

from magnitude.api import Graph, Tensor, apply, embed, linear, rms_norm
from tests.support.graphs import (
    compiled,
    new_store,
    random_constant,
    random_matrix,
    relative_error,
    run_chunks,
)

SAMPLED = ["Q8_0", "Q4_K"]
COMMON = ["BF16", "F32", "F16", "Q4_0", "Q5_0", "Q6_K"]


def full(*names):
    return [pytest.param(name, marks=pytest.mark.full) for name in names]


FORMATS = [*SAMPLED, *full(*COMMON, "Q4_1", "Q5_1", "Q5_K", "IQ4_XS")]


def exact_inputs(rows, columns):
    """Inputs that 8 bits hold exactly, so that only float32 rounding is left to allow for."""
    random = np.random.default_rng(1)
    codes = random.integers(-127, 128, (rows, columns // 32, 32))
    codes[..., 5] = random.choice([-127, 127], codes.shape[:2])
    codes[0], codes[1] = 127, -127  # the sums most likely to overflow 16 bits
    scales = 2.0 ** random.integers(-9, -3, (*codes.shape[:2], 1))
    return Tensor.constant("inputs", (codes * scales).reshape(rows, columns))


def check_format(name):
    inputs, weight = exact_inputs(75, 512), random_matrix(name, 75, 512)
    graph = Graph({"matmul": linear(embed(inputs), weight), "lookup": embed(weight)}, 4096)
    with compiled("cpu", graph) as executor:
        got = run_chunks(executor, range(75), sizes=(1, 2, 3, 4, 5, 7, 53))
    want = inputs.floats().astype(np.float64) @ weight.floats().T
    assert relative_error(got["matmul"], want) < 1e-5
    np.testing.assert_allclose(got["lookup"], weight.floats(), rtol=0, atol=1e-6)


@pytest.mark.parametrize("name", FORMATS)
def test_format_on_each_instruction_set(name, isa):
    check_format(name)


@pytest.mark.parametrize("name", COMMON)
def test_format(name):
    check_format(name)


@pytest.mark.parametrize(
    ("name", "columns"),
    [("Q8_0", 32), ("Q8_0", 544), ("Q5_1", 1120), ("Q4_K", 768), ("Q6_K", 768)],
)
def test_a_row_does_not_depend_on_how_many_share_its_step(name, columns):
    """Many rows take another kernel on AMX, which pads tokens and odd numbers of chunks."""
    inputs, weight = random_constant(330, columns), random_matrix(name, 41, columns)
    with compiled("cpu", Graph({"y": linear(embed(inputs), weight)}, 4096)) as executor:
        few = run_chunks(executor, range(330), sizes=(5,))["y"]
        many = run_chunks(executor, range(330), sizes=(12, 17, 64))["y"]
    assert relative_error(many, few) < 1e-6


@pytest.mark.parametrize("name", [*SAMPLED, *full("Q5_1", "Q6_K")])
@pytest.mark.parametrize("byte", [0x00, 0x7F, 0x80, 0xFF])
def test_extreme_codes_do_not_saturate(name, byte, isa):
    inputs, weight = exact_inputs(8, 512), random_matrix(name, 16, 512)
    blocks = weight.read(0, 16).reshape(-1, weight.format.block_bytes)
    for run in weight.format.codes.runs:
        blocks[:, run.byte : run.byte + run.count] = byte
    with compiled("cpu", Graph({"y": linear(embed(inputs), weight)}, 64)) as executor:
        got = run_chunks(executor, range(8), sizes=(1, 7))["y"]
    x, w = inputs.floats().astype(np.float64), weight.floats()
    assert np.abs(got - x @ w.T).max() <= 1e-5 * max((np.abs(x) @ np.abs(w).T).max(), 100)


def test_rounding_activations_costs_what_8_bits_should(isa):
    inputs, weight = random_constant(40, 512), random_matrix("Q8_0", 256, 512)
    gain = random_constant(512, seed=2)
    graph = Graph({"y": linear(rms_norm(embed(inputs), gain, 1e-5), weight)}, 64)
    with compiled("cpu", graph) as executor:
        got = run_chunks(executor, range(40))["y"]
    x = inputs.floats()
    x = x / np.sqrt((x * x).mean(1, keepdims=True) + 1e-5) * gain.floats()
    steps = np.abs(x).reshape(40, -1, 32).max(2) / 127
    expected = np.sqrt((steps**2).mean() / 12 / (x * x).mean())
    want = x @ weight.floats().T
    assert np.linalg.norm(got - want) / np.linalg.norm(want) == pytest.approx(expected, rel=0.1)


@pytest.mark.parametrize("threads", [1, 3, 8])
def test_mixed_formats_bias_gate_and_residual_in_one_launch(threads):
    inputs, bias = exact_inputs(64, 512), random_constant(512, seed=3)
    gate, up, square = (
        random_matrix(name, rows, 512, seed)
        for seed, (name, rows) in enumerate([("Q4_K", 200), ("BF16", 200), ("Q6_K", 512)])
    )
    x = embed(inputs)
    outputs = {
        "gated": apply("silu", linear(x, gate)) * linear(x, up),
        "residual": linear(x, square, bias) + x,
    }
    with compiled("cpu", Graph(outputs, 64), threads=threads) as executor:
        got = run_chunks(executor, range(64), sizes=(1, 63))
    x = inputs.floats().astype(np.float64)
    gates = x @ gate.floats().T
    silu = gates * 0.5 * (1 + np.tanh(gates / 2))
    assert relative_error(got["gated"], silu * (x @ up.floats().T)) < 1e-5
    assert relative_error(got["residual"], x @ square.floats().T + bias.floats() + x) < 1e-5


def test_float_matrices_of_any_width(isa):
    inputs, weight = random_constant(9, 37), random_matrix("F16", 5, 37)
    with compiled("cpu", Graph({"y": linear(embed(inputs), weight)}, 64)) as executor:
        got = run_chunks(executor, range(9), sizes=(1, 8))["y"]
    assert relative_error(got, inputs.floats() @ weight.floats().T) < 1e-5


def test_bad_steps_are_refused_before_they_reach_native_code():
    with compiled("cpu", Graph({"y": embed(random_constant(4, 32))}, 4096)) as executor:
        for tokens, outputs, cause in [
            ([4], 1, "token ids"),
            ([-1], 1, "token ids"),
            ([0] * (executor.max_rows + 1), 1, "a step takes"),
            ([0] * executor.max_rows, executor.max_outputs + 1, "a step takes"),
        ]:
            with pytest.raises(ValueError, match=cause):
                executor.run([new_store(executor).sequence().extend(tokens, outputs)])
