import logging

import pytest

from magnitude.utils import storage
from magnitude.utils.log import log
from tests.core.tiny import write_tiny


@pytest.fixture
def notices():
    """What Magnitude has told the user so far."""
    said = []
    handler = logging.Handler(logging.WARNING)
    handler.emit = lambda record: said.append(record.getMessage())
    log.addHandler(handler)
    yield said
    log.removeHandler(handler)


@pytest.fixture
def records(tmp_path, monkeypatch):
    """An empty folder for tuning results. Compiled kernels stay shared with the other tests."""
    folder, usual = tmp_path / "tuning", storage.cache_path
    folder.mkdir()
    monkeypatch.setattr(
        storage,
        "cache_path",
        lambda kind, name: folder / name if kind == "tuning" else usual(kind, name),
    )
    return folder


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    return write_tiny(tmp_path_factory.mktemp("tiny") / "tiny.gguf")
