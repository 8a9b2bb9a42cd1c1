"""Guesses that text goes on as it did where its last tokens stood before: in the same request, or
in the output of an earlier one (after Oliaro et al., "SuffixDecoding").

There is no suffix tree. Comparing one number a token finds the places in a few microseconds for
each 10,000 tokens, whereas building a tree would delay every request with a long, cached prompt.
"""

from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
from numpy.typing import NDArray

from magnitude.api import Guess, Guesser

LONGEST_MATCH = 32
MOST_PLACES = 48
"""How many of the latest places where the longest match might be are compared in full."""
REMEMBERED_TOKENS = 1 << 16
_EVEN_ODDS_MATCH = 3.5
_GAP = -1
"""The token that stands between texts, and before the first."""
_BACKWARDS = np.arange(LONGEST_MATCH)


def start() -> Callable[[], Guesser]:
    return partial(_Guesser, _Text())


class _Text:
    def __init__(self) -> None:
        self.size = LONGEST_MATCH
        self.tokens = np.full(4 * LONGEST_MATCH, _GAP, np.int32)
        self.pairs = np.zeros_like(self.tokens)
        """A hash of each token and the one before it."""

    def extend(self, tokens: Sequence[int] | NDArray[np.int32]) -> None:
        start, end = self.size, self.size + len(tokens)
        if end > len(self.tokens):
            self.tokens, self.pairs = (np.resize(a, 2 * end) for a in (self.tokens, self.pairs))
        self.tokens[start:end] = tokens
        self.pairs[start:end] = (self.tokens[start - 1 : end - 1] << 15) ^ self.tokens[start:end]
        self.size = end

    def keep_last(self, count: int) -> None:
        kept = self.tokens[max(LONGEST_MATCH, self.size - count) : self.size].copy()
        self.size = LONGEST_MATCH
        self.extend(kept)

    def matches(self, ending: NDArray[np.int32], pair: np.int32) -> tuple[int, list[int]]:
        """The most of `ending`, newest token first, that stands before a token of this text, and
        the places of those tokens."""
        ends = np.flatnonzero(self.pairs[: self.size - 1] == pair)
        ends = ends[ends >= LONGEST_MATCH] if len(ends) and ends[0] < LONGEST_MATCH else ends
        if not len(ends):
            return 0, []
        for back in range(2, LONGEST_MATCH):
            if len(ends) <= MOST_PLACES:
                break
            longer = ends[self.tokens[ends - back] == ending[back]]
            if not len(longer):
                break
            ends = longer
        ends = ends[-MOST_PLACES:]
        same = self.tokens[ends[:, None] - _BACKWARDS] == ending
        lengths = np.logical_and.accumulate(same, axis=1).sum(1)
        longest = int(lengths.max())
        return longest, (ends[lengths == longest] + 1).tolist()

    def following(self, place: int, limit: int) -> list[int]:
        tokens: list[int] = self.tokens[place : min(place + limit, self.size)].tolist()
        return tokens


class _Guesser:
    def __init__(self, earlier: _Text) -> None:
        self._earlier = earlier
        self._own = _Text()
        self._output_from = 0

    def extend(self, tokens: Sequence[int]) -> None:
        self._own.extend(tokens)
        self._output_from = self._output_from or self._own.size

    def guess(self, limit: int) -> Guess:
        own, earlier = self._own, self._earlier
        ending, pair = (
            own.tokens[own.size - LONGEST_MATCH : own.size][::-1],
            own.pairs[own.size - 1],
        )
        length, places = own.matches(ending, pair)
        # A match that runs into the present is a repetition, which goes on from its own start.
        options = [(own.following(place, limit) * limit)[:limit] for place in places]
        if length < LONGEST_MATCH:
            longer, places = earlier.matches(ending, pair)
            if longer > length:
                length, options = longer, [earlier.following(place, limit) for place in places]
        return _vote(options, length) if length >= 2 else Guess(())

    def close(self) -> None:
        own, earlier = self._own, self._earlier
        if own.size > self._output_from > 0:
            earlier.extend(own.tokens[self._output_from : own.size])
            earlier.extend([_GAP])
            if earlier.size > REMEMBERED_TOKENS:
                earlier.keep_last(REMEMBERED_TOKENS * 3 // 4)


def _vote(options: list[list[int]], matched: int) -> Guess:
    """Follow the commonest continuation, and of equally common ones, the latest."""
    tokens: list[int] = []
    confidence: list[float] = []
    while options := [option for option in options if len(option) > len(tokens)]:
        at = len(tokens)
        token, votes = options[0][at], 1
        if len(options) > 1:
            token, votes = Counter(option[at] for option in reversed(options)).most_common(1)[0]
        if token == _GAP:
            break
        length = min(matched + at, LONGEST_MATCH)
        confidence.append(length / (length + _EVEN_ODDS_MATCH) * votes / len(options))
        tokens.append(token)
        options = [option for option in options if option[at] == token]
    return Guess(tokens, confidence)
