"""A backend that declares no draft graphs is never given one."""

import pytest
from attrs import evolve

import magnitude
from magnitude.catalog.resolve import open_checkpoint
from magnitude_plugins.backends.cpu.device import CpuDevice
from tests.core.tiny import write_tiny
from tests.placement.models import loaded

DEVICES = ["cpu", "cpu=1,reference"]


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return write_tiny(tmp_path_factory.mktemp("draft-graphs") / "tiny.gguf")


def forbid_draft_graphs(monkeypatch):
    def footprint(device, graph, kv):
        assert graph.draft is None
        return usual(device, graph, kv)

    usual = CpuDevice.footprint
    monkeypatch.setattr(CpuDevice, "footprint", footprint)
    unable = evolve(CpuDevice.capabilities, draft_graphs=False)
    monkeypatch.setattr(CpuDevice, "capabilities", unable)


@pytest.mark.parametrize("devices", DEVICES)
def test_auto_goes_without_the_assigned_drafter_and_never_opens_it(path, devices, monkeypatch):
    def drafters(open_drafter):
        model = evolve(open_checkpoint(path), open_drafter=open_drafter, peek_drafter=open_drafter)
        with loaded(model, "cpu", devices=devices, draft="auto") as each:
            return each.settings["draft"]

    assert drafters(lambda: open_checkpoint(path)) == "small-model+suffix"
    forbid_draft_graphs(monkeypatch)
    assert drafters(lambda: pytest.fail("the drafter was opened")) == "suffix"


@pytest.mark.parametrize("devices", DEVICES)
def test_a_named_draft_model_is_refused(path, devices, monkeypatch):
    forbid_draft_graphs(monkeypatch)
    with pytest.raises(magnitude.UnsupportedError, match=r"cannot run a draft model.*none, suffix"):
        loaded(path, "cpu", devices=devices, draft=str(path))
