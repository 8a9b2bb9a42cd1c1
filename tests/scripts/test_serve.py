"""The README's first command installs the extra for the GPU that it finds."""

import importlib
import sys
from types import SimpleNamespace

import pytest

from magnitude_plugins.backends.cuda import hardware
from scripts import environment, find_gpu


def nvidia(major, version):
    def answer(target, value):
        target._obj.value = value

    return SimpleNamespace(
        cuInit=lambda flags: 0 if major else 100,
        cuDeviceGet=lambda device, index: 0,
        cuDeviceGetAttribute=lambda value, which, device: answer(value, major * (which == 75)),
        cuDriverGetVersion=lambda value: answer(value, version),
    )


@pytest.mark.parametrize(
    ("system", "libraries", "files", "extra"),
    [
        ("linux", {"libcuda.so.1": nvidia(12, 13000)}, [], "cuda"),
        ("win32", {"nvcuda.dll": nvidia(8, 13020), "vulkan-1.dll": True}, [], "cuda"),
        ("win32", {"nvcuda.dll": nvidia(7, 13000)}, [], "vulkan"),
        ("linux", {"libcuda.so.1": nvidia(8, 12080)}, [], "vulkan"),
        ("win32", {"vulkan-1.dll": True}, [], "vulkan"),
        ("linux", {"libvulkan.so.1": True}, ["dri/renderD128"], "vulkan"),
        ("linux", {"libcuda.so.1": nvidia(0, 13000), "libvulkan.so.1": True}, [], ""),
        ("linux", {}, ["dri/renderD128"], ""),
        ("win32", {}, [], ""),
        ("darwin", {"libvulkan.so.1": True}, ["dri/renderD128"], ""),
    ],
)
def test_the_extra(system, libraries, files, extra, tmp_path, monkeypatch):
    monkeypatch.setattr(find_gpu, "sys", SimpleNamespace(platform=system))
    monkeypatch.setattr(find_gpu, "_library", libraries.get)
    monkeypatch.setattr(find_gpu, "DEVICES", tmp_path)
    for name in files:
        (tmp_path / name).mkdir(parents=True)
    assert find_gpu.gpu_extra() == extra


@pytest.mark.parametrize("major", [7, 8, 12])
@pytest.mark.parametrize("version", [12090, 13000, 14000])
def test_it_takes_cuda_just_where_the_backend_does(major, version, monkeypatch):
    monkeypatch.setattr(find_gpu, "sys", SimpleNamespace(platform="linux"))
    for module in (find_gpu, hardware):
        monkeypatch.setattr(module, "_library", lambda name: nvidia(major, version))
    assert (find_gpu.gpu_extra() == "cuda") == (hardware.too_old(0) is None)


@pytest.fixture
def pip(tmp_path, monkeypatch):
    """What pip was asked to install. It has no wheel for the vulkan extra."""
    asked = []

    def run(*command, cwd=None):
        if "pip" in command:
            asked.append(command[-1])
        if command[-1] == ".[vulkan]":
            sys.exit("This failed: pip")

    monkeypatch.setattr(environment, "run", run)
    monkeypatch.setattr(environment, "VENV", tmp_path)
    monkeypatch.setattr(environment, "PYTHON", tmp_path)
    return asked


def start(extra, monkeypatch):
    monkeypatch.setitem(sys.modules, "environment", environment)
    monkeypatch.setitem(sys.modules, "find_gpu", find_gpu)
    script = importlib.import_module("scripts.serve")
    monkeypatch.setattr(script, "gpu_extra", lambda: extra)
    script.install_for_this_computer()


def test_an_extra_is_installed_once_and_outlasts_another(pip, monkeypatch):
    for extra in ("", "cuda", "plot", "cuda", ""):
        start(extra, monkeypatch)
    assert pip == [".", ".[cuda]", ".[plot]"]


def test_an_extra_that_cannot_be_had_leaves_the_cpu(pip, monkeypatch, capsys):
    start("vulkan", monkeypatch)
    assert pip == [".[vulkan]", "."]
    assert "without the vulkan extra" in capsys.readouterr().err
