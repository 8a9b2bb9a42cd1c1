"""Keeps message text that spells a control token from becoming that token.

Such text is swapped for a placeholder while the template runs, so every control token in the
rendered prompt is the template's own. Then it is put back and tokenized as ordinary text.
"""

import re
import secrets
from collections.abc import Collection
from itertools import groupby
from os.path import commonprefix
from typing import TYPE_CHECKING

Message = dict[str, str]

if TYPE_CHECKING:
    from magnitude.checkpoint.tokenizer import Tokenizer

_TAG = re.compile(r"</?[^<>\s]{1,64}>")
_INDEX_DIGITS = 7
_MAX_BRANCHINGS = 16


class ControlTokens:
    """The tokenizer's special tokens, and tags like `</think>` that the template writes as one."""

    def __init__(self, tokenizer: "Tokenizer", template: str) -> None:
        self._tokenizer = tokenizer
        special = {
            tokenizer.token_bytes(token).decode(errors="replace")
            for token in range(tokenizer.size)
            if tokenizer.is_special(token)
        } - {""}
        self._tags = {
            token: tag
            for tag in set(_TAG.findall(template)) - special
            if (token := tokenizer.token_id(tag)) is not None
        }
        spellings = sorted({*special, *self._tags.values()})
        self._special = re.compile(_any_of(special))
        self._control = re.compile(f"({_any_of(spellings)})")
        # Digits survive whatever a template does to text: trimming, changing case, JSON.
        mark = f"9{secrets.randbelow(10**20):020d}"
        self._placeholder = re.compile(f"{mark}[0-9]{{{_INDEX_DIGITS}}}")
        self._placeholders = {
            spelling: f"{mark}{index:0{_INDEX_DIGITS}d}" for index, spelling in enumerate(spellings)
        }
        self._spellings = {hidden: spelling for spelling, hidden in self._placeholders.items()}

    def hide(self, message: Message) -> Message:
        # Tags in the model's own replies are real: templates look for them to drop old reasoning.
        pattern = self._special if message["role"] == "assistant" else self._control
        return {
            key: pattern.sub(lambda match: self._placeholders[match[0]], text)
            for key, text in message.items()
        }

    def reveal(self, text: str) -> str:
        return self._placeholder.sub(lambda match: self._spellings.get(match[0], match[0]), text)

    def encode(self, rendered: str) -> list[int]:
        """The template decides where a BOS goes, so the tokenizer adds none."""
        if not self._placeholder.search(rendered):
            return self._tokenizer.encode(rendered, add_special=False)
        tokens: list[int] = []
        pieces = self._control.split(rendered)
        for quotes, run in groupby(pieces, lambda piece: bool(self._placeholder.search(piece))):
            text = "".join(run)
            if quotes:
                tokens += self._encode_quoting(self.reveal(text))
            else:
                tokens += self._tokenizer.encode(text, add_special=False)
        return tokens

    def _encode_quoting(self, text: str) -> list[int]:
        tokens: list[int] = []
        for token in self._encode_plain(text):
            # A tokenizer always matches a tag that is not special, unless it is cut in two.
            if tag := self._tags.get(token):
                tokens += self._encode_plain(tag[0]) + self._encode_plain(tag[1:])
            else:
                tokens.append(token)
        return tokens

    def _encode_plain(self, text: str) -> list[int]:
        return self._tokenizer.encode(text, add_special=False, parse_special=False)


def _any_of(words: Collection[str], branchings: int = _MAX_BRANCHINGS) -> str:
    """A pattern for the longest of `words`, shaped as a trie: there can be thousands of them."""
    if not words:
        return "(?!)"
    if len(words) == 1 or not branchings:
        return "|".join(map(re.escape, sorted(words, key=len, reverse=True)))
    prefix = commonprefix(list(words))  # noqa: RUF071 (these are not paths)
    tails = sorted((word[len(prefix) :] for word in words), reverse=True)
    branches = (
        _any_of(list(group), branchings - 1) for _, group in groupby(tails, lambda t: t[:1])
    )
    return f"{re.escape(prefix)}(?:{'|'.join(branches)})"
