"""Windows refuses to replace a file that another program, such as a virus scanner, has open."""

import os
from types import SimpleNamespace

import pytest

from magnitude.checkpoint.hub.cache import DownloadRecord
from magnitude.connect import files
from magnitude.errors import MagnitudeError
from magnitude.utils import storage


def write_cached(path):
    with storage.replacing(path) as scratch:
        scratch.write_text("new")


def write_download(path):
    (scratch := path.with_name("partial")).write_text("new")
    DownloadRecord(path.parent).place(scratch, path)


def write_settings(path):
    files.write(path, "new")


@pytest.fixture
def scanner(tmp_path, monkeypatch):
    """An open file. Other systems are made to behave as Windows does."""
    (path := tmp_path / "file").write_text("old")
    with path.open("rb") as file:
        if os.name != "nt":
            replace = os.replace

            def replace_unless_open(source, target):
                if not file.closed:
                    raise PermissionError(13, "Access is denied")
                replace(source, target)

            monkeypatch.setattr(os, "replace", replace_unless_open)
            monkeypatch.setattr(storage, "_BUSY_PAUSES", (1, 1))
        yield file


@pytest.mark.parametrize("write", [write_cached, write_download, write_settings])
def test_a_write_waits_for_the_other_program(write, scanner, tmp_path, monkeypatch):
    monkeypatch.setattr(storage, "time", SimpleNamespace(sleep=lambda seconds: scanner.close()))
    write(tmp_path / "file")
    assert (tmp_path / "file").read_text() == "new"


def test_a_file_that_stays_open_is_reported_and_unharmed(scanner, tmp_path, monkeypatch):
    monkeypatch.setattr(storage, "time", SimpleNamespace(sleep=lambda seconds: None))
    with pytest.raises(MagnitudeError, match=r"cannot write .*file"):
        write_settings(tmp_path / "file")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]
