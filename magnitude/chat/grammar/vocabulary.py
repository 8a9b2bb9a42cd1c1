"""A model's tokenizer as llguidance wants it."""

from collections.abc import Collection, Mapping
from typing import TYPE_CHECKING

from llguidance import LLTokenizer, TokenizerWrapper

from magnitude.chat.syntax import spelled_length
from magnitude.errors import RequestError

if TYPE_CHECKING:
    from magnitude.checkpoint.tokenizer import Tokenizer

# A marker has no UTF-8, so in a grammar it is characters of the last plane, as many as its spelling
# has. No other token may spell one of those, and only they start with this byte.
# A control character after it keeps a marker out of JSON's strings.
_IN_GRAMMAR = {
    code: chr(0x100000 + code) + ("\U00100000" * (length - 1) if length else "\x01")
    for code in range(0xD800, 0xE000)
    for length in [spelled_length(chr(code))]
}
_LAST_PLANE = 0xF4


def for_grammar(marked: str) -> str:
    return marked.translate(_IN_GRAMMAR)


def guidance_tokenizer(
    tokenizer: "Tokenizer", stops: Collection[int], markers: Mapping[int, str]
) -> LLTokenizer:
    vocabulary = _Vocabulary(tokenizer, stops, markers)
    return LLTokenizer(TokenizerWrapper(vocabulary), eos_token=vocabulary.ends)


class _Vocabulary:
    bos_token_id = None

    def __init__(
        self, tokenizer: "Tokenizer", stops: Collection[int], markers: Mapping[int, str]
    ) -> None:
        self.ends = sorted(token for token in stops if token < tokenizer.size)
        if not self.ends:
            raise RequestError("the model has no token that ends a reply, so none can be enforced")
        self.eos_token_id = self.ends[0]
        self.tokens = [tokenizer.token_bytes(token) for token in range(tokenizer.size)]
        self.special_token_ids = [
            token
            for token, data in enumerate(self.tokens)
            if token in stops
            or (token not in markers and (tokenizer.is_special(token) or _LAST_PLANE in data))
        ]
        for token, marker in markers.items():
            self.tokens[token] = for_grammar(marker).encode()

    def __call__(self, data: bytes) -> list[int]:
        """llguidance would ask for the tokens of text that a grammar forces, but none does."""
        return []
