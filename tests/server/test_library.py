"""Which names reach which files, with real headers in a cache made for the test."""

import os
import shutil

import pytest

from magnitude.checkpoint.hub import download
from magnitude.engine.core import EngineCore
from magnitude.errors import CheckpointError, OptionError
from magnitude.loader.options import EngineOptions
from magnitude.server.http.errors import HTTPError
from magnitude.server.models.library import ModelLibrary
from tests.server.conftest import CHAT, MESSAGES, RESPONSES, body_for, estimate_of
from tests.support.fake_model import fake_model
from tests.support.resources import SMOL, hub_folder, require_links

OPTIONS = EngineOptions(backend="cpu")
COMMIT = "0" * 40


@pytest.fixture
def cache(tmp_path, monkeypatch):
    """Holds `owner/whole`, the same without its weights, and one that no plugin can run."""
    require_links()
    files = list(hub_folder().iterdir())
    for name in ("whole", "partial", "alien"):
        folder = tmp_path / f"models--owner--{name}"
        (snapshot := folder / "snapshots" / COMMIT).mkdir(parents=True)
        (folder / "refs").mkdir()
        (folder / "refs/main").write_text(COMMIT)
        for file in files:
            if (name, file.name) == ("alien", "config.json"):
                (snapshot / file.name).write_text('{"model_type": "alien"}')
            elif name != "partial" or file.suffix != ".safetensors":
                (snapshot / file.name).symlink_to(file)
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(download, "Repository", lambda *_, **__: pytest.fail("it went to the hub"))
    return tmp_path


def test_whole_models_in_the_cache_are_listed_without_loading(cache, serve):
    site = serve(ModelLibrary.open([], OPTIONS))
    site.server._state.library.scan()
    (listed,) = site.client.models.list()
    assert (listed.id, listed.max_model_len) == ("owner/whole", 8192)
    assert not site.server._state.pool.loaded
    response = site.http.get("/v1/models/owner/alien")
    assert response.status_code == 400 and "cannot be served" in response.text


def test_a_request_cannot_name_a_path_or_start_a_download(cache, monkeypatch):
    snapshot = cache / "models--owner--whole/snapshots" / COMMIT
    monkeypatch.chdir(snapshot.parents[1])
    library = ModelLibrary.open([], OPTIONS)
    paths = [str(snapshot), f"snapshots/{COMMIT}", f"owner/whole:../{COMMIT}", "../owner/whole"]
    for name in [*paths, "owner/partial", "owner/absent", "a/" + "b" * 999, "a/\0", None]:
        with pytest.raises(HTTPError, match="no such model"):
            library.find(name)


def copy_of_whole(cache, place):
    (cache / place).mkdir(parents=True)
    for file in (cache / "models--owner--whole/snapshots" / COMMIT).iterdir():
        (cache / place / file.name).symlink_to(file)
    return str(cache / place)


def test_one_model_under_two_names_is_one_model(cache):
    typed = str(cache / "models--owner--whole/snapshots" / COMMIT)
    library = ModelLibrary.open([typed, copy_of_whole(cache, "other")], OPTIONS)
    library.scan()
    assert library.find("owner/whole") is library.find(typed) is library.named[0]
    assert library.known() == library.named


OTHERS = [
    "qwen3.5-9b",
    "Qwen3.5-9B:Q8_0",
    "qwen3.5-9b:latest",
    "qwen3.5:9b",
    "openai/qwen3.5-9b",
    "unsloth/Qwen3.5-9B-MTP-GGUF:Q8_0",
    "smollm2-360m",
    "huggingfacetb/smollm2-360m-instruct",
    "SmolLM2-360M-Instruct",
]
VENDORS = ["any", "gpt-5", "claude-sonnet-4-5", "openai/gpt-4o-mini", "", None]


@pytest.mark.parametrize("typed", ["smollm2-135m", SMOL, "SmolLM2-135M-Instruct-f16", "renamed"])
def test_a_model_answers_to_all_its_names_and_to_no_other_models(typed, cache):
    if typed in ("smollm2-135m", SMOL):
        (cache / "models--owner--whole").rename(cache / f"models--{SMOL.replace('/', '--')}")
    else:
        typed = copy_of_whole(cache, typed)
    library = ModelLibrary.open([typed], OPTIONS)
    (served,) = library.named
    own = [typed, served.name.upper(), "smollm2-135m", "SmolLM2-135M:BF16", SMOL, SMOL.lower()]
    for name in own:
        assert library.find(name) is library.find(name, fall_back=False) is served
    for name in VENDORS:
        assert library.find(name) is served
    for name in OTHERS:
        with pytest.raises(HTTPError, match="is in the catalog"):
            library.find(name)


