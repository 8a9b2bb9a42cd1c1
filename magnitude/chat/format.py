"""Messages in, prompt tokens out."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from attrs import frozen

from magnitude.chat.control import ControlTokens
from magnitude.chat.conversation import Answer, Conversation, Part
from magnitude.chat.length import refuse_far_too_long
from magnitude.chat.messages import read_messages
from magnitude.chat.template import ChatTemplate
from magnitude.engine.request import Constraint
from magnitude.errors import RequestError
from magnitude.model import LoadedModel


class ReplyParser:
    reasoning = False

    def feed(self, text: str) -> list[Part]:
        return [Answer(text)] if text else []

    def finish(self, cut_short: bool) -> list[Part]:
        return []


@frozen
class Prompt:
    tokens: Sequence[int]
    boundaries: Sequence[int] = ()
    markers: frozenset[int] = frozenset()
    constraint: Callable[[], Constraint] | None = None

    def parser(self) -> ReplyParser:
        return ReplyParser()


class ChatFormat:
    """One model's way of writing a conversation. Keep it: only its first use is slow."""

    def __init__(self, model: LoadedModel) -> None:
        self._model = model
        self._template = ChatTemplate(model.chat_template) if model.chat_template else None
        self._control: ControlTokens | None = None

    def encode(self, messages: Sequence[Mapping[str, Any]]) -> list[int]:
        return self._encode(Conversation(messages=read_messages(messages)))

    def prepare(self, conversation: Conversation) -> Prompt:
        return Prompt(self._encode(conversation))

    def count(self, conversation: Conversation) -> int:
        return len(self._encode(conversation))

    def _encode(self, conversation: Conversation) -> list[int]:
        """The prompt for the assistant's next turn. Safe to call from several threads."""
        model, tokenizer = self._model, self._model.tokenizer
        if tokenizer is None:
            raise RequestError(f"{model.name} has no tokenizer: use completions, with token ids")
        if self._template is None:
            raise RequestError(
                f"{model.name} has no chat template: use completions (/v1/completions, or "
                "`generate` in Python), or an instruction-tuned model"
            )
        if self._control is None:
            self._control = ControlTokens(tokenizer, self._template.source)
        named_tokens = {"bos_token": tokenizer.bos_token, "eos_token": tokenizer.eos_token}
        rendered = self._template.render(
            messages=[
                self._control.hide({"role": m.role, "content": m.content})
                for m in conversation.messages
            ],
            tools=None,
            documents=None,
            add_generation_prompt=True,
            **{name: text for name, text in named_tokens.items() if text is not None},
        )
        refuse_far_too_long(self._control.reveal(rendered), tokenizer, model.context)
        return self._control.encode(rendered)
