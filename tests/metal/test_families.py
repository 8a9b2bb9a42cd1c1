"""A sample of the parity tests, against transformers. `--backend metal` runs them all."""

import pytest

pytest.importorskip("transformers")

from transformers import AutoConfig

from magnitude import InsufficientMemoryError
from magnitude.catalog.resolve import open_checkpoint
from tests.architectures import test_llama
from tests.architectures.qwen_models import tiny_qwen
from tests.placement.models import MODELS, check_against_transformers, loaded
from tests.support.edits import by_default
from tests.support.full_size import build_graph
from tests.support.parity import check_parity, check_quantized, tiny_model


def tiny_llama(root):
    config = AutoConfig.for_model(**test_llama.SIZES | test_llama.VARIANTS["llama3"])
    return tiny_model(config, root / "llama-on-metal")


FAMILIES = {"plain": tiny_llama, **MODELS}
QUICK = ["plain", "hybrid with experts", "shared caches", "sparse latents"]


@pytest.mark.parametrize("name", by_default(QUICK, FAMILIES))
def test_parity(name, tmp_path_factory, request):
    if not request.config.getoption("--full"):
        request.getfixturevalue("briefly")
    check_parity(FAMILIES[name](tmp_path_factory.getbasetemp()), "metal")


@pytest.mark.full
@pytest.mark.parametrize("recipe", ["q8_0", "q4_k"])
def test_with_quantized_weights(recipe, briefly):
    check_quantized(tiny_qwen("qwen3.5-moe").folder, "metal", quantize=recipe)


def test_as_the_first_a_middle_and_the_last_segment(briefly):
    tiny = tiny_qwen("qwen3.5-moe")
    with loaded(tiny.folder, "metal", devices="metal=1,metal=1,metal=1") as split:
        assert split.settings["layout"].count("metal") == 3
        check_against_transformers(split, tiny, "metal")


def test_experts_are_not_offloaded(device):
    folder = tiny_qwen("qwen3.5-moe").folder
    needs = device.footprint(build_graph(open_checkpoint(folder)), device.kv_formats[-1])
    with pytest.raises(InsufficientMemoryError, match="the model needs"):
        loaded(folder, "metal", backend="metal", memory=needs.workspace + needs.weights // 2)