@pytest.mark.parametrize("name", ["Qwen_Qwen3.6-27B-IQ4_XS", "someone/Qwen3.6-27B-GGUF:Q4_0"])
def test_a_name_tells_apart_models_of_one_size(name):
    estimates = [estimate_of("mine", None), estimate_of(name, None)]
    library = ModelLibrary(estimates, 0)
    assert library.find("qwen3.6-27b") is library.find("Qwen/Qwen3.6-27B") is estimates[1]
    with pytest.raises(HTTPError, match="is in the catalog"):
        library.find("qwen3.8-27b")


def test_among_several_models_a_size_is_no_name(cache):
    library = ModelLibrary.open([copy_of_whole(cache, name) for name in ("tuned", "base")], OPTIONS)
    with pytest.raises(HTTPError, match="is in the catalog"):
        library.find("smollm2-135m")


def test_another_models_name_is_not_found_in_any_protocol(serve):
    site = serve(fake_model("ok", name="mine"))
    for path in (CHAT, RESPONSES, MESSAGES, f"{MESSAGES}/count_tokens"):
        for name, status in [("qwen3.5-9b", 404), ("any", 200)]:
            for stream in (False, True):
                body = body_for(path, model=name, max_tokens=9, stream=stream)
                assert site.http.post(path, json=body).status_code == status
    for name, status in [("nonsense", 404), ("qwen3.5-9b", 404), ("mine", 200), ("MINE", 200)]:
        assert site.http.get(f"/v1/models/{name}").status_code == status


def test_two_models_with_one_name_are_refused(cache):
    with pytest.raises(OptionError, match="two of the models are called same"):
        ModelLibrary.open([copy_of_whole(cache, "a/same"), copy_of_whole(cache, "b/same")], OPTIONS)


def test_a_model_loads_with_the_context_that_was_advertised(cache):
    roomy = ModelLibrary.open(["owner/whole"], OPTIONS).named[0]
    memory = roomy.fixed_bytes + roomy.context_bytes // 2
    library = ModelLibrary.open(["owner/whole"], EngineOptions(backend="cpu", memory=memory))
    (estimate,) = library.named
    assert 2048 < estimate.context < 8192 and estimate.least_bytes <= library.budget == memory
    with EngineCore(estimate.load()) as core:
        assert core.model.context == estimate.context
        assert core.model.state_budget == estimate.context_bytes


def test_a_separate_drafter_goes_to_the_first_model_only(cache):
    models = ["owner/whole", copy_of_whole(cache, "second")]
    plain = ModelLibrary.open(models, OPTIONS).named
    drafted = ModelLibrary.open(models, EngineOptions(backend="cpu", draft="owner/whole")).named
    assert drafted[0].fixed_bytes > plain[0].fixed_bytes == drafted[1].fixed_bytes


def own_weights(cache, name="whole"):
    """The model's weights, as a copy that a test may change."""
    weights = cache / f"models--owner--{name}/snapshots" / COMMIT / "model.safetensors"
    weights.unlink(missing_ok=True)
    return shutil.copyfile(hub_folder() / weights.name, weights)


@pytest.mark.parametrize("named_by", ["path", "repository", "request"])
def test_files_that_changed_are_read_again_and_never_downloaded(cache, named_by):
    weights = own_weights(cache)
    typed = {"path": [str(weights.parent)], "repository": ["owner/whole"], "request": []}[named_by]
    library = ModelLibrary.open(typed, EngineOptions(backend="cpu", quantize="none"))
    name = typed[0] if typed else "owner/whole"
    estimate = library.find(name)
    assert not estimate.outdated()
    os.utime(weights, (0, 0))
    estimate.refresh()
    estimate.load().close()
    assert library.find(name) is estimate and not estimate.outdated()
    weights.unlink()
    with pytest.raises(CheckpointError):
        estimate.refresh()


def test_a_model_that_could_not_be_served_is_tried_again(cache):
    library = ModelLibrary.open([], OPTIONS)
    with pytest.raises(HTTPError, match="cannot be served"):
        library.find("owner/alien")
    shutil.copy(hub_folder() / "config.json", cache / "models--owner--alien/snapshots" / COMMIT)
    assert library.find("owner/alien").context == 8192
