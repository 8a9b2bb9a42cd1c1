"""`catalog add` and `catalog check --online`."""

from math import prod

import pytest

from magnitude.catalog.lookup import Catalog
from magnitude.catalog.resolve import open_checkpoint
from magnitude.catalog.shape import Caches, Reads
from tests.catalog.samples import (
    CATALOG,
    CONTEXT,
    DRAFTER,
    LAYER,
    VOCABULARY,
    WIDTH,
    write_gguf_model,
    write_model,
)
from tests.checkpoint.mock_hub import REPO


@pytest.fixture
def added(command, tmp_path):
    def add(*arguments):
        status, text, errors = command("catalog", "add", *arguments)
        assert status == 0, errors
        (path := tmp_path / "added.yaml").write_text(text)
        assert command("catalog", "check", "--online", path)[0] == 0
        return Catalog([path]).entries["name"], errors

    return add


@pytest.mark.parametrize("lists_sizes", [True, False])
def test_an_entry_comes_from_metadata_and_headers(listed, added, lists_sizes):
    listed.lists_sizes = lists_sizes
    listed.card = {"license": "other", "license_name": "own-1.0", "base_model": ["maker/tiny"]}
    entry, _ = added(REPO)
    assert not listed.downloads
    assert (entry.license, entry.original, entry.context) == ("own-1.0", "maker/tiny", CONTEXT)
    assert entry.checked and entry.sampling.top_p == 0.5 and not entry.scores
    assert list(entry.variants) == ["q8_0", "f16"]
    assert entry.variants["f16"].bytes == sum(f.stat().st_size for f in listed.folder.glob("F16/*"))
    matrices = VOCABULARY * WIDTH + sum(prod(s) for s in LAYER.values() if len(s) == 2)
    assert entry.variants["q8_0"].step_bytes == matrices // 32 * 34 + 3 * WIDTH * 4
    shape = entry.shape
    assert shape.parameters == shape.step_parameters == matrices + 3 * WIDTH
    assert shape.token_multiplies + shape.output_multiplies == matrices
    assert shape.caches == (Caches(heads=1, key_dim=64, value_dim=64),)
    assert shape.attention == (Reads(keys=64, values=64, multiplies=2 * (64 + 64)),)


def test_files_that_cannot_be_variants_are_left_out(listed, added):
    write_gguf_model(listed.folder / "larger-Q2_K.gguf", vocabulary=2 * VOCABULARY)
    listed.touch("broken-Q4_0.gguf", "mmproj-F16.gguf")
    entry, errors = added(REPO)
    assert "Leaving out broken-Q4_0.gguf" in errors
    assert [variant.file for variant in entry.variants.values()] == [
        "tiny-Q8_0.gguf",
        "F16/tiny-F16-00001-of-00002.gguf",
    ], errors


def test_a_file_name_may_hold_spaces(hub, home, added):
    write_gguf_model(hub.folder / "tiny (new) Q8_0.gguf")
    (variant,) = added(REPO)[0].variants.values()
    assert variant.file == "tiny (new) Q8_0.gguf"


def test_one_quant_with_a_drafter(listed, added):
    entry, _ = added(f"{REPO}:f16", "--draft", DRAFTER)
    assert list(entry.variants) == ["f16"] and listed.downloads == ["config.json"]
    assert entry.drafter.bytes == (listed.others[DRAFTER] / "model.safetensors").stat().st_size
    assert entry.drafter.shape.parameters >= 2 * entry.shape.parameters


def test_a_saved_entry_can_be_used_and_is_never_overwritten(hub, home, command):
    write_model(hub.folder)
    assert command("catalog", "add", REPO, "--save", "--id", "mine")[0] == 0
    assert open_checkpoint("mine:f32").container == "safetensors"
    status, _, errors = command("catalog", "add", REPO, "--save", "--id", "mine")
    assert status == 1 and "already has mine" in errors


def test_refusals(listed, command):
    (listed.others[DRAFTER] / "config.json").write_text('{"model_type": "alien"}')
    for arguments, cause in [
        (["tiny"], "as owner/name"),
        (["owner/absent"], "Check the spelling"),
        ([DRAFTER], "architecture 'alien'"),
        ([REPO, "--id", "../up"], "an id is"),
        ([REPO, "--draft", DRAFTER], "cannot draft for"),
    ]:
        status, output, errors = command("catalog", "add", *arguments)
        assert (status, output) == (1, "") and cause in errors


@pytest.mark.parametrize(
    ("old", "new", "line", "cause"),
    [
        ("tiny-Q8_0.gguf", "tiny-Q8.gguf", 9, "did you mean tiny-Q8_0.gguf?"),
        ("Q8_0.gguf", "Q8_0.gguf\n        bytes: 5", 10, "is 5, but the hub has"),
        ("        file: tiny-Q8_0.gguf\n", "", 8, "has no safetensors"),
        (DRAFTER, "owner/absent", 14, "Check the spelling"),
    ],
)
def test_check_online(listed, home, command, old, new, line, cause):
    (path := home / "mine.yaml").write_text(CATALOG.replace(old, new))
    assert command("catalog", "check", path)[0] == 0 and not listed.requests
    status, output, _ = command("catalog", "check", "--online", path)
    (found,) = output.splitlines()
    assert status == 1 and found.startswith(f"{path}:{line}: ") and cause in found
