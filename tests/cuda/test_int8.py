"""The int8 GEMM. test_gemm_formats.py checks it on each built-in format of weights."""

from contextlib import closing
from itertools import product

import numpy as np
import pytest
from attrs import evolve

from magnitude import api
from magnitude.interfaces.registry import installed
from magnitude.testing.cases.case import HALF_OPERANDS, Data
from magnitude.testing.schedules import Feed, Feeder
from magnitude_plugins.backends.cuda.chip import Chip
from magnitude_plugins.backends.cuda.program import CudaPrograms
from tests.gpus.comparing import assert_rows_agree, beside_reference
from tests.gpus.graphs import K8V4, matrix

pytest.importorskip("torch")

LENGTH = 130
FORMATS = {
    "unsigned bytes": api.BlockFormat(
        "unsigned bytes",
        68,
        api.Field((api.Run(0, 64, 4, 0, 8),)),
        api.Factor(0, "bf16"),
        api.Factor(2, "bf16"),
    ),
    "blocks of 16": api.BlockFormat(
        "blocks of 16", 20, api.Field((api.Run(0, 16, 4, 0, 8),), zero=200), api.Factor(0, "f32")
    ),
}


@pytest.fixture(autouse=True)
def int8(gpu, monkeypatch):
    if gpu.chip.has_wgmma:
        pytest.skip("Hopper has an int8 GEMM only when it imitates another chip")
    monkeypatch.setattr(Chip, "prefers_int8", True)


def prompt(run):
    run.step(Feed(run.store.sequence(), LENGTH, outputs=32))


def in_prefill(value):
    """Otherwise a matmul would run only on the rows that need outputs, as a GEMV."""
    return {"out": api.previous(value)}


def test_an_input_loses_half_a_step_of_its_own_block_and_no_more(device):
    """The matrix is the identity, so the results are the inputs as they were rounded."""
    blocks = np.zeros((256, 8, 34), np.uint8)
    blocks[..., :2] = np.ones(1, "<f2").view(np.uint8)
    blocks[..., 2:] = np.eye(256).reshape(256, 8, 32)
    raw = blocks.reshape(256, -1)
    identity = api.Tensor(
        "identity", (256, 256), installed().formats["Q8_0"], lambda a, b: raw[a:b]
    )
    data = Data(LENGTH)
    sizes = data.random.permuted(np.tile([0, 1e-3, 0.1, 1, 1, 300, 4e4, 1e6], (LENGTH, 1)), axis=1)
    x = data.random.uniform(-1, 1, (LENGTH, 8, 32)) * sizes[..., None]
    x[-2, 0, 0], x[-3, 7, 31] = np.nan, np.inf
    graph = api.Graph(in_prefill(api.linear(data.given(x.reshape(LENGTH, -1)), identity)), LENGTH)
    with closing(device.load(graph)) as weights, closing(weights.compile(K8V4, {})) as executor:
        prompt(run := Feeder(executor, data.tokens))
    got, x = run.outputs["out"].reshape(32, 8, 32), x[-33:-3]
    assert not np.isfinite(got[-2:]).any()
    # Near a million, a step may be 1/32 too long. Rounding to 16 bits adds up to 1/16 of a step.
    steps = np.abs(x).max(axis=-1, keepdims=True) / 127
    errors = np.abs(got[:-2] - x)
    assert (errors <= (0.5 * 33 / 32 + 1 / 16) * steps).all()
    assert (errors > 0.4 * steps).any(), "it did not round to int8"


@pytest.mark.full
@pytest.mark.parametrize(
    ("up", "gate"),
    [("unsigned bytes", "Q3_K"), ("blocks of 16", "Q5_0"), ("Q2_K", "MXFP4"), ("Q5_1", "TQ2_0")],
)
def test_unusual_formats_and_unlike_ones_in_one_kernel(device, up, gate):
    data, formats = Data(LENGTH), {**installed().formats, **FORMATS}
    x = data.bytes_exact(512)
    up, gate = (api.linear(x, data.matrix(formats[name], 40, 512)) for name in (up, gate))
    outputs = in_prefill(api.apply("silu", gate) * up)
    assert_rows_agree(*beside_reference(device, data, outputs, prompt), HALF_OPERANDS)


def test_a_trial_compares_both_gemms_on_inputs_that_int8_holds(device):
    """On other inputs they differ by 0.5%, which is too near what the tuner takes for a fault."""
    data = Data(64)
    outputs = in_prefill(api.linear(data.normal(256), matrix(data, "Q4_K", 64, 256)))
    with closing(device.load(api.Graph(outputs, LENGTH))) as weights:
        (kernel,) = (k for k in weights.tunables(K8V4, 1 << 20) if "int8" in k.parameters)
        with kernel.bench() as compile_trial:
            halves, bytes = (compile_trial({**kernel.default, "int8": n}).result() for n in (0, 1))
    assert 0 < np.linalg.norm(bytes - halves) < HALF_OPERANDS * np.linalg.norm(halves)


def gemms(chip, *formats):
    """Each format's matmul, gated matmul and experts. They share kernels where they can."""
    data = Data(8)
    x, chosen, results = data.normal(256), data.integers(0, 2, 1), []
    for name in formats:
        plain, gate, up = (api.linear(x, matrix(data, name, 256, 256)) for _ in range(3))
        routed = api.stacked_linear(x, matrix(data, name, 2, 256, 256), chosen).reshape(-1)
        results += plain, api.apply("silu", gate) * up, routed
    program = CudaPrograms(api.Graph(in_prefill(api.concat(results)), 8), chip, K8V4).body(2048)
    return program, [kernel for kernel in program.kernels if kernel.space]


@pytest.mark.parametrize(
    ("capability", "values"),
    [(80, (0, 1)), (86, (1, 0)), (89, (1, 0)), (90, None), (120, (1, 0)), (121, (1, 0))],
)
def test_which_chips_begin_with_int8(gpu, capability, values, monkeypatch):
    monkeypatch.undo()
    chip = evolve(gpu.chip, capability=capability)
    assert {kernel.space.get("int8") for kernel in gemms(chip, "F16", "Q4_K")[1]} == {values}
    assert not any("int8" in kernel.space for kernel in gemms(chip, "F16")[1])


@pytest.mark.parametrize("format", ["Q2_K", "Q4_K", "Q6_K", "Q8_0"])
def test_every_choice_fits_in_99_kib(format):
    program, kernels = gemms(Chip(89, 128, 99 << 10), format)
    for kernel in kernels:
        for values in product(*kernel.space.values()):
            launch = program.write(kernel, dict(zip(kernel.space, values, strict=True)))
            assert launch.source.shared_bytes <= 99 << 10
