import shlex
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from magnitude import MagnitudeError, UnsupportedError
from magnitude.api import save_cached
from magnitude_plugins.backends.cpu import compiler
from magnitude_plugins.backends.cpu.compiler import Compiler, Source
from magnitude_plugins.backends.cpu.library import Libraries
from tests.cli.commands import environment, posix_only
from tests.support.resources import ROOT, require_program

SOURCE = Source.of("bandwidth", STREAMS=1, NEAR=0)


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """An empty cache of kernels. The compiler keeps its own, which is slow to fill."""
    usual = compiler.cache_folder
    monkeypatch.setattr(
        compiler, "cache_folder", lambda name: tmp_path if "kernels" in name else usual(name)
    )
    return tmp_path


def load():
    return Libraries(Compiler(), 1)[SOURCE].address("run")


def test_a_library_is_built_once(folder, monkeypatch):
    load()
    monkeypatch.setattr(Compiler, "build", lambda *_: pytest.fail("built again"))
    assert load()


@pytest.mark.parametrize(
    "damage",
    [lambda code: code[: len(code) // 2], lambda code: b"", lambda code: code[:-1] + b"\xa5"],
    ids=["truncated", "empty", "altered"],
)
def test_a_damaged_library_is_rebuilt(folder, damage):
    library = Compiler().build(SOURCE)
    library.write_bytes(damage(library.read_bytes()))
    assert Compiler().cached(SOURCE) is None
    assert load() and Compiler().cached(SOURCE)


def test_other_parameters_source_or_flags_are_another_library(folder, monkeypatch):
    Compiler().build(SOURCE)
    assert Compiler().cached(SOURCE)
    assert not Compiler().cached(Source.of(SOURCE.name, STREAMS=2, NEAR=0))
    for name, changed in [("_text", lambda: "edited"), ("_FLAGS", ("-O1",))]:
        with monkeypatch.context() as patch:
            patch.setattr(compiler, name, changed)
            assert not Compiler().cached(SOURCE)


def test_simultaneous_builds_leave_only_sound_libraries(folder):
    with ThreadPoolExecutor(4) as pool:
        built = set(pool.map(lambda _: Compiler().build(SOURCE), range(4)))
    assert (
        set(folder.iterdir()) - set(folder.glob("macros-*")) == built
        and Compiler().cached(SOURCE) in built
    )


def test_a_compiler_command_with_an_open_quote(monkeypatch):
    monkeypatch.setenv("MAGNITUDE_CC", '"gcc')
    with pytest.raises(UnsupportedError, match="MAGNITUDE_CC is not a command"):
        Compiler()


def test_no_compiler_anywhere(monkeypatch):
    monkeypatch.delenv("MAGNITUDE_CC", raising=False)
    monkeypatch.setattr(compiler, "find_spec", lambda name: None)
    monkeypatch.setenv("PATH", "")
    with pytest.raises(UnsupportedError, match="pip install ziglang"):
        Compiler()


@posix_only
@pytest.mark.parametrize(
    ("script", "cause"),
    [("exit(3)", "exit status 3"), (r"exit('note\nerror: no space\nmore')", "error: no space")],
)
def test_a_failing_compiler_gives_its_cause(monkeypatch, script, cause):
    monkeypatch.setenv("MAGNITUDE_CC", shlex.join([sys.executable, "-c", script]))
    with pytest.raises(MagnitudeError, match=f"^the C compiler .* failed: {cause}$"):
        Compiler()


def test_cached_kernels_load_when_the_compiler_cannot_run(folder, monkeypatch, caplog):
    library = Compiler().build(SOURCE)

    def fail(self, arguments):
        raise MagnitudeError("the C compiler failed: ReadOnlyFileSystem")

    monkeypatch.setattr(Compiler, "_run", fail)
    assert Compiler().cached(SOURCE) == library and "Only cached kernels" in caplog.text
    monkeypatch.setattr(compiler, "cpu_features", lambda: ["another CPU"])
    with pytest.raises(MagnitudeError, match="ReadOnlyFileSystem"):
        Compiler()


def test_a_cache_that_cannot_be_written_costs_one_notice(tmp_path, caplog):
    (tmp_path / "file").touch()
    for name in "ab":
        save_cached(tmp_path / "file" / "tuning" / name, b"")
    assert caplog.text.count("Cannot write in") == 1


def test_a_failed_build_leaves_nothing_behind(folder):
    with pytest.raises(MagnitudeError, match="failed") as caught:
        Compiler().build(Source("matmul"))  # without its parameters
    assert "\n" not in str(caught.value) and [f.suffix for f in folder.iterdir()] == [".h"]


@given(st.text() | st.binary() | st.floats() | st.none())
@example("1")
@example('1) \n#include "other.h"')
def test_only_integers_reach_kernel_source(value):
    for parameter in (value, ((1, value),)):
        with pytest.raises((TypeError, ValueError)):
            _ = Source.of("matmul", ROWS=parameter).definitions


def test_integers_reach_it_as_digits():
    source = Source.of("matmul", A=np.int64(-3), B=True, C=((1, 2), (3, 4)))
    assert source.definitions == ["-DA=(-3)", "-DB=(1)", "-DC=ROW(1,2) ROW(3,4)"]


@pytest.mark.full
def test_gcc_builds_kernels_that_pass():
    require_program("gcc")
    done = subprocess.run(
        [sys.executable, "-m", "pytest", "-qpno:cacheprovider", "tests/backends"],
        cwd=ROOT,
        env=environment(MAGNITUDE_CC="gcc"),
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout[-8000:]
