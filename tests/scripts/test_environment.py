"""Setting up the tests: the CPU build of a package, and tools that the system lacks."""

import os
import socket
import sys
import threading
import zipfile
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler

import pytest

from scripts.environment import install_cpu_build
from tests.support import resources


@pytest.fixture
def site(tmp_path, monkeypatch):
    """Where pip installs. It has none of the user's settings, so it knows no other index."""
    for name in list(os.environ):
        if name.startswith("PIP_") or name.lower().endswith("_proxy"):
            monkeypatch.delenv(name)
    monkeypatch.setenv("PIP_CONFIG_FILE", os.devnull)
    monkeypatch.setenv("PIP_NO_CACHE_DIR", "1")
    monkeypatch.setenv("PIP_TARGET", str(tmp_path / "site"))
    return tmp_path / "site"


@pytest.fixture
def index(tmp_path):
    """It has a CPU build of `tensors`, but not the package that this depends on."""
    (folder := tmp_path / "index/tensors").mkdir(parents=True)
    with zipfile.ZipFile(folder / "tensors-1.0+cpu-py3-none-any.whl", "w") as wheel:
        for name, text in {
            "METADATA": "Metadata-Version: 2.1\nName: tensors\nVersion: 1.0+cpu\nRequires-Dist: a",
            "WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any",
            "RECORD": "",
        }.items():
            wheel.writestr(f"tensors-1.0+cpu.dist-info/{name}", text)
    handler = partial(SimpleHTTPRequestHandler, directory=folder.parent)
    with HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def test_the_cpu_build_is_taken_without_its_dependencies(site, index, capsys):
    install_cpu_build(sys.executable, "tensors==1.0", index)
    assert (site / "tensors-1.0+cpu.dist-info").is_dir()
    assert "did not give" not in capsys.readouterr().err


def test_an_index_without_that_version_is_passed_over(site, index, capsys):
    install_cpu_build(sys.executable, "tensors==2.0", index)
    assert f"{index} did not give tensors==2.0" in capsys.readouterr().err
    assert not site.exists()


def test_a_silent_index_is_asked_once_and_passed_over(site, capsys):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        address = f"http://127.0.0.1:{silent.getsockname()[1]}"
        install_cpu_build(sys.executable, "tensors==1.0", address, patience=1)
        silent.setblocking(False)
        silent.accept()[0].close()
        with pytest.raises(BlockingIOError):
            silent.accept()
    assert "did not give" in capsys.readouterr().err


@pytest.mark.parametrize(("required", "outcome"), [("", pytest.skip), ("1", pytest.fail)])
def test_a_missing_tool_skips_unless_tools_are_required(required, outcome, tmp_path, monkeypatch):
    monkeypatch.setenv("MAGNITUDE_REQUIRE_TOOLS", required)
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises((pytest.skip.Exception, pytest.fail.Exception), match="needs gcc") as ended:
        resources.require_program("gcc")
    assert ended.type is outcome.Exception


def test_missing_data_is_an_error(tmp_path, monkeypatch):
    monkeypatch.setattr(resources, "PEER", tmp_path)
    with pytest.raises(FileNotFoundError, match="get_llama_cpp"):
        resources.pinned_prose()
