"""What saved prefixes give away, how long they stay, and where a prompt can resume from hashes."""

import hashlib
import os
import shutil
import stat
import threading
from random import Random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from magnitude.kvcache import block_hashes, disk_cache
from magnitude.kvcache import prefix_cache as caching
from magnitude.kvcache.disk_folder import FOLDER
from magnitude.kvcache.radix_tree import as_keys
from tests.engine.test_prefixes import HYBRID, OPENING, Agents, kinds, text
from tests.support.fake_model import PLAIN
from tests.support.resources import require_links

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
    require_links()
    old = plant_old_files(elsewhere := home / "elsewhere")
    (elsewhere / "grammar.tokens").touch()
    for name in ("prefixes-v1", FOLDER):
        (home / name).symlink_to(elsewhere)
    in_one_run(PLAIN, text(500, 0))
    assert in_one_run(PLAIN, text(500, 0)) == 1
    assert not old & names(elsewhere) and "grammar.tokens" in names(elsewhere)


@given(st.lists(st.tuples(st.integers(0, 400), st.integers(0, 300), st.integers(0, 3)), max_size=8))
def test_hashes_that_go_on_from_earlier_ones_are_those_of_the_whole(turns):
    hasher, tokens = block_hashes.Hasher(b"key"), []
    for kept, added, seed in turns:
        tokens = tokens[:kept] + text(added, seed)
        hashes, keys = hasher.hashes(as_keys(tokens)), as_keys(tokens)
        whole = [
            hashlib.blake2b(keys[:end].tobytes(), key=b"key", digest_size=16).digest()
            for end in range(len(tokens) + 1)
        ]
        assert hashes.pages == b"".join(whole[64::64])
        assert [hashes.at(end) for end in range(len(whole))] == whole


def slow_copies(agents, monkeypatch):
    """Pages move only on other threads, a few at a time, and only once the result is set."""
    monkeypatch.setattr(disk_cache, "BATCH_BYTES", 3000)
    allowed, engine = threading.Event(), threading.current_thread()

    def later(copy):
        def finish(pages, rows):
            assert threading.current_thread() is not engine and allowed.wait(60)
            copy(pages, rows)()

        return lambda pages, rows: lambda: finish(pages, rows)

    for pool in agents.executor.pools:
        pool.start_read, pool.start_write = later(pool.start_read), later(pool.start_write)
    return allowed


def assert_decodes(agents, stream, steps):
    for _ in range(steps):
        assert agents.step()[stream] == 1
        agents.cache.tidy()


@kinds
def test_a_stream_decodes_in_every_step_while_a_prefix_is_saved(kind, monkeypatch):
    agents = Agents(kind, disk=DISK)
    allowed = slow_copies(agents, monkeypatch)
    agents.computed(text(2000, 0))
    stream = agents.ask(text(10, 1), generate=200)
    agents.step()
    agents.now += caching.SAVE_AFTER_SECONDS
    assert_decodes(agents, stream, 150)
    assert agents.cache.saving
    allowed.set()
    agents.finish()
    agents.close()
    assert in_one_run(kind, text(2000, 0)) <= len(OPENING)


@kinds
def test_only_the_prompt_that_needs_the_room_waits_for_an_eviction(kind, monkeypatch):
    agents = Agents(kind, fits=8000, disk=DISK)
    allowed = slow_copies(agents, monkeypatch)
    agents.computed(text(5000, 0))
    stream = agents.ask(text(10, 1), generate=200)
    agents.step()
    prompt = agents.ask(text(5000, 2))
    assert_decodes(agents, stream, 150)
    assert prompt.state.length < 5000
    assert not agents.scheduler.contended, "or the stream's steps would not overlap"
    allowed.set()
    agents.finish()
    assert agents.scheduler.preemptions == 0
    assert agents.computed(text(5000, 0))[0] <= len(OPENING)


@kinds
@pytest.mark.parametrize("leaves", [False, True])
def test_a_stream_decodes_in_every_step_while_a_prefix_is_restored(kind, leaves, monkeypatch):
    in_one_run(kind, text(2000, 0))
    agents = Agents(kind, disk=DISK)
    allowed = slow_copies(agents, monkeypatch)
    stream = agents.ask(text(10, 1), generate=200)
    agents.step()
    prompt = agents.ask(text(2000, 0))
    assert_decodes(agents, stream, 150)
    assert not prompt.state
    allowed.set()
    if leaves:
        agents.remove(prompt)
    agents.finish()
    assert leaves or prompt.cached >= 2000
    agents.close()


