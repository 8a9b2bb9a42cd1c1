"""Decides which experts a GPU caches, and which of a step's misses it uploads."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence

import numpy as np
from attrs import frozen
from numpy.typing import NDArray

HORIZON = 64
"""An expert's score counts its uses, over about this many tokens."""
_MEMORY = 0.95
"""How slowly the slope of use on score is forgotten, with each step."""
_DIVIDING = 2
"""What dividing a decoding step's misses must gain, in latencies of an upload."""


@frozen
class Costs:
    """The seconds that serving misses takes, in one layer of a step."""

    upload_latency: float
    upload: float
    """For each expert."""
    compute_latency: float
    compute: float
    further_token: float = 0
    """For each token of an expert on the CPU, after its first."""

    def divide(self, tokens: Sequence[int], savings: Iterable[float]) -> tuple[int, float]:
        """How many of the first misses to upload, while the CPU computes the others, and the
        seconds that this gains. Each has so many tokens, and its upload saves so much later."""
        seconds = [self.compute + self.further_token * (count - 1) for count in tokens]
        alone = least = computing = self.compute_latency + sum(seconds)
        uploading, saved, uploads = self.upload_latency, 0.0, 0
        for count, saving in enumerate(savings, 1):
            uploading, saved = uploading + self.upload, saved + saving
            computing = computing - seconds[count - 1] if count < len(tokens) else 0
            if (cost := max(uploading, computing) - saved) < least:
                least, uploads = cost, count
        return uploads, alone - least

    def most_undivided(self, limit: int) -> int:
        """Up to so many misses, the CPU starts on all at once. Dividing them first delays it,
        and uploads start later within a step than they do when timed alone."""
        for count in range(1, limit + 1):
            if self.divide([1] * count, [0] * count)[1] > _DIVIDING * self.upload_latency:
                return count - 1
        return limit


class CachePolicy:
    """Each layer's slots, which are always full, and how much each expert has been used of late."""

    def __init__(self, counts: Sequence[int], slots: int) -> None:
        shape = len(counts), max(counts)
        self.slot_of = [{e: e for e in range(min(slots, count))} for count in counts]
        self.scores = np.zeros(shape)
        self.cached = np.arange(shape[1]) < np.minimum(counts, slots)[:, None]
        self.uses = np.zeros(shape, np.int64)
        """Each expert's tokens in the current step."""
        self._rows = np.zeros((len(counts), 1))
        self._covariance = self._variance = 0.0
        self._later_uses = np.zeros(shape)
        """How many more uses to expect of each expert than of the one that it would evict."""
        self.wanted: dict[int, set[int]] = {}
        """By layer, the experts whose upload will pay for itself."""

    def observe(self, layer: int, chosen: NDArray[np.int32], rows: int) -> None:
        self.uses[layer], self._rows[layer] = np.bincount(chosen, None, self.uses.shape[1]), rows

    def missing(self, layer: int) -> list[int]:
        found: list[int] = np.flatnonzero(self.uses[layer] * ~self.cached[layer]).tolist()
        return found

    def divide(self, layer: int, missing: Sequence[int], costs: Costs) -> list[int]:
        """The misses to upload. The layer should end soonest, less what a better cache saves."""
        uses, later = self.uses[layer].item, self._later_uses[layer].item
        order = sorted(missing, key=lambda expert: (uses(expert), later(expert)), reverse=True)
        savings = (costs.compute * later(expert) for expert in order)
        return order[: costs.divide([*map(uses, order)], savings)[0]]

    def admit(self, layer: int, uploads: Collection[int]) -> None:
        """Gives each the slot of an expert that scores less, and that this step does not use."""
        scores, cached, slot_of = self.scores[layer], self.cached[layer], self.slot_of[layer]
        unused = np.flatnonzero(cached & (self.uses[layer] == 0))
        best = sorted(uploads, key=scores.item, reverse=True)
        for expert, evicted in zip(best, unused[scores[unused].argsort()].tolist(), strict=False):
            if scores[expert] + 1 > scores[evicted]:
                slot_of[expert] = slot_of.pop(evicted)
                cached[expert], cached[evicted] = True, False

    def learn(self, break_even: NDArray[np.float64]) -> None:
        """Ends a step. `break_even` is the hits that pay for an upload, in each layer.

        The slope of use on score says how well scores foretell. If routing is even it is 0: one
        expert is then as good to cache as another, and no upload pays for itself.
        """
        scores, a_token = self.scores, self.uses / np.maximum(self._rows, 1)
        centred = (scores - scores.mean(1, keepdims=True)) * (self._rows > 0)
        self._covariance = _MEMORY * self._covariance + float((centred * a_token).sum())
        self._variance = _MEMORY * self._variance + float((centred * centred).sum())
        trust = min(max(HORIZON * self._covariance / (self._variance or np.inf), 0), 1)
        # A prompt counts for no more than the horizon.
        scores += (1 - (1 - 1 / HORIZON) ** self._rows) * (HORIZON * a_token - scores)
        lowest = np.where(self.cached, scores, np.inf).min(1, keepdims=True)
        self._later_uses = trust * np.maximum(scores + 1 - lowest, 0)
        self.wanted = defaultdict(set)
        for layer, expert in np.argwhere((self._later_uses > break_even[:, None]) & ~self.cached):
            self.wanted[int(layer)].add(int(expert))
        self.uses[:], self._rows[:] = 0, 0
