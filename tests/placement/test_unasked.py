"""Models that outgrow the first GPU, with no option. The cards here run the CPU's kernels."""

import pytest
from attrs import evolve

import magnitude
from magnitude.api import Backend, Hardware
from magnitude.catalog.resolve import open_checkpoint
from magnitude.interfaces.registry import installed
from magnitude.loader.memory_budget import needed_bytes
from magnitude.loader.placement.speed import profile
from magnitude.loader.selection import kv_format
from magnitude.server.models.library import ModelLibrary
from magnitude.testing.schedules import Feed, Feeder
from magnitude_plugins.backends.cpu.device import CpuDevice
from tests.architectures.qwen_models import tiny_qwen
from tests.catalog.computers import RATES, faster
from tests.core.tiny import write_tiny
from tests.placement.models import loaded, options_for
from tests.placement.test_stages import ALLOW_COMPLETIONS
from tests.server.conftest import serve  # noqa: F401
from tests.support.full_size import build_graph
from tests.support.graphs import relative_error
from tests.support.parity import exactness


class Card(CpuDevice):
    def __init__(self, size):
        super().__init__(1)
        self.name, self._size = "Card", size

    def available_memory(self):
        return self._size

    def measure_bandwidth(self):
        return 1e12


def install(monkeypatch, name, sizes, open_device):
    """A backend with discrete GPUs of these sizes, beside the real CPU. Gives those it opens."""
    opened = []

    def open_one(threads, index=0):
        opened.append(index)
        return open_device(index)

    seen = [
        Hardware(name=f"{name} {size}", kind="discrete", total_bytes=size, available_bytes=size)
        for size in sizes
    ]
    cards = Backend(
        name=name, open=open_one, open_numbered=open_one, priority=20, hardware=lambda: seen
    )
    monkeypatch.setitem(installed()._provided, "backends", [cards, installed().backends["cpu"]])
    monkeypatch.setattr(profile.DeviceProfile, "bandwidth", lambda *_: 1e12)
    monkeypatch.setattr(profile.DeviceProfile, "fetch_seconds", lambda *_: 0)
    rates = {name: faster(100), "cpu": RATES}
    monkeypatch.setattr(profile.DeviceProfile, "rates", lambda self, _: rates[self.backend.name])
    return opened


def nearly_enough(path, device, context=149):
    """The memory of a card that is too small for a tenth of the weights and state."""
    footprint = device.footprint(build_graph(open_checkpoint(path)), kv_format(device, "f16"))
    needed = needed_bytes(footprint, context)
    return int((needed - (needed - footprint.workspace) / 10) / 0.9)


def check_one_prompt(model, tiny, backend="cpu"):
    """The cards have room for one sequence, which is too little for the usual schedules."""
    run = Feeder(model.executor, tiny.tokens)
    run.step(Feed(run.store.sequence(), 20, outputs=20))
    found, expected = run.outputs["logits"][:20], tiny.logits[:20]
    assert relative_error(found, expected) < exactness(backend)[1]


@pytest.fixture
def tiny():
    return tiny_qwen("qwen3.5-moe")


@pytest.fixture
def cards(monkeypatch, tiny):
    def add(*shares):
        sizes = [share * nearly_enough(tiny.folder, CpuDevice(1)) for share in shares]
        return install(monkeypatch, "gpu", sizes, lambda index: Card(sizes[index]))

    return add


def test_a_model_that_fits_opens_no_other_device(tiny, cards):
    opened = cards(2, 2)
    with loaded(tiny.folder, "cpu") as model:
        assert (opened, model.settings["backend"]) == ([0], "gpu")
        assert not {"layout", "experts"} & model.settings.keys()


def test_two_cards_share_a_model_and_one_line_says_so(tiny, cards, caplog):
    cards(1, 1)
    with loaded(tiny.folder, "cpu") as model:
        (line,) = caplog.messages
        assert line == f"Running with {model.settings['layout']}."
        assert " on gpu:0, " in line and line.endswith(" on gpu:1.")
        check_one_prompt(model, tiny)


def test_a_cpu_whose_compiler_fails_does_not_stop_a_gpu(tiny, cards, caplog):
    def fail(threads):
        raise magnitude.MagnitudeError("the C compiler zig failed")

    cards(1)
    backends = installed()._provided["backends"]
    backends[1] = evolve(backends[1], open=fail)
    with loaded(tiny.folder, "cpu") as model:
        assert "Not using cpu: the C compiler zig failed" in caplog.messages
        assert model.settings["experts"].endswith(" experts on gpu")


def test_a_card_too_small_for_any_layer_is_not_passed_over_in_silence(tiny, cards):
    cards(1)
    with pytest.raises(magnitude.InsufficientMemoryError, match=r"1 kB on gpu, .* on cpu; --back"):
        loaded(tiny.folder, "cpu", memory="1kB")


@ALLOW_COMPLETIONS
def test_a_model_beyond_the_first_card_takes_turns_with_one_on_it(monkeypatch, serve, tmp_path):  # noqa: F811
    """The pool's own sum would let both stay."""
    paths = [str(write_tiny(tmp_path / f"{name}.gguf")) for name in ("first", "second")]
    install(monkeypatch, "gpu", [10**9], lambda _: Card(10**9))
    library = ModelLibrary.open(paths, options_for("cpu"))
    first, second = library.named
    first.alone = True
    site = serve(library)
    for estimate in (first, second, first):
        site.client.completions.create(model=estimate.name, prompt=[1], max_tokens=1)
        assert [each.model.name for each in site.server._state.pool.loaded] == [estimate.name]


@pytest.mark.parametrize(("shares", "alone"), [((2, 2), False), ((1, 2), True), ((1,), True)])
def test_a_server_knows_which_models_reach_beyond_the_first_card(tiny, cards, shares, alone):
    cards(*shares)
    (estimate,) = ModelLibrary.open([str(tiny.folder)], options_for("cpu")).named
    assert estimate.alone == alone
