"""Pipeline stages on several devices, against transformers."""

from contextlib import closing

import numpy as np
import pytest

import magnitude
from magnitude.catalog.resolve import open_checkpoint
from magnitude.engine.speculation.passes import run_passes
from magnitude.graph.partition import Layers
from magnitude.kvcache.state import PageStore
from magnitude.loader.memory_budget import needed_bytes
from magnitude.loader.placement.devices import parse_devices
from magnitude.server.models.library import ModelLibrary
from magnitude_plugins.backends.cpu.device import CpuDevice
from tests.architectures import gemma_models
from tests.architectures.qwen_models import tiny_qwen
from tests.core.tiny import CONTEXT, write_tiny
from tests.drafters.block_models import tiny_drafter
from tests.placement.models import MODELS, check_against_transformers, loaded, options_for
from tests.server.conftest import ALLOW_COMPLETIONS, serve
from tests.support.full_size import build_graph
from tests.support.parity import exactness

__all__ = ["serve"]


@pytest.fixture(scope="module")
def tiny_file(tmp_path_factory):
    return write_tiny(tmp_path_factory.mktemp("stages") / "tiny.gguf")


@pytest.mark.full
@pytest.mark.parametrize("name", MODELS)
def test_a_cut_at_every_place_changes_no_logit(name, backend, tmp_path_factory):
    tiny = MODELS[name](tmp_path_factory.getbasetemp())
    model = Layers(build_graph(open_checkpoint(tiny.folder)))
    starts = model.starts()
    counts = [end - start for start, end in zip(starts, [*starts[1:], model.count], strict=True)]
    devices = ",".join(f"{backend}={count}" for count in counts)
    with loaded(tiny.folder, backend, devices=devices) as split:
        assert split.settings["layout"].count(backend) == len(starts) > 1
        check_against_transformers(split, tiny, backend)


def test_different_backends_share_a_model(native):
    tiny, other = tiny_qwen("qwen3.5-moe"), "reference" if native == "cpu" else "cpu"
    with loaded(tiny.folder, native, devices=f"{native}=2,{other}=1") as split:
        assert native in split.settings["layout"] and other in split.settings["layout"]
        check_against_transformers(split, tiny, native)


def test_layers_that_share_a_cache_stay_together():
    tiny = gemma_models.tiny("4-E2B")
    model = Layers(build_graph(open_checkpoint(tiny.folder)))
    assert model.count - 1 not in model.starts()
    with pytest.raises(magnitude.OptionError, match="can be split after these layers"):
        loaded(tiny.folder, "cpu", devices=f"cpu={model.count - 1},cpu=1")


def test_a_drafter_reads_layers_on_an_earlier_device(native):
    drafter, drafts = tiny_drafter("dflash"), []
    tokens = drafter.target.tokens
    noise = np.random.default_rng(0).gumbel(size=(32, 512)).astype(np.float32)
    for devices in (native, f"{native}=1,{native}"):
        options = {"devices": devices, "draft": str(drafter.folder)}
        with loaded(drafter.target.folder, native, **options) as model:
            state = PageStore(model.executor.pools, model.state_budget).sequence()
            model.executor.run([state.extend(tokens[:70])])
            drafts += run_passes(model, [(state, tokens[70])], 1, [lambda count: noise[:count]])
    whole, split = drafts
    assert len(whole["tokens"]) > 1 and whole["tokens"].tolist() == split["tokens"].tolist()
    assert split["confidence"] == pytest.approx(whole["confidence"], rel=exactness(native)[1])


def test_a_device_that_has_every_layer_keeps_its_own_executor(tiny_file):
    with loaded(tiny_file, "cpu", backend="cpu") as plain:
        for devices in ("cpu:0", "cpu=2,cpu"):
            with loaded(tiny_file, "cpu", devices=devices) as model:
                assert type(model.executor) is type(plain.executor)
                assert ("layout" in model.settings) == ("," in devices)


def test_pages_are_stored_and_restored_across_devices():
    tiny = tiny_qwen("qwen3.5-moe")
    with loaded(tiny.folder, "cpu", devices="cpu=2,cpu") as model:
        store = PageStore(model.executor.pools, 2**40)
        saved, other = store.sequence(), store.sequence()
        model.executor.run([first := saved.extend(tiny.tokens[:20])])
        model.executor.run([second := other.extend(tiny.tokens[50:70])])
        for pool, source, target in zip(
            model.executor.pools, first.tables, second.tables, strict=True
        ):
            pool.write(target.pages[0], pool.read(source.pages[0]))
        logits = [model.executor.run([s.extend([7])])["logits"].tolist() for s in (saved, other)]
    assert logits[0] == logits[1]


