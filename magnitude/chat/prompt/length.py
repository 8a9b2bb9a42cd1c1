"""Refuses text that is far too long before it is tokenized whole."""

from typing import TYPE_CHECKING

from magnitude.errors import ContextOverflowError

if TYPE_CHECKING:
    from magnitude.checkpoint.tokenizer import Tokenizer

PIECE = 2**17


def encode_raw(text: str, tokenizer: "Tokenizer", context: int) -> list[int]:
    """A prompt that goes through no chat template."""
    refuse_far_too_long(text, tokenizer, context)
    return tokenizer.encode(text)


def refuse_far_too_long(text: str, tokenizer: "Tokenizer", context: int) -> None:
    """A tokenizer takes hundreds of bytes for each character, so long text is counted in pieces.

    Each cut can add a token to the count. The engine judges anything close to the limit exactly.
    """
    if len(text) <= PIECE:
        return
    count = sum(
        len(tokenizer.encode(text[start : start + PIECE], add_special=False))
        for start in range(0, len(text), PIECE)
    )
    if count > 2 * context:
        raise ContextOverflowError(count, context - 1)
