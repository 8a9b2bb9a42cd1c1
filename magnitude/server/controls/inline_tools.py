"""Runs plugins' inline tools. Whatever goes wrong becomes a result that the model can read."""

import asyncio
import json
import threading
import time
from concurrent.futures import Future

from magnitude.interfaces.controls import InlineTool
from magnitude.utils.log import log

MAX_RESULT_CHARACTERS = 16_000
MAX_OVERDUE = 8
"""Python cannot stop a thread, so a tool with this many calls past their time gets no more."""


class ToolRunner:
    """Runs the calls of one inline tool, each on its own thread. It lives on the event loop."""

    def __init__(self, tool: InlineTool) -> None:
        self.tool = tool
        self._deadlines: dict[threading.Thread, float] = {}

    async def call(self, arguments: str) -> str:
        tool, now = self.tool, time.monotonic()
        self._deadlines = {t: end for t, end in self._deadlines.items() if t.is_alive()}
        if sum(end <= now for end in self._deadlines.values()) >= MAX_OVERDUE:
            return "Error: the tool has stopped responding."
        result: Future[str] = Future()
        result.set_running_or_notify_cancel()
        # Not a pool's thread: Python waits for those at exit.
        thread = threading.Thread(
            target=lambda: result.set_result(result_of(tool, arguments)),
            name="magnitude-tool",
            daemon=True,
        )
        self._deadlines[thread] = now + tool.seconds
        thread.start()
        try:
            return await asyncio.wait_for(asyncio.wrap_future(result), tool.seconds)
        except TimeoutError:
            log.warning("The inline tool %s took over %g s.", tool.name, tool.seconds)
            return f"Error: the tool took over {tool.seconds:g} s."


def result_of(tool: InlineTool, arguments: str) -> str:
    try:
        text = tool.run(json.loads(arguments))
        if not isinstance(text, str):
            raise TypeError(f"the tool gave {type(text).__name__} instead of text")
    except (Exception, SystemExit) as error:
        log.debug("an inline tool failed", exc_info=True)
        text = f"Error: {type(error).__name__}: {error}"
    if (extra := len(text) - MAX_RESULT_CHARACTERS) > 0:
        text = f"{text[:MAX_RESULT_CHARACTERS]}\n[{extra} more characters omitted]"
    return text.encode(errors="replace").decode()  # File names can hold lone surrogates.