def test_the_budget_ends_where_the_first_device_is_full(tiny_file):
    with loaded(tiny_file, "cpu", devices="cpu=1,cpu=1GB", memory="50MB") as model:
        (pool,), taken = model.executor.pools, 0
        store = PageStore([pool], 2**40)
        assert store.free_bytes == model.state_budget < 2 * 50e6
        with pytest.raises(magnitude.InsufficientMemoryError, match="on cpu is full"):
            for taken in range(10**6):
                pool.commit(taken)
        assert taken == model.state_budget // pool.page_bytes > 0
        assert store.free_bytes < pool.page_bytes
        pool.release(0)
        pool.commit(taken)


def tight(path, context):
    """Options with which the first of two devices has room for one such context and no more."""
    model, device = Layers(build_graph(open_checkpoint(path))), CpuDevice(1)
    first = device.footprint(model.stage(range(1)), device.kv_formats[-1])
    whole = device.footprint(model.graph, device.kv_formats[-1])
    spare = max(whole.workspace - first.workspace, 0) + 8 * whole.max_rows * model.input_width(1)
    size = needed_bytes(first, context) + spare
    return options_for("cpu", devices="cpu=1,cpu=1GB", memory=size, context=None)


@ALLOW_COMPLETIONS
def test_a_full_device_makes_room_for_a_prefix_from_the_disk(tiny_file, serve):
    library = ModelLibrary.open([str(tiny_file)], tight(tiny_file, 1000))
    site, length = serve(library, disk_bytes=10**9), library.named[0].context - 2

    def ask(token):
        asked = {"model": "tiny", "prompt": [token] * length, "temperature": 0, "max_tokens": 2}
        answer = site.client.completions.create(**asked)
        return answer.choices[0].text, answer.usage.prompt_tokens_details.cached_tokens

    assert length < CONTEXT // 2
    (first, _), _, (again, cached) = ask(1), ask(2), ask(1)
    assert again == first and cached >= length - 64


def test_a_model_loads_as_it_was_estimated_though_memory_has_shrunk(tiny_file, monkeypatch):
    each = 2 * tight(tiny_file, 1000).memory
    monkeypatch.setattr(CpuDevice, "available_memory", lambda _: int(2 * each / 0.9))
    options = options_for("cpu", devices="cpu=1,cpu", context=None)
    (estimate,) = ModelLibrary.open([str(tiny_file)], options).named
    assert estimate.context < CONTEXT
    each = int(0.95 * each)
    with closing(estimate.load()) as model:
        assert model.context == estimate.context


@ALLOW_COMPLETIONS
def test_split_models_take_turns(tiny_file, serve, tmp_path):
    paths = [str(tiny_file), str(write_tiny(tmp_path / "other.gguf"))]
    site = serve(ModelLibrary.open(paths, options_for("cpu", devices="cpu=1,cpu")))
    second = site.server._state.library.named[1].name
    site.client.completions.create(model=second, prompt=[1], max_tokens=1)
    (served,) = site.server._state.pool.loaded
    assert served.model.name == second
    assert served.core.stats().state_budget == served.model.state_budget


@pytest.mark.parametrize(
    ("devices", "message"),
    [
        ("", "must be like"),
        ("cpu,,cpu", "must be like"),
        ("cpu=fast", "must be like"),
        ("cpu:x", "must be like"),
        ("gpu,cpu", "backend must be one of"),
        ("cpu:1", "there is no cpu:1"),
        ("cpu=1,cpu=9", "shares out 10 layers, but the model has 3"),
        ("cpu=1,cpu=1", "shares out 2 layers"),
        (",".join(["cpu"] * 17), "up to 16"),
        ("cpu=0", "shares out 0 layers"),
        ("cpu=-1,cpu", "must be like"),
        ("cpu=1MB,cpu=1MB", "do not fit in 1 MB on cpu.*its experts can be offloaded"),
        ("torchrun", "RANK is not set"),
    ],
)
def test_a_wrong_list_is_refused_with_its_cause(devices, message):
    with pytest.raises(magnitude.MagnitudeError, match=message):
        magnitude.load(tiny_qwen("qwen3.5-moe").folder, devices=devices, quantize="none")


def test_a_number_of_layers_that_does_not_fit_is_blamed(tiny_file):
    with pytest.raises(magnitude.InsufficientMemoryError, match="try other numbers of layers"):
        loaded(tiny_file, "cpu", devices="cpu=1,cpu=1GB", memory="1kB")


def test_a_device_that_cannot_offload_names_one_that_can():
    with pytest.raises(
        magnitude.InsufficientMemoryError, match="--backend cpu can read its experts"
    ):
        loaded(tiny_qwen("qwen3.5-moe").folder, "reference", devices="reference", memory="1kB")


def test_lists_as_people_type_them():
    first, second = parse_devices(" cuda:1 = 1.5 gib , cpu=7 ")
    assert (first.backend, first.index, first.memory, first.layers) == ("cuda", 1, 3 << 29, None)
    assert (second.backend, second.index, second.memory, second.layers) == ("cpu", 0, None, 7)
