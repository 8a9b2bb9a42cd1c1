"""Decides which experts a GPU caches, and which of a step's misses it uploads."""

from collections.abc import Collection, Mapping, Sequence

import numpy as np
from attrs import frozen

HORIZON = 64
"""An expert's score counts its uses, over about this many tokens."""
_MEMORY = 0.998
"""How slowly `Locality` forgets, with each layer of each step."""


@frozen
class Cost:
    """The seconds that one way of serving misses takes, in one layer of a step."""

    latency: float
    expert: float
    token: float = 0
    """For each token of an expert after its first."""


class Locality:
    """How well scores foretell use: the slope of the one on the other. If routing is even, one
    expert is as good to cache as another, and no upload pays for itself later."""

    def __init__(self) -> None:
        self._covariance = self._variance = 0.0
        self.later_uses = 0.0
        """How many more uses to expect of an expert, for each point that it scores more."""

    def observe(self, covariance: float, variance: float) -> None:
        self._covariance = _MEMORY * self._covariance + covariance
        self._variance = _MEMORY * self._variance + variance
        if self._variance > 0:
            self.later_uses = min(max(HORIZON * self._covariance / self._variance, 0), 1)


class Slots:
    """One layer's cache, which is always full. `uses` counts each chosen expert's tokens."""

    def __init__(self, count: int, capacity: int, locality: Locality) -> None:
        self._held = np.arange(capacity)
        self.slot_of = {expert: expert for expert in range(capacity)}
        self._scores = np.zeros(count)
        self._lowest = 0.0 if capacity else np.inf
        self._locality = locality

    def divide(
        self, missing: Sequence[int], uses: Mapping[int, int], upload: Cost, compute: Cost
    ) -> tuple[list[int], list[int]]:
        """The misses to upload, and those that the CPU computes meanwhile. The layer should end
        soonest, less what the cache saves later by holding better experts."""
        score = self._scores.item
        order = sorted(missing, key=lambda expert: (uses[expert], score(expert)), reverse=True)
        seconds = [compute.expert + compute.token * (uses[expert] - 1) for expert in order]
        least = computing = compute.latency + sum(seconds)
        uploading, worth = upload.latency, self._locality.later_uses * compute.expert
        saved, uploads = 0.0, 0
        for count, expert in enumerate(order, 1):
            uploading += upload.expert
            computing = computing - seconds[count - 1] if count < len(order) else 0
            saved += worth * max(score(expert) + 1 - self._lowest, 0)
            if (cost := max(uploading, computing) - saved) < least:
                least, uploads = cost, count
        return order[:uploads], order[uploads:]

    def admit(self, uploads: Collection[int], uses: Mapping[int, int]) -> None:
        """Gives each the slot of an expert that scores less, and that this step does not use."""
        score, held = self._scores.item, self._held
        unused = (s for s in self._scores[held].argsort().tolist() if held.item(s) not in uses)
        for expert, slot in zip(sorted(uploads, key=score, reverse=True), unused, strict=False):
            if score(expert) + 1 > score(evicted := held.item(slot)):
                del self.slot_of[evicted]
                held[slot], self.slot_of[expert] = expert, slot

    def learn(self, chosen: Sequence[int], rows: int) -> None:
        """`chosen` has every slot of a step. A prompt counts for no more than the horizon."""
        scores = self._scores
        a_token = np.bincount(chosen, minlength=len(scores)) / rows
        centred = scores - scores.mean()
        self._locality.observe(float(centred @ a_token), float(centred @ centred))
        forgotten = 1 - (1 - 1 / HORIZON) ** rows
        scores += forgotten * (HORIZON * a_token - scores)
        self._lowest = float(scores[self._held].min(initial=np.inf))
