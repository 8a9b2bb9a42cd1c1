"""Which names reach which files, with real headers in a cache made for the test."""

import pytest

from magnitude.checkpoint import hub
from magnitude.engine.runner import Runner
from magnitude.errors import OptionError
from magnitude.options import EngineOptions
from magnitude.server import Library
from magnitude.server.failures import HTTPError
from tests.support.resources import hub_folder

OPTIONS = EngineOptions(backend="cpu")
COMMIT = "0" * 40


@pytest.fixture
def cache(tmp_path, monkeypatch):
    """Holds `owner/whole`, the same without its weights, and one that no plugin can run."""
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
    monkeypatch.setattr(hub, "Repository", lambda *_, **__: pytest.fail("it went to the hub"))
    return tmp_path


def test_whole_models_in_the_cache_are_listed_without_loading(cache, serve):
    site = serve(Library.open([], OPTIONS))
    site.server._state.library.scan()
    (listed,) = site.client.models.list()
    assert (listed.id, listed.max_model_len) == ("owner/whole", 8192)
    assert not site.server._state.pool.loaded
    response = site.http.get("/v1/models/owner/alien")
    assert response.status_code == 400 and "cannot be served" in response.text


def test_a_request_cannot_name_a_path_or_start_a_download(cache, monkeypatch):
    snapshot = cache / "models--owner--whole/snapshots" / COMMIT
    monkeypatch.chdir(snapshot.parents[1])
    library = Library.open([], OPTIONS)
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
    library = Library.open([typed, copy_of_whole(cache, "other")], OPTIONS)
    library.scan()
    assert library.find("owner/whole") is library.find(typed) is library.named[0]
    assert library.known() == library.named


def test_two_models_with_one_name_are_refused(cache):
    with pytest.raises(OptionError, match="two of the models are called same"):
        Library.open([copy_of_whole(cache, "a/same"), copy_of_whole(cache, "b/same")], OPTIONS)


def test_a_model_loads_with_the_context_that_was_advertised(cache):
    roomy = Library.open(["owner/whole"], OPTIONS).named[0]
    memory = roomy.fixed_bytes + roomy.context_bytes // 2
    library = Library.open(["owner/whole"], EngineOptions(backend="cpu", memory=memory))
    (survey,) = library.named
    assert 2048 < survey.context < 8192 and survey.least_bytes <= library.budget == memory
    with Runner(survey.load()) as runner:
        assert runner.model.context == survey.context
        assert runner.model.state_budget == survey.context_bytes


def test_a_separate_drafter_goes_to_the_first_model_only(cache):
    models = ["owner/whole", copy_of_whole(cache, "second")]
    plain = Library.open(models, OPTIONS).named
    drafted = Library.open(models, EngineOptions(backend="cpu", draft="owner/whole")).named
    assert drafted[0].fixed_bytes > plain[0].fixed_bytes == drafted[1].fixed_bytes
