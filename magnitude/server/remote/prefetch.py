"""Computes remote turns on a local model while it is idle, so that switching back costs little."""

import asyncio
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Executor
from contextlib import contextmanager, suppress
from typing import TypeVar

from attrs import evolve

from magnitude.chat.conversation import Conversation, Message, Part
from magnitude.chat.messages.replies import with_reply
from magnitude.chat.syntax import common_prefix_length
from magnitude.engine.request import Request
from magnitude.errors import MagnitudeError
from magnitude.server.http.errors import report_bug
from magnitude.server.models.served import ChatRequest, GenerationParams, ServedModel, TextRequest
from magnitude.utils.log import log

T = TypeVar("T")

MAX_WAITING = 8
"""The most conversations that wait. The one that has waited longest gives way."""
_MAX_HOMES = 1024


class Prefetcher:
    """Prefills remote turns, from the event loop. It never loads a model, nor counts as a use."""

    def __init__(self, loaded: Callable[[], Sequence[ServedModel]], renderer: Executor) -> None:
        self._loaded = loaded
        self._renderer = renderer
        self._homes: dict[int, str] = {}
        """The local model that each conversation last used."""
        self._waiting: dict[int, Conversation] = {}
        self._local_requests = 0
        self._task: asyncio.Task[None] | None = None
        self._working_on: list[ServedModel] = []
        """The models in use. There can be two: a cancelled task may end after the next begins."""

    @property
    def pending(self) -> bool:
        """Whether a turn is being computed, or waits to be. Safe on any thread."""
        return bool(self._waiting)

    def works_on(self, served: ServedModel) -> bool:
        return served in self._working_on

    def add(self, conversation: Conversation, reply: Sequence[Part]) -> None:
        messages = with_reply(conversation, reply)
        answered = evolve(conversation, messages=messages, continues_reply=False)
        _put(self._waiting, _key(conversation), answered, MAX_WAITING)
        self._start()

    @contextmanager
    def paused_for(self, request: ChatRequest | TextRequest, model: str) -> Iterator[None]:
        """Gives way to a local request. What was computed before it stays in the prefix cache."""
        if isinstance(request, ChatRequest):
            key = _key(request.conversation)
            self._waiting.pop(key, None)
            _put(self._homes, key, model, _MAX_HOMES)
        if self._task:
            self._task.cancel()
            self._task = None
        self._local_requests += 1
        try:
            yield
        finally:
            self._local_requests -= 1
            self._start()

    def _start(self) -> None:
        if self._waiting and not self._local_requests and (not self._task or self._task.done()):
            self._task = asyncio.create_task(self._work())

    async def _work(self) -> None:
        while self._waiting:
            key, conversation = next(reversed(self._waiting.items()))
            try:
                await self._compute(conversation, self._homes.get(key))
            except MagnitudeError as error:  # It is too long, or the model has just left.
                log.info("A remote turn was not computed locally: %s", type(error).__name__)
            except Exception as error:
                report_bug(error)
            if self._waiting.get(key) is conversation:
                del self._waiting[key]

    async def _compute(self, conversation: Conversation, home: str | None) -> None:
        served = next((each for each in self._loaded() if home in (None, each.model.name)), None)
        if served is None:
            return
        self._working_on.append(served)
        try:
            await self._prefill(served, conversation)
        finally:
            self._working_on.remove(served)

    async def _prefill(self, served: ServedModel, conversation: Conversation) -> None:
        loop, ended = asyncio.get_running_loop(), asyncio.Event()
        request = await loop.run_in_executor(self._renderer, _next_start, served, conversation)
        events: list[object] = []

        def listen(event: object) -> None:
            events.append(event)
            with suppress(RuntimeError):  # The loop has closed, so nobody is waiting.
                loop.call_soon_threadsafe(ended.set)

        job = served.core.submit(request, listen)
        try:
            await ended.wait()
        finally:
            job.cancel()
        if isinstance(events[0], MagnitudeError):
            raise events[0]
        cached = job.usage.cached_tokens
        work = f"{cached} cached + {len(request.prompt) - cached} new tokens"
        log.info("Computed a remote turn on %s: %s", served.model.name, work)


def _next_start(served: ServedModel, conversation: Conversation) -> Request:
    """What the next prompt will start with, whatever the user or the tools say.

    Templates write a reply differently once it is answered, so two answers are tried.
    """
    one, other = (_answered(served, conversation, text) for text in ("a", "b"))
    length = (
        common_prefix_length(one.prompt, other.prompt) - 1
    )  # That token may merge with what follows.
    boundaries = [*(at for at in one.boundaries if at < length), length]
    return Request(prompt=one.prompt[:length], max_tokens=1, boundaries=boundaries)


def _answered(served: ServedModel, conversation: Conversation, text: str) -> Request:
    messages = conversation.messages
    results = [Message("tool", text, call_id=call.id) for call in messages[-1].tool_calls]
    unconstrained = evolve(
        conversation,
        messages=[*messages, *(results or [Message("user", text)])],
        tool_choice="auto",
        callable_tools=None,
        answer_schema=None,
    )
    return served.prepare(ChatRequest(unconstrained, GenerationParams(sampling={})))[0].request


def _key(conversation: Conversation) -> int:
    """Identifies a conversation by its first message after the system text, which may name the
    model. Two that start alike cost each other only this head start."""
    return hash(next((m.content for m in conversation.messages if m.role != "system"), ""))


def _put(recent: dict[int, T], key: int, value: T, most: int) -> None:
    recent.pop(key, None)
    recent[key] = value
    if len(recent) > most:
        del recent[next(iter(recent))]
