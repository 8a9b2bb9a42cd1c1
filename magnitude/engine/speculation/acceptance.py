"""Acceptance rates: how often a drafter's tokens are kept.

The target's token does not depend on the draft, so a draft can be scored against the output whether
or not it was verified. Learning therefore costs no steps.
"""

import math
from collections.abc import Sequence

from magnitude.interfaces.drafter import Guess

_MEMORY = 0.98
_PRIOR_WEIGHT = 3
_UNSTATED_CHANCE = 0.6
_LEVELS_A_DOUBLING = 2
_SUREST = 0.999


class _Rate:
    def __init__(self, prior: float) -> None:
        self._right, self._seen = prior * _PRIOR_WEIGHT, float(_PRIOR_WEIGHT)
        self.value = prior

    def add(self, right: bool) -> None:
        self._right = self._right * _MEMORY + right
        self._seen = self._seen * _MEMORY + 1
        self.value = self._right / self._seen


class Acceptance:
    """One drafter's record, by its stated confidence and by place in the draft."""

    def __init__(self) -> None:
        self._by_level: dict[int, _Rate] = {}
        self._by_place: list[_Rate] = []

    def usual(self, count: int) -> list[float]:
        """The `Proposal.chances` to expect of a draft that is not made yet."""
        return _running_product(self._places(count))

    def proposal(self, guess: Guess) -> "Proposal":
        places = self._places(len(guess.tokens))
        if guess.confidence is None:
            return Proposal(guess.tokens, places, ())
        return Proposal(guess.tokens, [self._level(each) for each in guess.confidence], places)

    def _places(self, count: int) -> list[_Rate]:
        self._by_place += [_Rate(_UNSTATED_CHANCE) for _ in range(count - len(self._by_place))]
        return self._by_place[:count]

    def _level(self, confidence: float) -> _Rate:
        stated = min(confidence, _SUREST) if confidence > 1 - _SUREST else 1 - _SUREST  # or NaN
        level = round(_LEVELS_A_DOUBLING * math.log2(stated / (1 - stated)))
        if level not in self._by_level:
            self._by_level[level] = _Rate(stated)
        return self._by_level[level]


class Proposal:
    """A drafter's tokens, which are scored against the output as it comes."""

    def __init__(
        self, tokens: Sequence[int], rates: Sequence[_Rate], also: Sequence[_Rate]
    ) -> None:
        self.tokens = tokens
        self.chances = _running_product(rates)
        """The probability that each token will be accepted."""
        self._rates = rates, also
        self._scored = 0

    def score(self, token: int) -> bool:
        """Compare with the next token of the output. Returns whether more is left to score."""
        right = token == self.tokens[self._scored]
        for rates in filter(None, self._rates):
            rates[self._scored].add(right)
        self._scored += 1
        return right and self._scored < len(self.tokens)


def _running_product(rates: Sequence[_Rate]) -> list[float]:
    chances, chance = [], 1.0
    for rate in rates:
        chance *= rate.value
        chances.append(chance)
    return chances
