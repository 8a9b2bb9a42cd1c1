"""The parts of a message: text, and pictures, sound and files, which no model here can read."""

from collections.abc import Sequence
from typing import Protocol

from attrs import frozen
from pydantic import Field

from magnitude.chat.conversation import Role
from magnitude.errors import RequestError
from magnitude.utils.validation import Payload

_INABILITIES = {
    "image": "see images",
    "audio": "hear audio",
    "video": "see video",
    "file": "see attached files",
}


class ContentPart(Protocol):
    @property
    def text(self) -> str:
        """What the model reads in the part's place."""


class TextPart(Payload, types="text input_text output_text"):
    text: str


class RefusalPart(Payload, types="refusal"):
    text: str = Field(alias="refusal")


class AttachedPart(Payload):
    """A part of any type that its protocol's reader does not know."""

    type: str

    @property
    def kind(self) -> str:
        return next((kind for kind in _INABILITIES if kind in self.type), "file")

    @property
    def text(self) -> str:
        return f"[{self.kind} omitted: this model reads only text]"


@frozen
class Attachment:
    part: AttachedPart
    path: str
    """Where the part is in the request."""


def text_of(content: str | Sequence[ContentPart], separator: str = "") -> str:
    return content if isinstance(content, str) else separator.join([p.text for p in content])


def attachments_of(content: str | Sequence[ContentPart], path: str) -> list[Attachment]:
    parts = () if isinstance(content, str) else enumerate(content)
    return [Attachment(p, f"{path}[{n}]") for n, p in parts if isinstance(p, AttachedPart)]


def refuse_unseen(turns: Sequence[tuple[Role, Sequence[Attachment]]], continues: bool) -> None:
    """Refuses what a person has just attached, since a model would invent what it shows.

    Anything else stays a notice. Agents replay their history, so refusing that would fail every
    later turn, and nobody is there to take a picture out of a tool's result.
    """
    spoken = [turn for turn in turns if turn[0] != "system"]
    while continues and spoken and spoken[-1][0] == "assistant":
        spoken.pop()
    if not spoken or spoken[-1][0] != "user" or not spoken[-1][1]:
        return
    # Where a result can hold only text, agents put its pictures in user messages just after it.
    before = (role for role, attached in reversed(spoken) if role != "user" or not attached)
    if next(before, None) != "tool":
        first = spoken[-1][1][0]
        reason = f"this model cannot {_INABILITIES[first.part.kind]}, since it reads only text"
        raise RequestError(f"{first.path}: {reason}", first.path)
