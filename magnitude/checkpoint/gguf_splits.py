"""How byte-level vocabularies split text before merging. GGUF stores only a name for this."""

from attrs import frozen


@frozen
class Splitting:
    patterns: tuple[str, ...]
    """Applied in turn. Matches and the text between them all become pieces."""
    whole_words: bool = False
    """A piece that is in the vocabulary skips merging."""
    adds_bos: bool = False
    """For files that do not say."""
    nfc: bool = False
    """Whether the original tokenizer composes accents, which files seldom record."""


_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_MARKS = r" ?[^\s\p{L}\p{N}]+"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_CASED_WORD = f"{_LEAD}{_UPPER}*{_LOWER}+|{_LEAD}{_UPPER}+{_LOWER}*"


def _any_of(*branches: str) -> tuple[str]:
    return ("|".join(branches),)


def _words(digits: str) -> tuple[str]:
    return _any_of(_CONTRACTION, _LEAD + r"\p{L}+", digits, _MARKS + r"[\r\n]*", _SPACES)


_BY_NAMES = {
    ("default",): Splitting((r"[\p{P}$+<=>^~|]+", _GPT2, r"\p{N}+", "[0-9]{3}")),
    ("gpt-2",): Splitting((_GPT2,)),
    ("smollm",): Splitting((r"\p{N}", _GPT2)),
    ("llama-bpe", "llama3", "llama-v3"): Splitting(
        _words(r"\p{N}{1,3}"), whole_words=True, adds_bos=True
    ),
    ("qwen2", "deepseek-r1-qwen"): Splitting(_words(r"\p{N}"), nfc=True),
    ("tekken", "pixtral"): Splitting(
        _any_of(_CASED_WORD, r"\p{N}", _MARKS + r"[\r\n/]*", _SPACES),
        whole_words=True,
        adds_bos=True,
    ),
}
SPLITTINGS = {name: splitting for names, splitting in _BY_NAMES.items() for name in names}
"""Keyed by `tokenizer.ggml.pre`."""
