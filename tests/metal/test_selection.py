"""Where the backend is chosen, what it says, and a model through the whole engine."""

import platform
import subprocess
import sys
import tomllib

import mlx.core as mx
import numpy as np
import pytest
from packaging.requirements import Requirement

import magnitude
from magnitude.interfaces.registry import installed
from magnitude.loader import selection
from magnitude.loader.options import EngineOptions
from magnitude.loader.selection import open_device
from magnitude_plugins.backends.metal import runtime
from tests.core.tiny import write_tiny
from tests.support.graphs import relative_error
from tests.support.resources import ROOT

without_gpu = pytest.mark.skipif(mx.metal.is_available(), reason="is about MLX's CPU build")


def pretend(monkeypatch, system, machine):
    monkeypatch.setattr(sys, "platform", system)
    monkeypatch.setattr(platform, "machine", lambda: machine)


@pytest.mark.parametrize(
    ("system", "machine", "present"),
    [("darwin", "arm64", True), ("darwin", "x86_64", False), ("linux", "aarch64", False)],
)
def test_auto_considers_it_on_apple_silicon_only(system, machine, present, monkeypatch):
    backends = installed().backends
    pretend(monkeypatch, system, machine)
    assert backends["metal"].present() == present
    assert present or not backends["metal"].hardware()
    assert backends["metal"].priority == max(b.priority or 0 for b in backends.values())


@without_gpu
def test_naming_it_elsewhere_works_with_a_notice(notices):
    assert open_device(installed(), EngineOptions(backend="metal"))[1].name.startswith("CPU (MLX")
    assert "no Metal GPU" in notices[0]


@without_gpu
def test_a_mac_without_a_gpu_is_refused_rather_than_run_slowly(monkeypatch):
    backend = installed().backends["metal"]
    runtime.shared_runtime()
    pretend(monkeypatch, "darwin", "arm64")
    with pytest.raises(magnitude.UnsupportedError, match="no Metal GPU"):
        backend.open(None)


def test_auto_passes_over_a_gpu_that_a_sandbox_withholds(monkeypatch, notices):
    def withheld(device):
        raise RuntimeError("[metal::load_device] No Metal device available.")

    registry = installed()
    metal, cpu = (registry.backends[name] for name in ("metal", "cpu"))
    monkeypatch.setattr("magnitude_plugins.backends.metal._is_apple_silicon", lambda: True)
    monkeypatch.setattr(selection, "candidates", lambda registry, options: [metal, cpu])
    monkeypatch.setattr(runtime.shared_runtime(), "has_gpu", True)
    monkeypatch.setattr(mx.metal, "is_available", lambda: True)
    monkeypatch.setattr(mx, "device_info", withheld)
    assert not metal.hardware()
    assert open_device(registry, EngineOptions())[0] == "cpu"
    assert "No Metal device" in notices[0]


def test_a_mac_gets_the_series_of_mlx_that_is_tested():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]
    groups = [project["dependencies"], *project["optional-dependencies"].values()]
    wanted = [Requirement(line) for group in groups for line in group]
    (versions,) = {each.specifier for each in wanted if each.name == "mlx"}
    major, minor = map(int, mx.__version__.split(".")[:2])
    assert mx.__version__ in versions and f"{major}.{minor + 1}.0" not in versions


def test_registering_does_not_import_mlx():
    code = "import sys, magnitude.interfaces.registry as r; r.installed().backends['metal'];"
    code += "print(*sys.modules)"
    loaded = subprocess.run(
        [sys.executable, "-c", code], capture_output=True, text=True, check=True
    )
    assert "mlx" not in loaded.stdout.split()


@pytest.mark.parametrize("compiles", [False, pytest.param(True, marks=pytest.mark.full)])
def test_the_engine_generates_what_its_logits_say(compiles, tmp_path, monkeypatch):
    """It loads on this thread, runs on its own, and samples tokens a step ahead."""
    monkeypatch.setattr(runtime.shared_runtime(), "compiles", compiles)
    write_tiny(path := tmp_path / "tiny.gguf")
    prompt, options = list(range(3, 63)), {"kv": "f16", "draft": "none"}
    with magnitude.load(path, backend="metal", **options) as engine:
        tokens = engine.generate(prompt, max_tokens=12, temperature=0).tokens
        logits = engine.logits([*prompt, *tokens])
    with magnitude.load(path, backend="reference", **options) as engine:
        assert relative_error(logits, engine.logits([*prompt, *tokens])) < 1e-2
    assert list(tokens) == np.argmax(logits[len(prompt) - 1 : -1], -1).tolist()
