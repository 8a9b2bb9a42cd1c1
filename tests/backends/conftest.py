import pytest

from magnitude_plugins.backends.cpu.compiler import Compiler
from magnitude_plugins.backends.cpu.isa import BEST_FIRST, supported
from tests.support.edits import by_default


@pytest.fixture(scope="session")
def runnable_isas():
    return [isa.name for isa in supported(Compiler().macros)]


NAMES = [isa.name for isa in BEST_FIRST]


@pytest.fixture(params=by_default(set(NAMES) - {"avx512bw", "avxvnni"}, NAMES))
def isa(request, runnable_isas, monkeypatch):
    if request.param not in runnable_isas:
        pytest.skip(f"this processor lacks {request.param}")
    monkeypatch.setenv("MAGNITUDE_CPU_ISA", request.param)
    return request.param