def test_evicted_pages_are_taken_again_without_going_back_to_the_system():
    agents, released = Agents(HYBRID, fits=4000), []
    agents.computed(text(3000, 0))
    pool = agents.executor.pools[0]
    pool.release = lambda page, release=pool.release: released.append(release(page))
    agents.ask(text(3000, 1), generate=50)
    for _ in range(30):
        agents.step()
    assert agents.cache.match(as_keys(text(3000, 0))).length == 0
    assert len(released) < 10


def verify_a_draft(agents, stream):
    step = agents.scheduler.schedule(lambda: {stream: [7, 7, 7]})
    assert step[stream].speculative == 3
    stream.state.keep(1)
    stream.tokens.append(7)


def test_a_stream_with_drafts_starts_an_eviction_long_before_its_pages_run_out(monkeypatch):
    agents = Agents(PLAIN, fits=12800, disk=DISK)
    allowed = slow_copies(agents, monkeypatch)
    agents.computed(text(12000, 0))
    stream = agents.ask(text(10, 1), generate=5000)
    agents.step()
    while not agents.cache.saving:
        verify_a_draft(agents, stream)
    for _ in range(300):
        verify_a_draft(agents, stream)
    allowed.set()


def test_the_spare_pages_of_drafts_outlast_the_release_of_an_idle_prefix(monkeypatch):
    monkeypatch.setattr(caching, "_RELEASED_PER_TURN", 300)
    agents = Agents(HYBRID)
    agents.computed(text(500, 0))
    stream = agents.ask(text(10, 1), generate=5000)
    agents.step()
    agents.now += caching.IDLE_SECONDS_WITHOUT_DISK
    for _ in range(40):
        verify_a_draft(agents, stream)
        agents.cache.tidy()
    assert [len(pool.pages) for pool in agents.executor.pools] == [1, 4]
    assert agents.cache.next_upkeep is None


@pytest.mark.parametrize("beside_a_stream", [False, True])
def test_a_short_prompt_that_fits_does_not_wait_for_a_save(beside_a_stream, monkeypatch):
    agents = Agents(PLAIN, fits=12800, disk=DISK)
    allowed = slow_copies(agents, monkeypatch)
    agents.computed(text(12400, 0))
    if beside_a_stream:
        agents.ask(text(10, 1), generate=20)
        agents.step()
    prompt = agents.ask(text(20, 2))
    assert agents.step()[prompt] == 24 and agents.cache.saving
    allowed.set()


def test_a_restore_during_a_save_leaves_its_last_pages_the_first_to_go(home, monkeypatch):
    in_one_run(PLAIN, text(300, 0))
    agents = Agents(PLAIN, disk=DISK)
    monkeypatch.setattr(disk_cache, "BATCH_BYTES", 3000)
    agents.computed(text(3000, 1))
    agents.now += caching.SAVE_AFTER_SECONDS
    for _ in range(4):
        agents.cache.tidy()
        agents.disk.files.flush()
    record = agents.disk.hashes(agents.cache.saving.entry.keys).record(())
    assert agents.computed(text(300, 0))[0] == 1
    agents.close()
    (pages,) = agents.disk._page_names(record, record.length)
    used = [(home / FOLDER / name).stat().st_mtime_ns for name in pages.values()]
    assert used == sorted(set(used), reverse=True)


def test_too_many_snapshots_cost_none_that_is_unsaved(monkeypatch):
    monkeypatch.setattr(caching, "MAX_ENTRIES", 2)
    agents = Agents(PLAIN, disk=DISK)
    for seed in range(3):
        agents.computed(text(500, seed))
    agents.rest(caching.SAVE_AFTER_SECONDS)
    agents.computed(text(500, 3))
    assert len(agents.cache.entries) == 2
    assert agents.computed(text(500, 0))[0] == 1


def test_a_copy_that_fails_costs_a_restore_only_time():
    in_one_run(PLAIN, text(500, 0))
    agents = Agents(PLAIN, disk=DISK)
    agents.executor.pools[0].start_write = lambda pages, rows: lambda: 1 / 0
    assert agents.computed(text(500, 0))[0] == 500 + len(OPENING)
    agents.close()


def test_a_file_system_that_sets_no_times_still_keeps_prefixes(monkeypatch):
    def refuse(*_, **__):
        raise PermissionError

    monkeypatch.setattr(os, "utime", refuse)
    in_one_run(PLAIN, text(500, 0))
    assert in_one_run(PLAIN, text(500, 0)) == 1
