"""The prefix cache, through the scheduler. The driver checks every output row on the way."""

import os
import stat
from collections import namedtuple
from random import Random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from magnitude.graph.state import Paged, Recurrent, Window
from magnitude.kvcache import disk_cache as saving
from magnitude.kvcache import disk_files
from magnitude.kvcache import prefix_cache as caching
from magnitude.kvcache.disk_cache import DiskCache
from magnitude.kvcache.disk_folder import FOLDER
from magnitude.kvcache.radix_tree import RadixTree, as_keys
from magnitude.kvcache.state import sequence_bytes
from tests.engine.audit import audit, snapshots_of
from tests.engine.test_scheduler import Driver
from tests.support.fake_model import ALL_RETENTIONS, PLAIN
from tests.support.resources import require_links

HYBRID = (Paged(), Recurrent())
WINDOWED = (Paged(), Window(200))
kinds = pytest.mark.parametrize(
    "kind", [PLAIN, HYBRID, WINDOWED], ids=["plain", "hybrid", "windowed"]
)
OPENING = [1, 2, 3, 4]
"""Stands for what a template puts before a reply."""


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("MAGNITUDE_HOME", str(tmp_path))
    return tmp_path / FOLDER


def text(length, seed):
    return Random(seed).choices(range(5, 256), k=length)


class Agents(Driver):
    def __init__(self, kind, fits=10**6, disk=0, rows=512, identity="model"):
        super().__init__(kind, rows, 16, fits)
        self.now = 0
        self.disk = DiskCache(self.store, identity, disk) if disk else None
        self.use(caching.PrefixCache(self.store, self.disk, lambda: self.now))

    def ask(self, *messages, generate=5):
        """The first message is the system's, and the last one is the user's."""
        prompt = [token for message in messages for token in message]
        boundaries = sorted({len(messages[0]), len(prompt)})
        return self.add(prompt + OPENING, generate, boundaries=boundaries)

    def computed(self, *messages, generate=5):
        """How many prompt tokens ran, and the reply with its opening."""
        first = len(self.executor.steps)
        sequence = self.ask(*messages, generate=generate)
        self.finish()
        rows = sum(len(span.tokens) for step in self.executor.steps[first:] for span in step)
        assert rows == len(sequence.tokens) - sequence.cached
        return rows - (generate - 1), sequence.tokens[sum(map(len, messages)) :]

    def rest(self, seconds):
        self.now += seconds
        while self.cache.next_upkeep is not None and self.cache.next_upkeep <= self.now:
            self.cache.tidy()
            if self.cache.saving:
                self.cache.wait()
        if self.disk:
            self.disk.files.flush()

    def close(self):
        self.cache.close()
        if self.disk:
            self.disk.files.close()
        assert self.executor.committed_bytes == 0


@given(st.lists(st.tuples(st.booleans(), st.lists(st.integers(0, 2), min_size=1, max_size=6))))
def test_the_tree_agrees_with_a_search_of_all_entries(operations):
    tree, stored = RadixTree(), set()
    for removing, tokens in operations:
        key = tuple(tokens)
        if removing and key in stored:
            tree.remove(as_keys(key))
            stored.remove(key)
        elif not removing:
            tree.put(as_keys(key), key)
            stored.add(key)
        found = list(tree.nearest(as_keys(key)))
        expected = {
            (max(n for n in range(len(key) + 1) if key[:n] == each[:n]), each) for each in stored
        }
        assert sorted(found) == sorted(each for each in expected if each[0])
        assert [shared for shared, _ in found] == sorted((n for n, _ in found), reverse=True)


@kinds
def test_a_turn_appended_to_a_long_conversation_computes_only_itself(kind):
    agents, history = Agents(kind), [text(3000, 0), text(4000, 1)]
    _, reply = agents.computed(*history)
    for turn in range(2, 12):
        history += [reply, text(90, turn)]
        computed, reply = agents.computed(*history)
        assert computed == 90 + len(OPENING)
    assert len(agents.cache.entries) <= 10


