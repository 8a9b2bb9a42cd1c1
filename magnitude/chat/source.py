"""Text that is still arriving, read as if it were all there.

Readers are generators, which yield when they need text that has not come. None can tell where one
piece ended and the next began, so a streamed reply is parsed exactly as a whole one.
"""

import re
from collections.abc import Callable, Generator, Iterator
from contextlib import contextmanager
from functools import cache
from typing import TypeVar

from magnitude.chat.syntax import SPACE, Phrase

_T = TypeVar("_T")
Reading = Generator[None, None, _T]
Sink = Callable[[str], None]


class Source:
    def __init__(self) -> None:
        self.position = 0
        self.complete = False
        self.cut_short = False
        self._text = ""
        self._dropped = 0
        self._kept: list[int] = []

    def add(self, text: str) -> None:
        needed = self._kept[0] if self._kept else self.position
        self._text = self._text[needed - self._dropped :] + text
        self._dropped = needed

    @contextmanager
    def keeping(self) -> Iterator[int]:
        """Gives the position, which may be set back to that within the block."""
        self._kept.append(self.position)
        try:
            yield self.position
        finally:
            self._kept.pop()

    def since(self, start: int) -> str:
        """What was taken after a position that is being kept."""
        return self._text[start - self._dropped : self.position - self._dropped]

    def peek(self, ahead: int = 0) -> Reading[str]:
        """One character, or none at the end."""
        while (at := self.position + ahead - self._dropped) >= len(self._text):
            if self.complete:
                return ""
            yield
        return self._text[at]

    def pop(self, count: int = 1) -> str:
        """Takes characters that were peeked at."""
        at = self.position - self._dropped
        self.position += count
        return self._text[at : at + count]

    def stream(self, stops: str, sink: Sink) -> Reading[str]:
        """Passes text on until one of the characters `stops`, which it returns and leaves."""
        while (yield from self.peek()):
            at = self.position - self._dropped
            stop = _any_character(stops).search(self._text, at)
            if text := self.pop((stop.start() if stop else len(self._text)) - at):
                sink(text)
            if stop:
                return stop[0]
        return ""

    def read(self, stops: str) -> Reading[str]:
        pieces: list[str] = []
        yield from self.stream(stops, pieces.append)
        return "".join(pieces)

    def past_space(self, ahead: int = 0) -> Reading[int]:
        while (character := (yield from self.peek(ahead))) and character in SPACE:
            ahead += 1
        return ahead

    def skip_space(self) -> Reading[str]:
        """Returns the character after it."""
        self.pop((yield from self.past_space()))
        return (yield from self.peek())

    def only_space_left(self, ahead: int = 0) -> Reading[bool]:
        return not (yield from self.peek((yield from self.past_space(ahead))))

    def shared(self, text: str, ahead: int = 0) -> Reading[int]:
        """How many characters of `text` come next."""
        for index, character in enumerate(text):
            if (yield from self.peek(ahead + index)) != character:
                return index
        return len(text)

    def sees(self, word: str, ahead: int = 0, *, or_start: bool = False) -> Reading[bool]:
        """With `or_start`, also if the text ends before the word does."""
        length = yield from self.shared(word, ahead)
        return length == len(word) or (or_start and not (yield from self.peek(ahead + length)))

    def find(
        self, phrase: Phrase, ahead: int = 0, *, or_start: bool = False
    ) -> Reading[int | None]:
        """How far ahead the phrase's last word ends, if the phrase comes next."""
        ahead += yield from self.shared(phrase.lead, ahead)
        for index, word in enumerate(phrase.words):
            if index:
                ahead = yield from self.past_space(ahead)
            if not (yield from self.sees(word, ahead, or_start=or_start)):
                return None
            ahead += yield from self.shared(word, ahead)
        return ahead

    def take(self, phrase: Phrase, *, after_space: bool = False) -> Reading[bool]:
        """Takes the phrase and its framing, or nothing."""
        end = yield from self.find(phrase, (yield from self.past_space()) if after_space else 0)
        if end is not None:
            self.pop(end + (yield from self.shared(phrase.trail, end)))
        return end is not None

    def take_any_of(self, phrase: Phrase) -> Reading[None]:
        """Takes whichever words of a closing phrase the model did write, however often."""
        for word in phrase.words:
            while not (yield from self.only_space_left()):
                ahead = yield from self.past_space()
                if not (yield from self.sees(word, ahead, or_start=True)):
                    break
                self.pop(ahead + (yield from self.shared(word, ahead)))


@cache
def _any_character(characters: str) -> re.Pattern[str]:
    return re.compile(f"[{re.escape(characters)}]" if characters else "(?!)")
