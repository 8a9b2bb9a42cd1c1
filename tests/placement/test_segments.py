"""Models split over devices, against transformers."""

import pytest

import magnitude
from magnitude.checkpoint import open_checkpoint
from magnitude.engine.state import PageStore
from magnitude.graph.cutting import Layers
from magnitude.placement.members import parse_devices
from tests.architectures import gemma_models
from tests.architectures.qwen_models import tiny_qwen
from tests.drafters.block_models import tiny_drafter
from tests.engine.test_runner import greedy
from tests.engine.test_speculation import Machine
from tests.placement.models import MODELS, check_against_transformers, loaded
from tests.support.edits import by_default
from tests.support.full_size import build_graph


@pytest.mark.parametrize("name", by_default(["hybrid with experts"], MODELS))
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
    drafter = tiny_drafter("dflash")
    request, drafts = greedy(drafter.target.tokens[:70], 12), []
    for devices in (f"{native}", f"{native}=1,{native}"):
        options = {"devices": devices, "draft": str(drafter.folder)}
        with loaded(drafter.target.folder, native, **options) as model:
            machine, seen = Machine(model, passes=model.drafting.passes), []
            draft = model.plan.draft

            def recording(spans, draft=draft, seen=seen):
                seen.append((outputs := draft(spans))["tokens"].tolist())
                return outputs

            model.plan.draft = recording
            drafts.append((machine.texts(request), seen))
    assert drafts[0] == drafts[1] and drafts[0][1]


def test_pages_are_stored_and_restored_across_devices():
    tiny = tiny_qwen("qwen3.5-moe")
    with loaded(tiny.folder, "cpu", devices="cpu=2,cpu") as model:
        store = PageStore(model.plan.pools, 2**40)
        saved, other = store.sequence(), store.sequence()
        model.plan.run([first := saved.extend(tiny.tokens[:20])])
        model.plan.run([second := other.extend(tiny.tokens[50:70])])
        for pool, source, target in zip(model.plan.pools, first.tables, second.tables, strict=True):
            pool.write(target.pages[0], pool.read(source.pages[0]))
        logits = [model.plan.run([s.extend([7])])["logits"].tolist() for s in (saved, other)]
    assert logits[0] == logits[1]


def test_no_device_holds_more_than_its_limit():
    tiny = tiny_qwen("qwen3")
    with loaded(tiny.folder, "cpu", devices="cpu=1,cpu=1GB", memory="200MB") as model:
        (pool,), taken = model.plan.pools, 0
        with pytest.raises(magnitude.InsufficientMemoryError, match="on cpu is full"):
            for taken in range(10**6):
                pool.commit(taken)
        assert 0 < taken * pool.page_bytes < 2 * 200e6 < model.state_budget
        pool.release(0)
        pool.commit(taken)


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
        ("cpu=1MB,cpu=1MB", "do not fit in 1 MB on cpu"),
        ("torchrun", "RANK is not set"),
    ],
)
def test_a_wrong_list_is_refused_with_its_cause(devices, message):
    with pytest.raises(magnitude.MagnitudeError, match=message):
        magnitude.load(tiny_qwen("qwen3.5-moe").folder, devices=devices, quantize="none")


def test_lists_as_people_type_them():
    first, second = parse_devices(" cuda:1 = 1.5 gib , cpu=7 ")
    assert (first.backend, first.index, first.memory, first.layers) == ("cuda", 1, 3 << 29, None)
    assert (second.backend, second.index, second.memory, second.layers) == ("cpu", 0, None, 7)
