"""Turns a conversation into the tokens that a model was trained to answer."""

from magnitude.chat.format import ChatFormat

__all__ = ["ChatFormat"]