@kinds
def test_a_reply_replayed_without_its_reasoning_loses_only_itself(kind):
    agents, history = Agents(kind), [text(500, 0), text(6500, 1)]
    _, reply = agents.computed(*history, generate=300)
    computed, _ = agents.computed(*history, OPENING, reply[-20:], text(50, 2))
    assert computed <= len(OPENING) + 20 + 50 + len(OPENING)


@kinds
def test_a_changed_ending_resumes_close_to_the_change_and_then_at_it(kind):
    agents, opening = Agents(kind), text(5000, 0)
    costs = [agents.computed(opening + [seed] * 100)[0] for seed in (1, 2, 3, 4)]
    assert costs[1] <= caching.SPARE_SPACING * 100
    assert costs[2:] == [100 + len(OPENING)] * 2


@kinds
def test_a_miss_says_where_it_diverged(kind):
    agents, prompt = Agents(kind), text(900, 0)
    first = agents.ask(prompt)
    agents.finish()
    second = agents.ask([*prompt[:400], 0, *prompt[401:]])
    agents.finish()
    assert (first.diverged_at, second.diverged_at) == (None, 400)


@kinds
@pytest.mark.parametrize("steps_apart", [0, 3, 20])
def test_agents_with_one_prefix_compute_and_hold_it_once(kind, steps_apart):
    agents, shared = Agents(kind), text(7000, 0)
    sequences = [agents.ask(shared, text(30, 1), generate=40)]
    for _ in range(steps_apart):
        agents.step()
    sequences += [agents.ask(shared, text(30, seed), generate=10) for seed in range(2, 9)]
    most = 0
    while agents.owed:
        agents.step()
        most = max(most, len(agents.executor.pools[0].pages))
    assert [sequence.cached >= 7000 for sequence in sequences] == [False] + [True] * 7
    assert most <= 7000 // 64 + 8 * 4


@kinds
def test_followers_carry_on_when_their_leader_leaves(kind):
    agents, shared = Agents(kind), text(3000, 0)
    leader, *followers = [agents.ask(shared, text(30, seed)) for seed in (1, 2, 3)]
    agents.step()
    agents.remove(leader)
    agents.finish()
    assert [sequence.cached for sequence in followers] == [512, 3000]


@kinds
def test_a_side_request_under_pressure_leaves_the_conversation_its_prefix(kind):
    agents, history = Agents(kind, fits=4600), [text(1000, 0), text(3000, 1)]
    _, reply = agents.computed(*history)
    agents.computed(text(150, 2))
    assert agents.computed(*history, reply, text(20, 3))[0] <= 64


def test_a_plain_prefix_is_evicted_from_its_end():
    agents, long = Agents(PLAIN, fits=4096), text(4000, 0)
    agents.computed(long)
    agents.computed(text(500, 1))
    assert agents.computed(long)[0] <= 500 + 256


def test_a_short_turn_does_not_wait_for_a_long_prompt():
    agents = Agents(HYBRID)
    long, short = agents.ask(text(6000, 0)), agents.ask(text(100, 1), generate=1)
    agents.step()
    agents.step()
    assert short not in agents.owed
    assert long.state.length >= 512


@kinds
def test_idle_memory_is_given_back_and_comes_back_from_disk(kind):
    agents, history = Agents(kind, disk=10**7), [text(700, 0), text(900, 1)]
    _, reply = agents.computed(*history)
    agents.rest(caching.IDLE_SECONDS - 1)
    assert agents.executor.committed_bytes
    agents.rest(1)
    assert agents.executor.committed_bytes == 0
    assert agents.computed(*history, reply, text(10, 2))[0] == 10 + len(OPENING)


