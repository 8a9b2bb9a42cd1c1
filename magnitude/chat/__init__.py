"""Turns a conversation into the tokens that a model was trained to answer, and reads its reply."""

from magnitude.chat.format import ChatFormat, Prompt

__all__ = ["ChatFormat", "Prompt"]
