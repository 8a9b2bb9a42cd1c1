"""The example plugin, installed as a package of its own, with no change to Magnitude."""

import json
import os
import runpy
import shutil
import subprocess
import sys

import pytest
from attrs import evolve
from transformers import Olmo2Config

import magnitude
from magnitude.api import UnsupportedError
from magnitude.catalog.resolve import open_checkpoint
from magnitude.interfaces.registry import installed
from tests.support.full_size import build_graph
from tests.support.graphs import relative_error
from tests.support.parity import check_parity, check_quantized, convert, rewritten, tiny_model
from tests.support.resources import ROOT

EXAMPLE = ROOT / "examples/magnitude-olmo2"


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    """Built from a copy, so that nothing is left in the checkout."""
    folder = tmp_path_factory.mktemp("example")
    source = shutil.copytree(EXAMPLE, folder / "source")
    offline = ["--no-index", "--no-deps", "--no-build-isolation", "--disable-pip-version-check"]
    pip = [sys.executable, "-m", "pip", "install", *offline]
    subprocess.run([*pip, "--target", folder / "target", source], check=True)
    return folder / "target"


@pytest.fixture
def plugin(target, monkeypatch):
    monkeypatch.syspath_prepend(target)
    installed.cache_clear()
    yield
    installed.cache_clear()


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    sizes = {"vocab_size": 320, "hidden_size": 128, "intermediate_size": 256}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2}
    config = Olmo2Config(**sizes, **heads, num_hidden_layers=2, eos_token_id=0, rope_theta=5e5)
    return tiny_model(config, tmp_path_factory.mktemp("olmo2"))


def test_the_family_is_unknown_without_the_plugin(tiny):
    with pytest.raises(UnsupportedError, match="'olmo2', which no installed plugin provides"):
        magnitude.load(tiny.folder)


def test_the_command_line_finds_it(target):
    command = [sys.executable, "-m", "magnitude", "plugins", "--json"]
    output = subprocess.check_output(command, env=os.environ | {"PYTHONPATH": str(target)})
    [found] = [plugin for plugin in json.loads(output) if plugin["name"] == "olmo2"]
    assert found["distribution"] == "magnitude-olmo2"
    assert found["provides"] == {"architectures": ["olmo2"]}


def test_its_own_tests_pass(plugin, tmp_path):
    tests = runpy.run_path(str(EXAMPLE / "test_olmo2.py"))
    tests["test_it_registers"]()
    [cases] = (matches := tests["test_it_matches_transformers"]).pytestmark
    for case in cases.args[1]:
        matches(*case, tmp_path / case[0])


def test_the_engine_matches_transformers(native, plugin, tiny):
    with magnitude.load(tiny.folder, backend=native, kv="f16", quantize="none") as engine:
        assert relative_error(engine.logits(tiny.tokens), tiny.logits) < 1e-2


def test_it_can_be_split_over_devices(plugin, tiny):
    devices = "reference=1,reference=1"
    with magnitude.load(tiny.folder, devices=devices, kv="f32", quantize="none") as engine:
        assert relative_error(engine.logits(tiny.tokens), tiny.logits) < 1e-4


@pytest.mark.full_if_native
def test_gguf(backend, plugin, tiny):
    check_parity(tiny, backend, convert(tiny.folder))


@pytest.mark.full
def test_quantized(native, plugin, tiny):
    check_quantized(tiny.folder, native, quantize="q8_0")


def test_older_settings(plugin, tiny, tmp_path):
    rope = {"rope_parameters": None, "rope_scaling": None, "rope_theta": 500000}
    older = rewritten(tiny.folder, tmp_path / "older", config=lambda config: config | rope)
    check_parity(tiny, "reference", older)


@pytest.mark.full
def test_an_olmo_3_gguf_is_refused(plugin, tiny):
    checkpoint = open_checkpoint(convert(tiny.folder))
    windowed = {**checkpoint.config, "olmo2.attention.sliding_window": 4096}
    with pytest.raises(UnsupportedError, match="OLMo 3"):
        build_graph(evolve(checkpoint, config=windowed))
