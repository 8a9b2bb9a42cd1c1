"""Text that is still arriving, read as if it were all there.

Readers are generators, which yield when they need text that has not come. None can tell where one
piece ended and the next began, so a streamed reply is parsed exactly as a whole one.
"""

import re
from collections.abc import Callable, Generator
from functools import cache
from typing import TypeVar

from magnitude.chat.syntax import SPACE, Phrase
from magnitude.interfaces.architecture import ANY

_T = TypeVar("_T")
Reading = Generator[None, None, _T]
Sink = Callable[[str], None]

MAX_NAME = 256
"""The most characters of a tool's name, a key or an id that are looked ahead for."""


class Source:
    def __init__(self) -> None:
        self.position = 0
        """The next character to read. It may be set back, to read again."""
        self.complete = False
        self.cut_short = False
        self.stopped = False
        """Whether it was a stop string that cut it short."""
        self.text = ""

    def add(self, text: str) -> None:
        # A string with one reference grows in place, so a long reply is not copied for each token.
        whole, self.text = self.text, ""
        whole += text
        self.text = whole

    def since(self, start: int) -> str:
        return self.text[start : self.position]

    def peek(self, ahead: int = 0) -> Reading[str]:
        """One character, or none at the end."""
        while (at := self.position + ahead) >= len(self.text):
            if self.complete:
                return ""
            yield
        return self.text[at]

    def pop(self, count: int = 1) -> str:
        """Takes characters that were peeked at."""
        at = self.position
        self.position += count
        return self.text[at : at + count]

    def stream(self, stops: str, sink: Sink) -> Reading[str]:
        """Passes text on until one of the characters `stops`, which it returns and leaves."""
        while (yield from self.peek()):
            at = self.position
            stop = _any_character(stops).search(self.text, at)
            if text := self.pop((stop.start() if stop else len(self.text)) - at):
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

    def past_name(self, ahead: int, stops: str = "", more: str = "") -> Reading[int]:
        """How far ahead a name ends. It has letters, digits, `_.-` and the characters `more`."""
        limit = ahead + MAX_NAME
        while ahead < limit and (character := (yield from self.peek(ahead))):
            if character in stops or not (character.isalnum() or character in "_.-" + more):
                break
            ahead += 1
        return ahead

    def sees(self, word: str, ahead: int = 0, *, or_start: bool = False) -> Reading[bool]:
        """Whether the word comes next. With `or_start`, the text may end before the word does."""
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
            if word == ANY:
                ahead = yield from self.past_name(ahead)
            elif (yield from self.sees(word, ahead, or_start=or_start)):
                ahead += yield from self.shared(word, ahead)
            else:
                return None
        return ahead

    def take(self, phrase: Phrase, *, after_space: bool = False) -> Reading[bool]:
        """Takes the phrase and its framing, or nothing."""
        end = yield from self.find(phrase, (yield from self.past_space()) if after_space else 0)
        if end is not None:
            self.pop(end + (yield from self.shared(phrase.trail, end)))
        return end is not None

    def past_any_of(self, phrase: Phrase, ahead: int = 0) -> Reading[tuple[int, bool]]:
        """How far ahead those words of a closing phrase end that the model did write, however
        often, and whether its last word is among them."""
        if (end := (yield from self.find(phrase, (yield from self.past_space(ahead))))) is not None:
            return (end if phrase.words else ahead), True
        seen = False
        for word in phrase.words:
            seen = False
            # Plain words are left alone, since the text that follows may start with one.
            while not word[-1].isalnum() and not (yield from self.only_space_left(ahead)):
                start = yield from self.past_space(ahead)
                if not (yield from self.sees(word, start, or_start=True)):
                    break
                length = yield from self.shared(word, start)
                ahead, seen = start + length, length == len(word) or not self.cut_short
        return ahead, seen


@cache
def _any_character(characters: str) -> re.Pattern[str]:
    return re.compile(f"[{re.escape(characters)}]" if characters else "(?!)")
