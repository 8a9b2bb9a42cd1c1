"""Gathers a reply's parts into blocks: reasoning, answer text and calls, in order."""

import secrets
from abc import abstractmethod
from typing import Literal

from attrs import define, field

from magnitude.chat.conversation import Answer, CallArguments, CallStart, Part, Reasoning
from magnitude.server.generation.reply import Output, Reply
from magnitude.server.params.sampling import GenerationBody

Kind = Literal["reasoning", "answer", "call"]
Ending = Literal["stop", "stop_string", "length", "calls"]

_KINDS: dict[type, Kind] = {Reasoning: "reasoning", Answer: "answer", CallArguments: "call"}


def new_id(prefix: str) -> str:
    return prefix + secrets.token_hex(12)


@define
class Block:
    kind: Kind
    index: int
    name: str = ""
    """Of the tool called."""
    key: str = field(factory=lambda: new_id(""))
    """Protocols make their ids from this."""
    pieces: list[str] = field(factory=list)

    @property
    def text(self) -> str:
        return "".join(self.pieces)


def ending_of(output: Output, has_calls: bool) -> Ending | None:
    if output.finish_reason != "stop":
        return output.finish_reason
    if has_calls:
        return "calls"
    return "stop" if output.stop_string is None else "stop_string"


class BlockReply(Reply):
    """For the protocols that have one choice, and open and close each of its blocks."""

    def __init__(self, body: GenerationBody) -> None:
        super().__init__(body)
        self.blocks: list[Block] = []
        self.ending: Ending | None = None
        self.stop_string: str | None = None

    @abstractmethod
    def _start(self, block: Block) -> str: ...

    @abstractmethod
    def _extend(self, block: Block, text: str) -> str: ...

    @abstractmethod
    def _stop(self, block: Block) -> str: ...

    def add(self, choice: int, output: Output) -> str:
        events = "".join(map(self._add_part, output.parts))
        if output.finish_reason:
            self.ending = ending_of(output, any(block.kind == "call" for block in self.blocks))
            self.stop_string = output.stop_string if self.ending == "stop_string" else None
            events += self._stop_last()
        return events

    def _add_part(self, part: Part) -> str:
        if isinstance(part, CallStart):
            return self._begin("call", part.name)
        if not part.text or (isinstance(part, Reasoning) and not self.shows_reasoning):
            return ""
        kind = _KINDS[type(part)]
        events = "" if self.blocks and self.blocks[-1].kind == kind else self._begin(kind)
        self.blocks[-1].pieces.append(part.text)
        return events + self._extend(self.blocks[-1], part.text) if self.streamed else ""

    def _begin(self, kind: Kind, name: str = "") -> str:
        events = self._stop_last()
        self.blocks.append(Block(kind, len(self.blocks), name))
        return events + self._start(self.blocks[-1]) if self.streamed else ""

    def _stop_last(self) -> str:
        return self._stop(self.blocks[-1]) if self.blocks and self.streamed else ""
