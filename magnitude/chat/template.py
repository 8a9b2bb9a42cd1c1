"""Renders a checkpoint's chat template within limits of time and memory.

Jinja's sandbox keeps a template from running code, but not from computing `9 ** 9 ** 9` or padding
a string to a terabyte, and one such step cannot be interrupted. So it renders in a child process,
which can be killed, and which also leaves this interpreter's lock to the engine.
"""

from magnitude.chat.worker import Worker
from magnitude.errors import CheckpointError, RequestError

MAX_SECONDS = 10.0
MAX_MEMORY = 500_000_000


class ChatTemplate:
    """Safe to share between threads."""

    def __init__(self, source: str) -> None:
        self.source = source
        self._worker = Worker("renderer.py", ("jinja2", "markupsafe"))

    def render(self, /, **variables: object) -> str:
        request = {"source": self.source, "variables": variables}
        reply = self._worker.ask(request, MAX_SECONDS, MAX_MEMORY)
        if "text" in reply:
            return reply["text"]
        if "refused" in reply:
            reason = _one_line(reply["refused"])
            raise RequestError(f"the chat template refuses these messages: {reason}", "messages")
        raise CheckpointError(f"the model's chat template failed: {_one_line(reply['broken'])}")


def _one_line(text: str) -> str:
    return "".join(character if character.isprintable() else " " for character in text)
