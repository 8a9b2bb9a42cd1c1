"""Renders a checkpoint's chat template within limits of time and memory.

Jinja's sandbox keeps a template from running code, but not from computing `9 ** 9 ** 9` or padding
a string to a terabyte, and one such step cannot be interrupted. So it renders in a child process,
which can be killed, and which also leaves this interpreter's lock to the engine.
"""

from pathlib import Path

from magnitude.errors import CheckpointError, MagnitudeError, RequestError
from magnitude.utils.worker import WorkerError, WorkerProcess

MAX_SECONDS = 10.0
MAX_MEMORY = 500_000_000


class TemplateError(CheckpointError):
    """The template fails on these messages, and always will."""


class ChatTemplate:
    """A Jinja chat template and its worker process. Safe to share between threads."""

    def __init__(self, source: str) -> None:
        self.source = source
        self._worker = WorkerProcess(
            Path(__file__).with_name("render_worker.py"), ("jinja2", "markupsafe")
        )

    def render(self, /, **variables: object) -> str:
        request = {"source": self.source, "variables": variables}
        try:
            reply = self._worker.ask(request, MAX_SECONDS, MAX_MEMORY)
        except WorkerError as error:
            kind = CheckpointError if error.past_limit else MagnitudeError
            raise kind(f"the model's chat template failed: {error}") from None
        if "text" in reply:
            return str(reply["text"])
        if "refused" in reply:
            reason = _one_line(reply["refused"])
            raise RequestError(f"the chat template refuses these messages: {reason}", "messages")
        raise TemplateError(f"the model's chat template failed: {_one_line(reply['broken'])}")


def _one_line(text: str) -> str:
    return "".join(character if character.isprintable() else " " for character in text)
