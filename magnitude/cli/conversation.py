"""The turns of `magnitude run`."""

from contextlib import closing

from magnitude.chat import ChatFormat
from magnitude.chat.length import encode_raw
from magnitude.cli.terminal import write
from magnitude.engine.request import Request, Sampling
from magnitude.engine.runner import Runner
from magnitude.errors import OptionError, UnsupportedError
from magnitude.report import notice


class Conversation:
    def __init__(
        self, runner: Runner, sampling: Sampling, max_tokens: int | None, system: str | None
    ) -> None:
        model = runner.model
        if model.tokenizer is None:
            raise UnsupportedError(f"{model.name} has no tokenizer, so it cannot read text")
        if not model.chat_template:
            if system is not None:
                raise OptionError(f"--system needs a chat template, and {model.name} has none")
            notice(f"{model.name} has no chat template, so it continues the text it is given")
        self._runner = runner
        self._tokenizer = model.tokenizer
        self._format = ChatFormat(model) if model.chat_template else None
        self._sampling = sampling
        self._max_tokens = max_tokens
        self._history = [] if system is None else [{"role": "system", "content": system}]

    def answer(self, prompt: str) -> None:
        """Writes the answer as it comes. A turn that fails or is interrupted is forgotten."""
        if self._format is None:
            self._stream(encode_raw(prompt, self._tokenizer, self._runner.model.context))
            return
        messages = [*self._history, {"role": "user", "content": prompt}]
        answer = self._stream(self._format.encode(messages))
        self._history = [*messages, {"role": "assistant", "content": answer}]

    def _stream(self, prompt: list[int]) -> str:
        request = Request(
            prompt=prompt,
            sampling=self._sampling,
            max_tokens=self._max_tokens,
            continues_text=self._format is None,
        )
        text, generated = "", 0
        with closing(self._runner.stream(request)) as deltas:
            for delta in deltas:
                write(delta.text)
                text += delta.text
                generated += len(delta.tokens)
        write("" if text.endswith("\n") else "\n")
        if delta.finish_reason == "length" and generated != self._max_tokens:
            notice(f"the answer filled the context of {self._runner.model.context} tokens")
        return text
