"""Models come and go within one budget."""

import gc
import logging
import os
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
from attrs import evolve

from magnitude.checkpoint.files import DataFile
from magnitude.engine import idle
from magnitude.errors import CheckpointError, InsufficientMemoryError
from magnitude.kvcache.disk_folder import FOLDER
from magnitude.server.http import sse
from magnitude.server.models import pool
from magnitude.server.models.library import ModelLibrary
from magnitude.server.models.served import MAX_FAILURES
from tests.engine.test_prefixes_on_disk import plant_old_files
from tests.server.conftest import CHAT, RESPONSES, body_for, estimate_of, events_of, eventually
from tests.support.fake_model import fake_model

SIZE = 10**6
"""Of each model: half weights, half context."""


class Shelf:
    """Models that say their names, and fail to load if that would pass the budget."""

    def __init__(self, names, budget):
        self.loads = []
        self.before_load = lambda: None
        named = [
            estimate_of(name, lambda name=name: self._load(name), 1024, SIZE // 2, SIZE // 2)
            for name in names
        ]
        self.library = ModelLibrary(named, budget)

    @property
    def resident(self):
        return "".join(model.name for model in self.loads if not model.executor.closed)

    def _load(self, name):
        self.before_load()
        assert (len(self.resident) + 1) * SIZE <= self.library.budget
        self.loads.append(fake_model(name, name=name, state_budget=SIZE // 2))
        return self.loads[-1]


def ask(site, name):
    answer = site.chat(model=name)
    assert answer.model == name
    return answer.choices[0].message.content


def open_requests(site):
    return site.server._state.open_requests


def test_the_least_recently_used_model_makes_room(serve):
    shelf = Shelf("abc", 2 * SIZE)
    site = serve(shelf.library)
    assert shelf.resident == "a"
    assert [ask(site, name) for name in "bac"] == list("bac")
    assert shelf.resident == "ac"


def test_a_served_model_tunes_until_a_request_comes_for_any_model(serve, monkeypatch):
    monkeypatch.setattr(idle, "QUIET_SECONDS", 0.01)
    began, left = threading.Event(), threading.Event()

    def work(used, limit, give_way):
        began.set()
        try:
            while not left.wait(0.001):
                give_way()
        finally:
            left.set()
        return True

    shelf = Shelf("ab", 2 * SIZE)
    plain = shelf._load
    shelf._load = lambda name: evolve(plain(name), idle_tuning=work if name == "a" else None)
    site = serve(shelf.library)
    assert began.wait(60) and not left.is_set()
    assert ask(site, "b") == "b" and left.is_set()


def test_loaded_models_share_the_spare_memory(serve):
    site = serve(Shelf("ab", 3 * SIZE).library)
    assert site.core.stats().state_budget == 2.5 * SIZE
    ask(site, "b")
    assert [s.core.stats().state_budget for s in site.server._state.pool.loaded] == [SIZE, SIZE]


def test_a_busy_model_finishes_first_and_later_requests_wait_their_turn(serve):
    shelf = Shelf("ab", SIZE)
    site = serve(shelf.library)
    site.model = shelf.loads[0]
    held, released = site.hold_engine()
    with ThreadPoolExecutor() as threads:
        asked = [threads.submit(ask, site, "a")]
        assert held.wait(30)
        asked.append(threads.submit(ask, site, "b"))
        eventually(lambda: [s.name for s in site.server._state.pool._open] == ["b"])
        asked.append(threads.submit(ask, site, "a"))
        eventually(lambda: len(site.server._state.pool._open) == 2)
        assert shelf.resident == "a"
        released.set()
        assert [answer.result() for answer in asked] == list("aba")
    assert [model.name for model in shelf.loads] == list("aba")


def test_a_model_stays_once_the_request_that_needed_its_room_has_left(serve):
    shelf = Shelf("ab", SIZE)
    site = serve(shelf.library)
    models = site.server._state.pool
    site.model = shelf.loads[0]
    held, released = site.hold_engine()
    with ThreadPoolExecutor() as threads:
        asked = [threads.submit(ask, site, "a")]
        assert held.wait(30)
        with site.start_request(CHAT, body_for(CHAT, model="b")):
            eventually(lambda: [s.name for s in models._open] == ["b"])
            asked.append(threads.submit(ask, site, "a"))
            eventually(lambda: len(models._open) == 2)
        asked.append(threads.submit(ask, site, "a"))
        eventually(lambda: models._loaded[0].users == 3)
        released.set()
        assert [answer.result() for answer in asked] == list("aaa")
    assert len(shelf.loads) == 1 and ask(site, "b") == "b"


def test_many_clients_of_too_many_models_are_all_answered(serve):
    site = serve(Shelf("abc", 2 * SIZE).library)
    names = list("abcacbba" * 2)
    with ThreadPoolExecutor(8) as threads:
        assert list(threads.map(lambda name: ask(site, name), names)) == names


def test_a_model_that_nobody_waits_for_any_more_is_not_loaded(serve):
    shelf, loading, released = Shelf("abc", 3 * SIZE), threading.Event(), threading.Event()
    site = serve(shelf.library)
    shelf.before_load = lambda: (loading.set(), released.wait(30))
    with site.start_request(CHAT, body_for(CHAT, model="b")):
        assert loading.wait(30)
        with site.start_request(CHAT, body_for(CHAT, model="c")):
            eventually(lambda: len(site.server._state.pool._open) == 3)
    eventually(lambda: not open_requests(site))
    released.set()
    eventually(lambda: len(site.server._state.pool._open) == 2)
    assert (ask(site, "b"), shelf.resident) == ("b", "ab")


def test_an_idle_model_leaves_and_comes_back(serve, monkeypatch, caplog):
    caplog.set_level(logging.INFO, "magnitude")
    monkeypatch.setattr(pool, "CHECK_SECONDS", 0.01)
    tokenizers = []

    def load():
        model = fake_model("a", name="a")
        tokenizers.append(weakref.ref(model.tokenizer))
        return model

    site = serve(ModelLibrary([estimate_of("a", load)], SIZE), idle_seconds=0.05)
    for _ in range(2):
        assert ask(site, "a") == "a"
        caplog.clear()
        eventually(lambda: "Unloaded a: it was idle" in caplog.text)
        gc.collect()
        assert not any(tokenizer() for tokenizer in tokenizers) and site.health == "ok"


def test_a_failed_load_is_reported_and_tried_again(serve):
    shelf = Shelf("ab", 2 * SIZE)
    site = serve(shelf.library)

    def refuse():
        raise InsufficientMemoryError("not enough memory")

    shelf.before_load = refuse
    with pytest.raises(openai.InternalServerError, match="not enough memory"):
        ask(site, "b")
    assert (site.health, ask(site, "a")) == ("ok", "a")
    shelf.before_load = lambda: None
    assert ask(site, "b") == "b"


def from_file(estimate, path):
    """Makes the estimate follow a file, which holds the model's context."""

    def again():
        if not path.exists():
            raise CheckpointError("its files are gone")
        return evolve(estimate, context=int(path.read_text()), stamps=[DataFile.at(path)])

    path.write_text("1024")
    estimate.stamps, estimate.again = [DataFile.at(path)], again
    return path


def test_a_model_is_estimated_again_before_it_takes_anothers_room(serve, tmp_path):
    shelf = Shelf("ab", SIZE)
    file = from_file(shelf.library.named[1], tmp_path / "b")
    site = serve(shelf.library)
    file.unlink()
    with pytest.raises(openai.InternalServerError, match="gone"):
        ask(site, "b")
    assert shelf.resident == "a"
    file.write_text("512")
    assert ask(site, "b") == "b" and site.client.models.retrieve("b").max_model_len == 512


def test_health_fails_while_the_default_model_cannot_load(serve):
    shelf = Shelf("ab", SIZE)
    site = serve(shelf.library)
    ask(site, "b")
    shelf.before_load = lambda: 1 / 0
    with pytest.raises(openai.InternalServerError):
        ask(site, "a")
    assert site.health == "failed"
    shelf.before_load = lambda: None
    assert eventually(lambda: site.health == "ok") and shelf.resident == "a"


def test_health_follows_the_files_of_an_unloaded_default_model(serve, tmp_path, monkeypatch):
    monkeypatch.setattr(pool, "CHECK_SECONDS", 0.01)
    shelf = Shelf("ab", SIZE)
    default = shelf.library.named[0]
    file = from_file(default, tmp_path / "a")
    site = serve(shelf.library)
    ask(site, "b")
    os.utime(file, (0, 0))
    assert eventually(lambda: not default.outdated())
    assert (site.health, shelf.resident) == ("ok", "b")
    file.rename(tmp_path / "away")
    assert eventually(lambda: site.health == "failed") and ask(site, "b") == "b"
    (tmp_path / "away").rename(file)
    assert eventually(lambda: site.health == "ok")


def test_an_engine_that_fails_every_step_is_replaced(serve):
    shelf = Shelf("a", SIZE)
    site = serve(shelf.library)
    shelf.loads[0].executor.before_step = lambda spans: 1 / 0
    for _ in range(MAX_FAILURES):
        with pytest.raises(openai.InternalServerError):
            ask(site, "a")
    assert ask(site, "a") == "a" and len(shelf.loads) == 2


@pytest.mark.parametrize(
    ("fields", "code"),
    [
        ({"input": "x" * 2000}, "context_length_exceeded"),
        ({"input": "x", "logit_bias": {"9999": 1}}, "invalid_prompt"),
    ],
)
def test_a_refusal_after_a_slow_load_comes_in_the_stream(serve, monkeypatch, fields, code):
    monkeypatch.setattr(sse, "HEARTBEAT_SECONDS", 0.01)
    shelf, released = Shelf("a", SIZE), threading.Event()
    shelf.before_load = lambda: released.wait(30)
    site = serve(shelf.library, wait=False)
    with site.http.stream("POST", RESPONSES, json={**fields, "stream": True}) as response:
        released.set()
        *_, last = events_of(response.iter_lines())
    assert last["response"]["error"]["code"] == code


def test_among_several_models_an_unknown_name_is_refused(serve):
    site = serve(Shelf("ab", SIZE).library)
    for request in (lambda: ask(site, "c"), lambda: site.client.models.retrieve("c")):
        with pytest.raises(openai.NotFoundError, match="no such model") as raised:
            request()
        assert raised.value.code == "model_not_found"
    assert site.http.post(CHAT, json=body_for(CHAT)).json()["model"] == "a"


def test_a_server_with_no_model_and_no_disk_cache_still_deletes_old_prefixes(
    serve, tmp_path, monkeypatch
):
    monkeypatch.setenv("MAGNITUDE_HOME", str(tmp_path))
    monkeypatch.setattr(pool, "EXPIRY_CHECK_SECONDS", 0.01)
    plant_old_files(tmp_path / "prefixes-v1")
    (tmp_path / FOLDER).mkdir()
    used, unused = (tmp_path / FOLDER / f"{digit * 32}-0.page" for digit in "12")
    used.touch()
    unused.touch()
    serve(ModelLibrary([], SIZE), disk_bytes=0)
    assert eventually(lambda: not (tmp_path / "prefixes-v1").exists())
    os.utime(unused, (0, 0))
    assert eventually(lambda: not unused.exists()) and used.exists()
