"""Turns tokens into text as they arrive."""

import codecs
from collections.abc import Sequence
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from magnitude.checkpoint.tokenizer import Tokenizer


class Detokenizer:
    """Holds back only an incomplete character. Special tokens have no text."""

    def __init__(self, tokenizer: "Tokenizer", continues_text: bool = True) -> None:
        """A text that starts here loses the space that some tokenizers put before a first word."""
        self._tokenizer = tokenizer
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._strip_space = tokenizer.strips_leading_space and not continues_text

    @property
    def pending(self) -> bytes:
        """The start of a character whose end has not come."""
        return self._decoder.getstate()[0]

    def push(self, token: int) -> str:
        if self._tokenizer.is_special(token):
            return ""
        data = self._tokenizer.token_bytes(token)
        if self._strip_space and data:
            self._strip_space = False
            data = data.removeprefix(b" ")
        return self._decoder.decode(data)

    def flush(self) -> str:
        return self._decoder.decode(b"", final=True)


class StopStrings:
    """Holds back text that could still become a stop string, however the text is cut."""

    def __init__(self, stop: Sequence[str]) -> None:
        self.found: str | None = None
        """The stop string that appeared. Neither it nor anything after it is released."""
        self.held = ""
        self._stop = stop

    def release(self, new: str, last: bool = False) -> str:
        if self.found is not None:
            return ""
        text = self.held + new
        matches = [(at + len(stop), at) for stop in self._stop if (at := text.find(stop)) >= 0]
        if matches:
            # The first to end is the one that a stream of single characters would have met.
            end, start = min(matches)
            self.found, self.held = text[start:end], ""
            return text[:start]
        starts = () if last else (_partial_match(text, stop) for stop in self._stop)
        safe = min(starts, default=len(text))
        self.held = text[safe:]
        return text[:safe]


class TextStream:
    """A completion's text, up to its first stop string."""

    def __init__(self, tokenizer: "Tokenizer", stop: Sequence[str]) -> None:
        self._tokenizer = tokenizer
        self._stop = stop
        self._text = Detokenizer(tokenizer)
        self._strings = StopStrings(stop)

    @property
    def stop_string(self) -> str | None:
        return self._strings.found

    def push(self, token: int) -> str:
        # A special token adds no text, but callers do name such tokens as stop strings.
        special = self._tokenizer.token_bytes(token) if self._tokenizer.is_special(token) else b""
        if (spelling := special.decode(errors="replace")) in self._stop:
            text = self.flush()
            self._strings.found = self._strings.found or spelling
            return text
        return self._strings.release(self._text.push(token))

    def flush(self) -> str:
        """What is still held when the output ends."""
        return self._strings.release(self._text.flush(), last=True)


def _partial_match(text: str, stop: str) -> int:
    """Where the longest ending of `text` that begins `stop` starts; `len(text)` if none does."""
    at = text.find(stop[0], max(0, len(text) - len(stop) + 1))
    while at >= 0 and not stop.startswith(text[at:]):
        at = text.find(stop[0], at + 1)
    return at if at >= 0 else len(text)
