import importlib
from functools import partial

from magnitude.loader import state_identity


def test_an_upgrade_changes_the_identity(monkeypatch):
    before = state_identity.state_identity([], {}, [])
    monkeypatch.setattr(state_identity, "version", lambda _: "999")
    assert state_identity.state_identity([], {}, []) != before


def test_the_source_of_a_builder_counts_when_it_has_bound_arguments(tmp_path, monkeypatch):
    source = tmp_path / "family_with_options.py"
    source.write_text("def build(size): return size\n")
    monkeypatch.syspath_prepend(tmp_path)
    build = partial(importlib.import_module(source.stem).build, 1)
    before = state_identity.state_identity([], {}, [build])
    source.write_text("def build(size): return 2 * size\n")
    assert state_identity.state_identity([], {}, [build]) != before


def test_the_source_of_a_devices_base_class_counts(tmp_path, monkeypatch):
    source = tmp_path / "shared_runtime.py"
    source.write_text("class Base: tile = 1\n")
    monkeypatch.syspath_prepend(tmp_path)

    class Device(importlib.import_module(source.stem).Base):
        pass

    before = state_identity.state_identity([], {}, [Device])
    source.write_text("class Base: tile = 2\n")
    assert state_identity.state_identity([], {}, [Device]) != before
