"""A sample of the architectures' parity tests. `--backend vulkan` runs them all."""

import pytest

pytest.importorskip("transformers")

from transformers import AutoConfig

from tests.architectures.qwen_models import tiny_qwen
from tests.architectures.test_llama import SIZES, VARIANTS
from tests.placement.models import MODELS, check_against_transformers, loaded
from tests.placement.test_offloading import offloading
from tests.support.parity import check_parity, tiny_model

pytestmark = pytest.mark.usefixtures("device", "briefly")


@pytest.mark.full
def test_llama(tmp_path):
    config = AutoConfig.for_model(**SIZES | VARIANTS["llama3"])
    check_parity(tiny_model(config, tmp_path), "vulkan")


@pytest.mark.full
@pytest.mark.parametrize("name", MODELS)
def test_a_family(name, tmp_path_factory):
    check_parity(MODELS[name](tmp_path_factory.getbasetemp()), "vulkan")


@pytest.mark.full
@pytest.mark.parametrize("devices", ["vulkan=2,cpu=1", "cpu=1,vulkan=1,vulkan:0=1"])
def test_as_a_part_of_a_split(devices):
    tiny = tiny_qwen("qwen3.5-moe")
    with loaded(tiny.folder, "vulkan", devices=devices) as split:
        assert split.settings["layout"].count("vulkan") == devices.count("vulkan")
        check_against_transformers(split, tiny, "vulkan")


@pytest.mark.full
def test_experts_that_do_not_fit_are_offloaded(device, briefly):
    tiny = tiny_qwen("qwen3.5-moe")
    with offloading(tiny.folder, "vulkan", 1) as model:
        assert model.settings["experts"].startswith("1 of each layer's")
        check_against_transformers(model, tiny, "vulkan")
