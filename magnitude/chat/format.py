"""Messages in, prompt tokens out."""

from collections.abc import Mapping, Sequence
from typing import Any

from magnitude.chat.control import ControlTokens
from magnitude.chat.length import refuse_far_too_long
from magnitude.chat.messages import read_messages
from magnitude.chat.template import ChatTemplate
from magnitude.errors import RequestError
from magnitude.model import LoadedModel


class ChatFormat:
    """One model's way of writing a conversation. Keep it: making one scans the vocabulary."""

    def __init__(self, model: LoadedModel) -> None:
        if model.tokenizer is None:
            raise RequestError(f"{model.name} has no tokenizer: use completions, with token ids")
        if not model.chat_template:
            raise RequestError(
                f"{model.name} has no chat template: use completions (/v1/completions, or "
                "`generate` in Python), or an instruction-tuned model"
            )
        self._tokenizer = model.tokenizer
        self._context = model.context
        self._template = ChatTemplate(model.chat_template)
        self._control = ControlTokens(model.tokenizer, model.chat_template)
        named = {"bos_token": model.tokenizer.bos_token, "eos_token": model.tokenizer.eos_token}
        self._named_tokens = {name: text for name, text in named.items() if text is not None}

    def encode(self, messages: Sequence[Mapping[str, Any]]) -> list[int]:
        """The prompt for the assistant's next turn. Safe to call from several threads."""
        rendered = self._template.render(
            messages=[self._control.hide(message) for message in read_messages(messages)],
            tools=None,
            documents=None,
            add_generation_prompt=True,
            **self._named_tokens,
        )
        refuse_far_too_long(self._control.reveal(rendered), self._tokenizer, self._context)
        return self._control.encode(rendered)
