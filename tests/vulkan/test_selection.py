"""Which device is taken, what the user is told, and a model through the whole engine."""

from contextlib import closing
from copy import copy

import numpy as np
import pytest

import magnitude
from magnitude import api
from magnitude.interfaces.registry import installed
from magnitude.loader import selection
from magnitude.loader.options import EngineOptions
from magnitude.loader.placement.devices import open_numbered
from magnitude.testing.cases.case import BYTE_OPERANDS, Data
from magnitude_plugins.backends import vulkan
from magnitude_plugins.backends.vulkan import adapters, compiler, vk
from magnitude_plugins.backends.vulkan import device as device_module
from magnitude_plugins.backends.vulkan.device import VulkanDevice
from tests.core.tiny import write_tiny
from tests.gpus.graphs import K8V4, matrix
from tests.vulkan.conftest import list_anew


def opened(backend="auto"):
    return selection.open_device(installed(), EngineOptions(backend=backend))


@pytest.fixture
def offer(adapter, software, monkeypatch):
    """Lists lavapipe under other names and kinds, on a computer without CUDA."""
    monkeypatch.setattr(vulkan, "_may_have_gpu", lambda: True)
    monkeypatch.setattr("magnitude_plugins.backends.cuda.hardware.DRIVER", "no-such-driver")

    def offer(**kinds):
        offered = [copy(adapter) for _ in kinds]
        for each, (name, kind) in zip(offered, kinds.items(), strict=True):
            each.name, each.kind = name, kind
        monkeypatch.setattr(adapters, "list_adapters", lambda: offered)
        return offered

    return offer


def test_auto_never_takes_a_software_device(offer, monkeypatch, caplog):
    offer(soft="cpu")
    assert opened()[0] == "cpu"
    offer(card="discrete", soft="cpu")
    monkeypatch.setenv(adapters.CHOICE, "soft")
    assert opened()[0] == "cpu"
    assert not caplog.records
    assert opened("vulkan")[1].name == "soft"
    assert "software device" in caplog.text


@pytest.mark.parametrize("kind", ["integrated", "discrete"])
def test_auto_takes_a_gpu(kind, offer):
    offer(card=kind, soft="cpu")
    name, device = opened()
    assert (name, device.name) == ("vulkan", "card")


def test_devices_by_name_and_number(offer, monkeypatch):
    offer(first="discrete", old="discrete", second="integrated")[1].lacks = "Vulkan 1.3"
    backend = installed().backends["vulkan"]
    assert [each.name for each in backend.hardware()] == ["first", "second"]
    assert open_numbered(backend, None, 1).name == "second"
    with pytest.raises(magnitude.OptionError, match="no vulkan:2"):
        open_numbered(backend, None, 2)
    for choice in ("2", "SEC"):
        monkeypatch.setenv(adapters.CHOICE, choice)
        assert backend.open(None).name == "second"
    monkeypatch.setenv(adapters.CHOICE, "old")
    with pytest.raises(api.UnsupportedError, match=r"old lacks Vulkan 1\.3"):
        backend.open(None)
    monkeypatch.setenv(adapters.CHOICE, "third")
    with pytest.raises(magnitude.OptionError, match=r"0: first; 1: old; 2: second.*'third'"):
        backend.open(None)


def test_without_a_driver_auto_is_silent_and_asking_for_it_is_refused(offer, monkeypatch, caplog):
    monkeypatch.setattr(adapters, "list_adapters", list_anew)
    monkeypatch.setattr(vk, "LOADER", "no-such-loader")
    for cached in ("_loader", "function"):
        monkeypatch.setattr(vk, cached, getattr(vk, cached).__wrapped__)
    assert opened()[0] == "cpu"
    assert not caplog.records
    with pytest.raises(api.UnsupportedError, match="no Vulkan driver"):
        opened("vulkan")


def test_with_a_gpu_but_no_extra_auto_says_how_to_get_it(offer, tmp_path, monkeypatch, caplog):
    offer(card="discrete")
    monkeypatch.setenv("MAGNITUDE_HOME", str(tmp_path))
    monkeypatch.setattr(compiler, "find_spec", lambda name: None)
    assert opened()[0] == "cpu"
    assert 'pip install ".[vulkan]"' in caplog.text


def test_cached_kernels_run_and_tune_without_the_compiler(adapter, device, tmp_path, monkeypatch):
    monkeypatch.setenv("MAGNITUDE_HOME", str(tmp_path))
    monkeypatch.setattr(device_module, "_opened", device_module._opened.__wrapped__)
    data = Data(64)
    matmul = api.linear(data.normal(256), matrix(data, "Q4_K", 64, 256))
    graph = api.Graph({"out": api.previous(matmul)}, 64)  # so that every row is multiplied

    def result(pick):
        with closing(VulkanDevice(adapter, 1).load(graph)) as weights:
            kernels = weights.tunables(K8V4, 1 << 20)
            assert {kernel.workload for kernel in kernels} == {"decode", "batch", "prefill"}
            choices = {k.key: {n: v[pick] for n, v in k.parameters.items()} for k in kernels}
            with closing(weights.compile(K8V4, choices)) as executor:
                return [executor.run([api.Span(range(n), 0, 1, [])])["out"] for n in (2, 40)]

    expected = result(0)
    monkeypatch.setattr(compiler, "find_spec", lambda name: None)
    np.testing.assert_allclose(result(-1), expected, atol=1e-5)
    for path in tmp_path.glob("vulkan-kernels-*/*.spv"):
        path.write_bytes(path.read_bytes()[4:])
    with pytest.raises(api.UnsupportedError, match="without its vulkan extra"):
        result(0)


def test_a_model_through_the_engine(device, tmp_path):
    model, tokens = write_tiny(tmp_path / "tiny.gguf"), list(range(40, 85))
    options = {"kv": "f16", "draft": "none", "context": 256}
    with magnitude.load(model, backend="vulkan", **options) as engine:
        logits = engine.logits(tokens)
        said = engine.generate(tokens, max_tokens=4, temperature=0).tokens
    with magnitude.load(model, backend="reference", **options | {"kv": "f32"}) as engine:
        expected = engine.logits([*tokens, *said])
    errors = np.linalg.norm(logits - expected[:-4], axis=1) / np.linalg.norm(logits, axis=1)
    assert errors.max() < BYTE_OPERANDS
    for row, token in zip(expected[-5:-1], said, strict=True):
        assert row[token] > row.max() - 3 * BYTE_OPERANDS * row.std()
