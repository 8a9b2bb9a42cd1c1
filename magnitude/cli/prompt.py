"""Prompts as people type, pass, pipe and save them."""

import codecs
import io
import os
import sys
from pathlib import Path

from magnitude.cli.pipes import has_input
from magnitude.errors import OptionError

MAX_PIPED_BYTES = 8 * 2**20


def piped() -> str:
    """`check` refuses what does not decode."""
    try:
        data = sys.stdin.buffer.read(MAX_PIPED_BYTES + 1) if sys.stdin else b""
    except OSError as error:
        raise OptionError(f"cannot read the prompt: {error.strerror or error}") from error
    return _decoded(data, "the prompt")


def with_piped(question: str) -> str:
    """Any piped text, then the question about it."""
    text = piped() if sys.stdin and has_input(sys.stdin.fileno()) else ""
    if not text.strip():
        return question
    return text.removesuffix("\n") + "\n\n" + question if question else text


def saved(path: Path) -> str:
    try:
        with open(os.path.expanduser(path), "rb") as file:
            text = _decoded(file.read(MAX_PIPED_BYTES + 1), str(path))
    except OSError as error:
        raise OptionError(f"cannot read {path}: {error.strerror or error}") from error
    check(text, str(path))
    if not text.strip():
        raise OptionError(f"{path} holds no text")
    return text


def _decoded(data: bytes, name: str) -> str:
    """The same text however an editor or shell saved it."""
    if len(data) > MAX_PIPED_BYTES:
        raise OptionError(f"{name} is larger than {MAX_PIPED_BYTES >> 20} MiB")
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        try:
            text = data.decode("utf-16")
        except UnicodeDecodeError:
            raise OptionError(f"{name} is not valid UTF-16") from None
    else:
        text = data.decode("utf-8-sig", "surrogateescape")
    if "\0" in text:
        raise OptionError(f"{name} holds NUL bytes, so it is not text: save it as UTF-8")
    return text.replace("\r\n", "\n")


def typed() -> str:
    """One line. In most locales `input` would otherwise raise on a byte that does not decode."""
    if isinstance(sys.stdin, io.TextIOWrapper) and sys.stdin.errors == "strict":
        sys.stdin.reconfigure(errors="surrogateescape")
    return input("> ")


def check(text: str, name: str = "the prompt") -> None:
    try:
        text.encode()
    except UnicodeEncodeError:
        raise OptionError(f"{name} is not valid UTF-8") from None
