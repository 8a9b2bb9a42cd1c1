import pytest

from magnitude_plugins.backends.cpu.compiler import Compiler
from magnitude_plugins.backends.cpu.isa import BEST_FIRST, supported


@pytest.fixture(scope="session")
def runnable_isas():
    return [isa.name for isa in supported(Compiler().macros)]


@pytest.fixture(
    params=[
        pytest.param(isa.name, marks=[pytest.mark.full] * (isa.name in ("avx512bw", "avxvnni")))
        for isa in BEST_FIRST
    ]
)
def isa(request, runnable_isas, monkeypatch):
    if request.param not in runnable_isas:
        pytest.skip(f"this processor lacks {request.param}")
    monkeypatch.setenv("MAGNITUDE_CPU_ISA", request.param)
    return request.param
