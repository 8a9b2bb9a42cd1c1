"""Turns tokens into text as they arrive."""

import codecs
from collections.abc import Container, Sequence
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from magnitude.checkpoint.tokenizer import Tokenizer


class TextStream:
    """Holds back only an incomplete character, and text that could still become a stop string.

    The joined pieces depend on the bytes alone, not on where the tokens divide them.
    """

    def __init__(
        self,
        tokenizer: "Tokenizer",
        stop: Sequence[str],
        continues_text: bool,
        markers: Container[int] = (),
    ) -> None:
        self.stop_string: str | None = None
        """The one that appeared. Neither it nor anything after it is returned."""
        self._markers = markers
        self._tokenizer = tokenizer
        self._stop = stop
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._strip_space = tokenizer.strips_leading_space and not continues_text
        self._held = ""

    @property
    def stopped(self) -> bool:
        return self.stop_string is not None

    def push(self, token: int) -> str:
        if self.stopped:
            return ""
        data = self._tokenizer.token_bytes(token)
        if self._tokenizer.is_special(token) and token not in self._markers:
            # It adds no text, but callers do name such tokens as stop strings.
            if (spelling := data.decode(errors="replace")) not in self._stop:
                return ""
            text = self.flush()
            self.stop_string = self.stop_string or spelling
            return text
        if self._strip_space and data:
            self._strip_space = False
            data = data.removeprefix(b" ")
        text = self._decoder.decode(data)
        return self._release(text) if self._stop else text

    def flush(self) -> str:
        """What is still held when the output ends."""
        if self.stopped:
            return ""
        text = self._release(self._decoder.decode(b"", final=True))
        text, self._held = text + self._held, ""
        return text

    def _release(self, new: str) -> str:
        text = self._held + new
        matches = [(at + len(stop), at) for stop in self._stop if (at := text.find(stop)) >= 0]
        if matches:
            # The first to end is the one that a stream of single characters would have met.
            end, start = min(matches)
            self.stop_string, self._held = text[start:end], ""
            return text[:start]
        safe = min((_partial_match(text, stop) for stop in self._stop), default=len(text))
        self._held = text[safe:]
        return text[:safe]


def _partial_match(text: str, stop: str) -> int:
    """Where the longest ending of `text` that begins `stop` starts; `len(text)` if none does."""
    at = text.find(stop[0], max(0, len(text) - len(stop) + 1))
    while at >= 0 and not stop.startswith(text[at:]):
        at = text.find(stop[0], at + 1)
    return at if at >= 0 else len(text)
