"""Both GEMMs in each weight format. The conformance cases for formats never reach them, since a
matmul that only outputs depend on runs on those few rows, as a GEMV."""

import pytest

from magnitude import api
from magnitude.interfaces.registry import installed
from magnitude.testing.cases.case import HALF_OPERANDS, Data
from magnitude.testing.schedules import Feed
from tests.gpus.comparing import assert_rows_agree, beside_reference
from tests.gpus.graphs import matrix

pytest.importorskip("torch")

FORMATS = [name for name, each in installed().formats.items() if isinstance(each, api.BlockFormat)]


def prompt(run):
    run.step(Feed(run.store.sequence(), len(run.tokens), outputs=2))


@pytest.mark.parametrize(
    ("format", "routed"),
    [
        pytest.param(name, routed, marks=[pytest.mark.full] * ((name, routed) != ("Q4_K", False)))
        for name in FORMATS
        for routed in (False, True)
    ],
)
def test_format(device, each_matmul, format, routed):
    """Rows, tokens and, if the format allows it, columns end within a tile. A running sum makes
    every token count."""
    data, block = Data(137), installed().formats[format].block
    x = data.bytes_exact(columns := 256 + block)
    if routed:
        y = api.stacked_linear(x, matrix(data, format, 3, 37, columns), data.integers(0, 3, 1))
    else:
        y = api.linear(x, matrix(data, format, 149, columns))
    outputs = {"summed": api.scan("linear", 0.99, y.reshape(-1))}
    for _ in each_matmul():
        assert_rows_agree(*beside_reference(device, data, outputs, prompt), HALF_OPERANDS)
