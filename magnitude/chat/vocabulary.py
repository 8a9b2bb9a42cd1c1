"""A model's tokenizer as llguidance wants it."""

from collections.abc import Collection
from typing import TYPE_CHECKING

from llguidance import LLTokenizer, TokenizerWrapper

from magnitude.errors import RequestError

if TYPE_CHECKING:
    from magnitude.checkpoint.tokenizer import Tokenizer


def guidance_tokenizer(
    tokenizer: "Tokenizer", stops: Collection[int], markers: Collection[int]
) -> LLTokenizer:
    vocabulary = _Vocabulary(tokenizer, stops, markers)
    return LLTokenizer(TokenizerWrapper(vocabulary), eos_token=vocabulary.ends)


class _Vocabulary:
    """Markers are plain text, as they are to the parser."""

    bos_token_id = None

    def __init__(
        self, tokenizer: "Tokenizer", stops: Collection[int], markers: Collection[int]
    ) -> None:
        self._tokenizer = tokenizer
        self.ends = sorted(token for token in stops if token < tokenizer.size)
        if not self.ends:
            raise RequestError("the model has no token that ends a reply, so none can be enforced")
        self.eos_token_id = self.ends[0]
        self.tokens = [tokenizer.token_bytes(token) for token in range(tokenizer.size)]
        self.special_token_ids = [
            token
            for token in range(tokenizer.size)
            if token in stops or (tokenizer.is_special(token) and token not in markers)
        ]
        self._special = frozenset(self.special_token_ids)
        self._single = {
            data[0]: token
            for token, data in enumerate(self.tokens)
            if len(data) == 1 and token not in self._special
        }

    def __call__(self, data: bytes) -> list[int]:
        """Tokens for text that the grammar forces. They must spell exactly that."""
        text = data.decode(errors="replace")
        # Some tokenizers put a space before a text, so one is also tried after a line break.
        for before, parse_special in (("", True), ("\n", True), ("", False)):
            tokens = self._tokenizer.encode(
                before + text, add_special=False, parse_special=parse_special
            )
            for start in range(3 if before else 1):
                spelled = b"".join(self.tokens[token] for token in tokens[start:])
                if spelled == data and self._special.isdisjoint(tokens[start:]):
                    return tokens[start:]
        return [self._single[byte] for byte in data if byte in self._single]