@kinds
@pytest.mark.parametrize("ending", ["closed", "killed after a pause"])
def test_prefixes_survive_a_restart_for_the_same_model_only(kind, ending, folder):
    first, history = Agents(kind, disk=10**7), [text(700, 0), text(900, 1)]
    _, reply = first.computed(*history)
    first.close() if ending == "closed" else first.rest(caching.SAVE_AFTER_SECONDS)
    for identity, new in [("model", 10), ("another", 1610 + len(reply))]:
        agents = Agents(kind, disk=10**7, identity=identity)
        assert agents.computed(*history, reply, text(10, 2))[0] == new + len(OPENING)
    assert Agents(kind, disk=10**7).computed(history[0], text(10, 3))[0] == 10 + len(OPENING)
    if os.name == "posix":
        modes = {stat.S_IMODE(path.stat().st_mode) for path in folder.iterdir()}
        assert (stat.S_IMODE(folder.stat().st_mode), modes) == (0o700, {0o600})


@kinds
@pytest.mark.parametrize("damage", ["cut short", "changed", "deleted", "swapped"])
def test_any_damaged_file_costs_only_time(kind, damage, folder):
    history = [text(130, 0), text(200, 1)]
    for index in range(0, 14, 2):
        first = Agents(kind, disk=10**7)
        _, reply = first.computed(*history)
        first.close()
        paths = sorted(folder.iterdir())
        path, data = paths[index % len(paths)], paths[index % len(paths)].read_bytes()
        other = paths[index % len(paths) - 1].read_bytes()
        changed = data[:9] + bytes([data[9] ^ 1]) + data[10:]
        path.write_bytes({"changed": changed, "swapped": other}.get(damage, data[:50]))
        if damage == "deleted":
            path.unlink()
        second = Agents(kind, disk=10**7)
        second.computed(*history, reply, text(10, 2))
        second.close()
    assert Agents(kind, disk=10**7).computed(*history, reply, text(10, 2))[0] <= 64


def test_the_disk_cache_keeps_to_its_cap_and_keeps_the_newest(folder):
    agents = Agents(PLAIN, disk=200_000)
    for seed in range(8):
        agents.computed(text(1000, seed))
        agents.rest(caching.IDLE_SECONDS)
        assert 4096 * len(list(folder.iterdir())) <= 200_000
    assert agents.computed(text(1000, 7))[0] <= len(OPENING)
    assert agents.computed(text(1000, 0))[0] == 1000 + len(OPENING)


@pytest.mark.parametrize("full", ["beforehand", "while writing"])
def test_a_full_disk_is_reported_once_and_costs_nothing_else(full, monkeypatch, folder):
    def refuse(*_):
        raise OSError(28, "No space left on device")

    if full == "beforehand":
        monkeypatch.setattr(disk_files, "disk_usage", lambda _: namedtuple("Usage", "free")(10**6))
    else:
        monkeypatch.setattr(disk_files, "_checksum", refuse)
    notices = []
    monkeypatch.setattr(disk_files, "notice", notices.append)
    agents = Agents(HYBRID, disk=10**7)
    for _ in range(2):
        assert agents.computed(text(500, 0))[0] == 500 + len(OPENING)
        agents.rest(caching.IDLE_SECONDS)
    assert len(notices) == 1
    assert not list(folder.iterdir())


@kinds
def test_a_preempted_task_resumes_from_disk(kind):
    agents = Agents(kind, fits=2300 if kind is PLAIN else 2700, disk=10**7, rows=64)
    sequences = [agents.ask(text(900, seed), generate=700) for seed in (0, 1)]
    agents.finish()
    rows = sum(len(span.tokens) for step in agents.executor.steps for span in step)
    assert agents.scheduler.preemptions == 1
    assert rows <= sum(len(sequence.tokens) for sequence in sequences) + 64


