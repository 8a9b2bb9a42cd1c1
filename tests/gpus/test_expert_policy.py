"""Which misses are uploaded, and which experts are cached, on made-up routing."""

from collections import Counter
from itertools import combinations

import numpy as np
import pytest

from magnitude_plugins.backends.gpu.offloading.policy import Cost, Locality, Slots

EXPERTS, CAPACITY, CHOSEN = 64, 16, 4
SLOW_BUS = Cost(latency=30, expert=150), Cost(latency=15, expert=30)
"""Within one step, it is always sooner to compute."""


def decode(slots, random, favoured, steps):
    """The misses and uploads of each step. Favoured experts are 30 times as likely."""
    odds = np.where(np.isin(np.arange(EXPERTS), favoured), 30.0, 1.0)
    counts = []
    for _ in range(steps):
        chosen = random.choice(EXPERTS, CHOSEN, replace=False, p=odds / odds.sum()).tolist()
        uses = Counter(chosen)
        hits = {e: slots.slot_of[e] for e in uses if e in slots.slot_of}
        missing = [e for e in uses if e not in hits]
        uploads, computed = slots.divide(missing, uses, *SLOW_BUS)
        slots.admit(uploads, uses)
        slots.learn(chosen, 1)
        assert sorted(uploads + computed) == sorted(missing)
        assert hits.items() <= slots.slot_of.items()
        assert sorted(slots.slot_of.values()) == [*range(CAPACITY)]
        counts.append((len(missing), len(uploads)))
    return np.array(counts)


@pytest.mark.parametrize("seed", range(3))
def test_the_cache_follows_the_text_even_over_a_slow_bus(seed):
    slots, random = Slots(EXPERTS, CAPACITY, Locality()), np.random.default_rng(seed)
    for favoured in (range(20, 32), range(40, 52)):
        misses, uploads = decode(slots, random, favoured, 400)[200:].mean(0)
        assert set(favoured) <= slots.slot_of.keys()
        assert misses < 0.2 * CHOSEN and uploads < 0.1 * misses


@pytest.mark.parametrize("seed", range(3))
def test_even_routing_pays_for_no_upload(seed):
    slots, random = Slots(EXPERTS, CAPACITY, Locality()), np.random.default_rng(seed)
    misses, uploads = decode(slots, random, (), 600)[200:].mean(0)
    assert misses > 0.7 * CHOSEN and uploads < 0.02 * misses


@pytest.mark.parametrize("seed", range(20))
def test_no_other_division_ends_sooner(seed):
    random = np.random.default_rng(seed)
    uses = dict(enumerate(random.integers(1, 9, random.integers(1, 8)).tolist(), CAPACITY))
    upload, compute = Cost(*random.uniform(1, 80, 2)), Cost(*random.uniform(1, 40, 3))

    def seconds(uploads):
        own = [compute.expert + compute.token * (uses[e] - 1) for e in uses if e not in uploads]
        on_bus = upload.latency + len(uploads) * upload.expert if uploads else 0
        return max(on_bus, compute.latency + sum(own) if own else 0)

    uploads, _ = Slots(EXPERTS, CAPACITY, Locality()).divide([*uses], uses, upload, compute)
    every = (each for count in range(len(uses) + 1) for each in combinations(uses, count))
    assert seconds(uploads) == pytest.approx(min(map(seconds, every)))
