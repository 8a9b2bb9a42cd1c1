"""Finds the places in a prompt after which later prompts are likely to differ."""

from collections.abc import Iterator, Sequence

from magnitude.chat.prompt.encoding import shared_length
from magnitude.chat.prompt.history import History
from magnitude.chat.template.probes import Turn


def boundaries_of(history: History, text: str) -> Iterator[int]:
    """Where the system text and tools, the last user message and the last message end."""
    turns = history.turns
    if history.has_preamble:
        yield shared_length(text, history.render([{"role": "user", "content": "\0"}]))
    users = [index for index, turn in enumerate(turns) if turn["role"] == "user"]
    if not users:
        return
    user = users[-1]
    if history.begun or 2 * user < len(turns) - 1:
        yield shared_length(text, history.render(turns[: user + 1], open_reply=False))
    elif user < len(turns) - 1:
        yield from _counted_back(history, text, turns[user:], 1)
    if not history.begun:
        replies = [i for i in range(user, len(turns)) if turns[i]["role"] == "assistant"]
        last = [turns[user], *turns[replies[-1] if replies else user + 1 :]]
        yield from _counted_back(history, text, last, len(last))


def _counted_back(history: History, text: str, last: Sequence[Turn], count: int) -> Iterator[int]:
    """Where `count` of the last turns end. Rendering only those is quicker than rendering all."""
    whole = history.render(last, bare=True)
    rest = whole[shared_length(history.render(last[:count], open_reply=False, bare=True), whole) :]
    if text.endswith(rest):
        yield len(text) - len(rest)