def test_a_lower_budget_evicts_and_then_preempts():
    agents = Agents(PLAIN)
    agents.computed(text(1000, 0))
    for seed in (1, 2):
        agents.ask(text(500, seed), generate=20)
    for _ in range(5):
        agents.step()
    agents.scheduler.limit(20_000)
    assert (agents.store.used_bytes <= 20_000, agents.scheduler.preemptions) == (True, 0)
    agents.scheduler.limit(10_000)
    assert (agents.store.used_bytes <= 10_000, agents.scheduler.preemptions) == (True, 1)
    agents.finish()


@settings(max_examples=40)
@given(
    st.sampled_from([PLAIN, HYBRID, WINDOWED, ALL_RETENTIONS, ALL_RETENTIONS[2:]]),
    st.sampled_from([1500, 2500, 10**6]),
    st.sampled_from([0, 100_000, 10**7]),
    st.integers(0, 10**6),
)
def test_any_traffic_gets_the_right_outputs_within_the_budget(kind, fits, disk, seed):
    random, agents = Random(seed), Agents(kind, fits, disk, rows=128)
    sequences, arrivals = [], 12
    while arrivals or agents.owed:
        chance = random.random()
        if arrivals and (not agents.owed or chance < 0.15):
            arrivals -= 1
            earlier = random.choice(sequences).tokens if sequences and chance > 0.02 else []
            kept = earlier[: random.choice([1200, random.randrange(1200)])]
            new = text(random.choice([1, 70, 200]), random.random())
            sequences.append(agents.ask(kept, new, generate=random.choice([1, 3, 70])))
        elif chance > 0.99:
            agents.remove(random.choice(list(agents.owed)))
        elif chance > 0.96:
            agents.rest(random.choice([40, 700]))
        else:
            agents.step()
        if not agents.scheduler._sharing._loading:
            audit(agents.store, [*agents.scheduler.running.values(), *snapshots_of(agents.cache)])
    agents.close()


@kinds
def test_a_task_that_a_lower_budget_preempts_while_it_decodes_repeats_no_token(kind):
    agents = Agents(kind)
    sequences = [agents.ask(text(500, seed), generate=40) for seed in (1, 2)]
    while len(sequences[1].tokens) < 510:
        agents.step()
    agents.scheduler.limit(sequence_bytes(agents.store.groups, 550, 64))
    assert agents.scheduler.preemptions == 1
    agents.scheduler.limit(10**6)
    agents.finish()


def test_a_short_turn_does_not_wait_for_a_long_prompt_that_its_leader_waits_for():
    agents, system = Agents(HYBRID), text(300, 0)
    first, _ = agents.ask(text(5000, 1)), agents.ask(system, text(6000, 2))
    short = agents.ask(system, text(30, 3), generate=1)
    while short in agents.owed:
        agents.step()
    assert short.cached == 300
    assert first.state.length < 2500


def test_only_the_caches_own_files_are_ever_deleted(folder, tmp_path):
    """The folder may be a link to one on a larger disk, which holds other things too."""
    require_links()
    elsewhere = tmp_path / "elsewhere"
    elsewhere.mkdir()
    theirs = [elsewhere / name for name in ("thesis.pdf", "index.page", "film.partial")]
    for path in theirs:
        path.write_bytes(bytes(100_000))
        os.utime(path, (0, 0))
    folder.symlink_to(elsewhere)
    agents = Agents(PLAIN, disk=200_000)
    for seed in range(4):
        agents.computed(text(1000, seed))
        agents.rest(caching.IDLE_SECONDS)
    assert all(path.exists() for path in theirs)
    assert agents.computed(text(1000, 3))[0] <= len(OPENING)


@pytest.mark.skipif(os.name != "posix", reason="needs POSIX modes")
def test_a_folder_that_was_open_to_others_is_closed(folder):
    folder.mkdir()
    folder.chmod(0o777)
    Agents(PLAIN, disk=10**7).close()
    assert stat.S_IMODE(folder.stat().st_mode) == 0o700


