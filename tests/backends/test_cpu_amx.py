"""The kernel for Intel's matrix unit, on a processor that need not have one."""

import shutil
from pathlib import Path

import pytest
from attrs import evolve

from magnitude.api import Graph, embed, linear
from magnitude.testing import check_backend
from magnitude_plugins.backends.cpu import compiler, isa, parameters
from tests.support.graphs import (
    compiled,
    random_constant,
    random_matrix,
    relative_error,
    run_chunks,
)

FULL = pytest.mark.full


@pytest.fixture
def emulate(runnable_isas, monkeypatch, tmp_path):
    """Calling it swaps the unit's instructions for C. Gives the sources that then use them."""
    if "avx512" not in runnable_isas:
        pytest.skip("the rest of the kernel needs AVX-512 with VNNI")

    def start():
        kernels = shutil.copytree(compiler.KERNELS, tmp_path / "kernels")
        shutil.copy(Path(__file__).with_name("amx_in_c.h"), kernels / "amx.h")
        monkeypatch.setattr(compiler, "KERNELS", kernels)
        monkeypatch.setattr(compiler, "_text", compiler._text.__wrapped__)
        emulated = evolve(isa.AMX, macros=frozenset())
        monkeypatch.setattr(compiler, "choose_isa", lambda macros: emulated)
        monkeypatch.setattr(parameters, "AMX", emulated)
        sources, cached = set(), compiler.Compiler.cached

        def note(self, source):
            if dict(source.parameters).get("AMX_TOKENS"):
                sources.add(source)
            return cached(self, source)

        monkeypatch.setattr(compiler.Compiler, "cached", note)
        return sources

    return start


def matmul(name, columns, rows):
    inputs, weight = random_constant(rows, columns), random_matrix(name, 41, columns)
    with compiled("cpu", Graph({"y": linear(embed(inputs), weight)}, 4096)) as executor:
        return run_chunks(executor, range(rows), sizes=(12, 17, rows - 29))["y"]


@pytest.mark.parametrize(
    ("name", "columns"),
    [
        ("Q8_0", 544),
        ("Q4_K", 768),
        *(
            pytest.param(name, 1280, marks=FULL)
            for name in ("Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q5_K", "Q6_K", "IQ4_XS")
        ),
    ],
)
def test_it_gives_the_vector_kernels_results(name, columns, emulate, monkeypatch):
    monkeypatch.setenv("MAGNITUDE_CPU_ISA", "avx512")
    expected = matmul(name, columns, 93)
    used = emulate()
    assert relative_error(matmul(name, columns, 93), expected) < 1e-6
    assert used


@FULL
@pytest.mark.parametrize(
    "case", ["projection/mlp", "projection/mlp_tuned", "experts/codes", "stacked/Q4_K"]
)
def test_conformance(case, emulate):
    pytest.importorskip("torch")
    used = emulate()
    check_backend("cpu", case, threads=2)
    assert used
