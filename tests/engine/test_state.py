import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from magnitude.errors import InsufficientMemoryError
from magnitude.graph.state import Paged, Recurrent, Window
from magnitude.kvcache.state import PageStore, sequence_bytes
from tests.engine.audit import audit
from tests.support.fake_model import ALL_RETENTIONS, FakeExecutor

RETENTIONS = st.one_of(
    st.builds(Paged, st.integers(1, 3)),
    st.builds(Window, st.sampled_from([1, 2, 63, 64, 65, 130])),
    st.just(Recurrent()),
)
OPERATIONS = ["extend"] * 3 + ["speculate"] * 2 + ["fork", "snapshot", "restore", "release"]


def setup(retentions=ALL_RETENTIONS, budget=10**9):
    executor = FakeExecutor(retentions, max_rows=200, max_outputs=8)
    return executor, PageStore(executor.pools, budget)


def filled(executor, store, count):
    sequence = store.sequence()
    executor.run([sequence.extend(list(range(count)))])
    sequence.settle()
    return sequence


@given(
    st.lists(RETENTIONS, min_size=1, max_size=3),
    st.sampled_from([9_000, 20_000, 10**9]),
    st.randoms(use_true_random=True),
)
def test_any_operations_agree_with_plain_token_lists(retentions, budget, random):
    executor, store = setup(retentions, budget)
    sequences, snapshots = {}, {}
    for operation in random.choices(OPERATIONS, k=50):
        if not sequences:
            sequences[store.sequence()] = []
        sequence, history = random.choice(list(sequences.items()))
        if operation in ("extend", "speculate"):
            tokens = random.choices(range(256), k=random.choice([1, 2, 5, 62, 63, 64, 65, 129]))
            speculative = min(len(tokens) - 1, 4) if operation == "speculate" else 0
            try:
                span = sequence.extend(tokens, speculative + 1, speculative)
            except InsufficientMemoryError:
                assert budget < 10**9
            else:
                logits = executor.run([span])["logits"]
                kept = len(tokens) - random.randint(0, speculative)
                if kept < len(tokens) or random.random() < 0.5:
                    sequence.keep(kept)
                history += tokens[:kept]
                row = logits[kept - len(tokens) - 1]
                assert np.array_equal(row, executor.expected_logits(history))
        elif operation == "fork":
            sequences[sequence.fork()] = list(history)
        elif operation == "snapshot":
            snapshots[sequence.snapshot()] = list(history)
        elif operation == "restore" and snapshots:
            snapshot = random.choice(list(snapshots))
            sequences[store.restore(snapshot)] = list(snapshots[snapshot])
        elif operation == "release":
            holder = random.choice([*sequences, *snapshots])
            holder.release()
            del (sequences if holder in sequences else snapshots)[holder]
        assert all(each.length == len(tokens) for each, tokens in sequences.items())
        audit(store, [*sequences, *snapshots])
    for holder in [*sequences, *snapshots]:
        holder.release()
    assert executor.committed_bytes == store.used_bytes == 0


@given(RETENTIONS, st.lists(st.integers(1, 100), min_size=1, max_size=12))
def test_sequence_bytes_is_always_enough(retention, chunks):
    executor, store = setup([retention])
    bound = sequence_bytes(store.groups, sum(chunks), max(chunks))
    sequence = store.sequence()
    for chunk in chunks:
        sequence.extend([0] * chunk)
        assert executor.committed_bytes <= bound


@pytest.mark.parametrize("retention", [*ALL_RETENTIONS, Window(1), Window(64), Window(65)])
@pytest.mark.parametrize("rows", [1, 2, 64])
def test_sequence_bytes_can_be_reached(retention, rows):
    executor, store = setup([retention])
    peak = 0
    for start in range(256, 320):
        sequence = store.sequence()
        sequence.extend([0] * start)
        sequence.extend([0] * rows)
        peak = max(peak, executor.committed_bytes)
        sequence.release()
    assert peak == sequence_bytes(store.groups, 319 + rows, rows)


def test_a_fork_copies_only_the_page_that_it_writes():
    executor, store = setup([Paged()])
    parent = filled(executor, store, 130)
    child = parent.fork()
    assert len(executor.pools[0].pages) == 3
    assert child.extend([1]).tables[0].pages == (0, 1, 3)
    assert parent.extend([2]).tables[0].pages == (0, 1, 2)


def test_a_window_gives_back_the_pages_behind_it():
    executor, store = setup([Window(10)])
    assert filled(executor, store, 200).tables[0].first == 2
    assert set(executor.pools[0].pages) == {2, 3}


@pytest.mark.parametrize("method", ["commit", "copy"])
def test_a_failure_in_the_last_pool_undoes_the_whole_step(method):
    executor, store = setup()
    sequence = filled(executor, store, 100)
    snapshot = sequence.snapshot()

    def refuse(*_):
        raise InsufficientMemoryError("the device is full")

    setattr(executor.pools[-1], method, refuse)
    with pytest.raises(InsufficientMemoryError, match="device"):
        sequence.extend([1] * 100)
    assert (sequence.length, sequence.tables) == (100, snapshot.tables)
    audit(store, [sequence, snapshot])
    delattr(executor.pools[-1], method)
    logits = executor.run([sequence.extend([7])])["logits"]
    assert np.array_equal(logits[0], executor.expected_logits([*range(100), 7]))


def test_misuse_is_refused():
    executor, store = setup()
    sequence = store.sequence()
    with pytest.raises(ValueError, match="speculative"):
        sequence.extend([1, 2], speculative=2)
    sequence.extend([1, 2, 3], speculative=1)
    with pytest.raises(ValueError, match="can keep 2 to 3"):
        sequence.keep(1)
    snapshot = sequence.snapshot()
    with pytest.raises(ValueError, match="another model"):
        setup()[1].restore(snapshot)
    for holder in (sequence, sequence, snapshot):
        holder.release()
    assert executor.committed_bytes == 0
    with pytest.raises(ValueError, match="released"):
        sequence.extend([1])
    with pytest.raises(ValueError, match="released"):
        store.restore(snapshot)