def test_a_disk_that_refuses_is_left_alone_for_a_while(monkeypatch, folder):
    """Each attempt lists the whole folder, and an eviction waits for all of them."""
    attempts = []

    def refuse(*_):
        attempts.append(None)
        raise OSError(30, "Read-only file system")

    agents = Agents(PLAIN, disk=10**7)
    with monkeypatch.context() as patch:
        patch.setattr(disk_files, "_checksum", refuse)
        agents.computed(text(3000, 0))
        agents.rest(caching.IDLE_SECONDS)
    assert len(attempts) == 1
    monkeypatch.setattr(disk_files, "RETRY_SECONDS", 0)
    agents.computed(text(500, 1))
    agents.rest(caching.IDLE_SECONDS)
    assert agents.computed(text(500, 1))[0] <= len(OPENING)


def test_a_prefix_that_lost_a_page_gives_way_to_a_shorter_one_unread(folder):
    first, history = Agents(HYBRID, disk=10**7), [text(640, 0), text(2000, 1)]
    first.computed(history[0], text(10, 2))
    first.close()
    before = set(folder.iterdir())
    second = Agents(HYBRID, disk=10**7)
    _, reply = second.computed(*history)
    second.close()
    record = second.disk.hashes(as_keys([*history[0], *history[1]])).record(())
    last_shared = second.disk._page_names(record, record.length)[0][40]
    assert folder / last_shared not in before
    (folder / last_shared).unlink()
    third, written = Agents(HYBRID, disk=10**7), []
    pool = third.executor.pools[0]
    pool.write = lambda *arguments, write=pool.write: written.append(write(*arguments))
    sequence = third.ask(*history, reply, text(10, 3))
    third.finish()
    assert (sequence.cached, len(written)) == (640, 10)


def test_the_list_of_saved_prefixes_is_bounded_in_tokens(monkeypatch, folder):
    def listed(agents):
        return sum(record.length for record in agents.disk._listed.values())

    agents = Agents(PLAIN, disk=10**7)
    monkeypatch.setattr(saving, "MAX_LISTED_TOKENS", 2000)
    for seed in range(6):
        agents.computed(text(500, seed))
        agents.rest(caching.IDLE_SECONDS)
    assert 1500 <= listed(agents) <= 2000
    monkeypatch.setattr(saving, "MAX_LISTED_TOKENS", 1100)
    restarted = Agents(PLAIN, disk=10**7)
    assert 1000 <= listed(restarted) <= 1100
    assert restarted.computed(text(500, 5))[0] <= len(OPENING)


@kinds
def test_a_side_request_that_continues_the_conversation_leaves_it_its_end(kind):
    """Agents ask for a summary or a suggestion by adding a message that they then drop."""
    agents, history = Agents(kind), [text(1000, 0), text(3000, 1)]
    _, reply = agents.computed(*history, generate=300)
    agents.computed(*history, reply, text(600, 2))
    assert agents.computed(*history, reply, text(20, 3))[0] == 20 + len(OPENING)


@kinds
@pytest.mark.parametrize("from_its_end", [50, 200, 900])
def test_system_texts_that_differ_near_their_end_share_the_rest(kind, from_its_end):
    """They end with a folder and a date. The first conversation has moved on meanwhile."""
    agents, system = Agents(kind), text(3000, 0)
    history = [system, text(1500, 1)]
    for turn in (2, 3, 4):
        history += [agents.computed(*history)[1], text(700, turn)]
    other = agents.ask([*system[:-from_its_end], *text(from_its_end, 5)], text(10, 6))
    agents.finish()
    assert other.cached >= 3000 - caching.SPARE_SPACING * from_its_end // 2


def test_a_short_turn_on_a_gpu_takes_no_step_for_a_spare():
    agents, history = Agents(HYBRID, rows=2048), [text(700, 0), text(900, 1)]
    _, reply = agents.computed(*history)
    first = len(agents.executor.steps)
    agents.computed(*history, reply, text(500, 2), generate=1)
    assert [len(span.tokens) for (span,) in agents.executor.steps[first:]] == [500, len(OPENING)]
