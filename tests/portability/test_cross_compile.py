"""The kernels compile and link for systems that these tests cannot run them on."""

import shlex
from unittest import mock

import pytest

from magnitude.api import Graph
from magnitude.interfaces.registry import installed
from magnitude.loader import selection
from magnitude.testing.cases import all_cases
from magnitude.testing.cases.case import Data
from magnitude_plugins.backends.cpu import compiler, library
from magnitude_plugins.backends.cpu.compiler import KERNELS, Compiler, Source
from magnitude_plugins.backends.cpu.device import CpuDevice
from tests.portability.zig import zig_cc

PE, MACH_O = b"MZ", b"\xcf\xfa\xed\xfe"
TARGETS = {
    "apple-silicon": ("aarch64-macos", "apple_m1", "neon", MACH_O),
    "intel-mac": ("x86_64-macos", "haswell", "avx2", MACH_O),
    "windows": ("x86_64-windows-gnu", "haswell", "avx2", PE),
}


@pytest.fixture
def system(request, monkeypatch):
    """The backend's compiler as it would be set up there, and how that system's libraries begin."""
    target, processor, isa, magic = TARGETS[request.param]
    monkeypatch.setenv("MAGNITUDE_CC", shlex.join(zig_cc(target, processor)))
    monkeypatch.delenv("MAGNITUDE_CPU_ISA", raising=False)
    monkeypatch.setattr(compiler, "_SUFFIX", ".dll" if magic == PE else ".dylib")
    if magic == PE:
        monkeypatch.setattr(compiler, "_SYSTEM_FLAGS", ())
    tool = Compiler()
    assert tool.isa.name == isa
    return tool, magic


def one_source_of_each_kernel():
    """With parameters that the backend chose for a conformance case. Nothing is compiled."""
    unplanned = Source.of("bandwidth", STREAMS=2, NEAR=1), Source("assign"), Source("fetch")
    found = {source.name: source for source in unplanned}

    def note(source):
        found.setdefault(source.name, source)
        return source.path

    def stand_in(source, path):
        loaded = mock.MagicMock(scratch_bytes=0)
        loaded.address.return_value = loaded.call.return_value = 1
        loaded.args = lambda values: library._args_type(source.path)()
        return loaded

    with (
        mock.patch.object(Compiler, "cached", staticmethod(note)),
        mock.patch.object(library, "Library", stand_in),
    ):
        device = CpuDevice(1)
        for case in all_cases([installed().formats["Q4_K"]], ["k8v4"]).values():
            graph = Graph(case.build(Data(case.length)), case.length)
            device.load(graph).compile(selection.kv_format(device, case.kv), {})
    assert set(found) == {path.stem for path in KERNELS.glob("*.c")}
    return found.values()


def check(system, sources):
    tool, magic = system
    for source in sources:
        code = tool.build(source).read_bytes()
        assert code.startswith(magic), source.name


@pytest.mark.parametrize("system", ["apple-silicon"], indirect=True)
def test_the_thread_pool(system):
    check(system, [Source("pool")])


@pytest.mark.full
@pytest.mark.parametrize("system", TARGETS, indirect=True)
def test_every_kernel(system):
    check(system, one_source_of_each_kernel())
