"""Pictures, sound and files, which no model here can read."""

from collections.abc import Sequence

from attrs import frozen

from magnitude.chat.conversation import Role
from magnitude.errors import RequestError

_INABILITIES = {
    "image": "see images",
    "audio": "hear audio",
    "video": "see video",
    "file": "see attached files",
}


@frozen
class Attachment:
    part_type: str
    """As any protocol names it, such as `input_image`."""
    path: str

    @property
    def kind(self) -> str:
        return next((kind for kind in _INABILITIES if kind in self.part_type), "file")

    @property
    def notice(self) -> str:
        """What stands in its place in a message."""
        return f"[{self.kind} omitted: this model reads only text]"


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
        reason = f"this model cannot {_INABILITIES[first.kind]}, since it reads only text"
        raise RequestError(f"{first.path}: {reason}", first.path)
