"""What saved prefixes give away, how long they stay, and where a prompt can resume from hashes."""

import os
import shutil
import stat
from random import Random

import pytest

from magnitude.kvcache import block_hashes
from magnitude.kvcache import prefix_cache as caching
from magnitude.kvcache.disk_folder import FOLDER
from magnitude.kvcache.radix_tree import as_keys
from tests.engine.test_prefixes import HYBRID, OPENING, Agents, kinds, text
from tests.support.fake_model import PLAIN

DAY = 24 * 3600
DISK = 10**7


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("MAGNITUDE_HOME", str(tmp_path))
    return tmp_path


def in_one_run(kind, *messages, identity="model", generate=5):
    """How many prompt tokens a new server computes."""
    agents = Agents(kind, disk=DISK, identity=identity)
    computed, _ = agents.computed(*messages, generate=generate)
    agents.close()
    return computed


def age(folder, days):
    for path in folder.iterdir():
        os.utime(path, (path.stat().st_mtime - days * DAY,) * 2)


def names(folder):
    return {path.name for path in folder.iterdir()}


@kinds
def test_the_same_request_resumes_at_its_end_after_a_restart(kind):
    history = [text(700, 0), text(900, 1)]
    in_one_run(kind, *history, generate=100)
    assert in_one_run(kind, *history) <= (1 if kind is PLAIN else len(OPENING))


@pytest.mark.parametrize("seed", range(8))
def test_a_plain_prompt_that_parts_anywhere_loses_less_than_a_page(seed):
    random, history = Random(seed), [text(300, 0), text(500, 1)]
    in_one_run(PLAIN, *history)
    at = random.choice([127, 128, 299, 300, 301, 799, random.randrange(64, 800)])
    changed = [*history[0], *history[1]][:at] + [0] * 100
    resumed = len(changed) + len(OPENING) - in_one_run(PLAIN, changed)
    assert resumed == max(at // 64 * 64, 300 * (at >= 300))


@kinds
def test_hashes_are_too_far_apart_to_be_guessed_a_token_at_a_time(kind, home):
    """This reader has the salt and tries the true text, so it finds every hash that there is."""
    agents, history = Agents(kind, disk=DISK), [text(150, 0), text(200, 1)]
    _, reply = agents.computed(*history, generate=30)
    agents.close()
    stored = b"".join(path.name.encode() + path.read_bytes() for path in (home / FOLDER).iterdir())
    guesses = agents.disk.hashes(as_keys([*history[0], *history[1], *reply]))
    end = 350 + len(reply)
    digests = {at: guesses.at(at) for at in range(1, end + 1)}
    found = {at for at, each in digests.items() if each in stored or each.hex().encode() in stored}
    assert found == {*range(64, end + 1, 64), 150, 350, 350 + len(OPENING) - 1, end}


def test_names_depend_on_a_private_salt_outside_the_folder(home):
    in_one_run(PLAIN, text(500, 0))
    first, salt = names(home / FOLDER), home / block_hashes.SALT_FILE
    assert os.name != "posix" or stat.S_IMODE(salt.stat().st_mode) == 0o600
    shutil.rmtree(home / FOLDER)
    salt.write_bytes(b"damaged")
    in_one_run(PLAIN, text(500, 0))
    assert not first & names(home / FOLDER)
    assert in_one_run(PLAIN, text(500, 0)) == 1


def test_a_salt_that_cannot_be_saved_is_reported_and_lasts_for_the_run(home, monkeypatch):
    (home / block_hashes.SALT_FILE).mkdir()
    notices = []
    monkeypatch.setattr(block_hashes, "notice", notices.append)
    agents = Agents(PLAIN, disk=DISK)
    agents.computed(text(500, 0))
    agents.rest(caching.IDLE_SECONDS)
    assert agents.computed(text(500, 0))[0] == 1
    assert len(notices) == 1 and "will not survive a restart" in notices[0]


@pytest.mark.parametrize(("days", "kept"), [(13.9, True), (14.1, False), (-400, False)])
def test_any_models_prefixes_expire_after_two_weeks(days, kept, home):
    in_one_run(HYBRID, text(500, 0), identity="another")
    saved = names(home / FOLDER)
    age(home / FOLDER, days)
    Agents(PLAIN, disk=DISK).close()
    assert saved and names(home / FOLDER) == (saved if kept else set())


@kinds
def test_a_shared_system_text_does_not_keep_an_old_conversation(kind, home):
    system, private = text(700, 0), text(900, 1)
    in_one_run(kind, system, private)
    age(home / FOLDER, 10)
    assert in_one_run(kind, system, text(10, 2)) == 10 + len(OPENING)
    age(home / FOLDER, 10)
    Agents(kind, disk=DISK).close()
    assert len(list((home / FOLDER).glob("*-0.page"))) <= 700 // 64 + 4
    assert in_one_run(kind, system, private) == 900 + len(OPENING)


def test_a_prefix_that_is_used_only_in_memory_does_not_expire(home):
    agents, system = Agents(HYBRID, disk=DISK), text(700, 0)
    agents.computed(system, text(100, 0))
    agents.rest(caching.SAVE_AFTER_SECONDS)
    age(home / FOLDER, 10)
    for turn in range(1, 3 + caching.RENEW_AFTER_SECONDS // 500):
        agents.computed(system, text(100, turn))
        agents.rest(500)
    agents.close()
    age(home / FOLDER, 10)
    assert in_one_run(HYBRID, system, text(10, 99)) == 10 + len(OPENING)


def plant_old_files(folder):
    folder.mkdir(exist_ok=True)
    old = [f"{'a' * 32}-{'b' * 32}.tokens", f"{'c' * 32}.page", f"{'d' * 16}.partial"]
    for name in old:
        (folder / name).write_bytes(b"tokens")
    return set(old)


def test_files_of_the_old_format_are_deleted(home):
    plant_old_files(home / "prefixes-v1")
    Agents(PLAIN, disk=DISK).close()
    assert not (home / "prefixes-v1").exists()


def test_both_folders_may_be_links_to_one_that_holds_other_files(home):
    old = plant_old_files(elsewhere := home / "elsewhere")
    (elsewhere / "grammar.tokens").touch()
    for name in ("prefixes-v1", FOLDER):
        (home / name).symlink_to(elsewhere)
    in_one_run(PLAIN, text(500, 0))
    assert in_one_run(PLAIN, text(500, 0)) == 1
    assert not old & names(elsewhere) and "grammar.tokens" in names(elsewhere)
