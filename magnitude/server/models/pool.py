"""Loads and unloads models within one memory budget. Lives on the event loop."""

import asyncio
import gc
import time
from collections.abc import AsyncIterator, Callable, Coroutine, Sequence
from contextlib import ExitStack, asynccontextmanager, suppress
from functools import partial

from attrs import frozen

from magnitude.engine.core import EngineCore
from magnitude.errors import MagnitudeError
from magnitude.kvcache.disk_folder import expire
from magnitude.loader.memory_estimate import MemoryEstimate
from magnitude.server.controls.options import Controls
from magnitude.server.http.errors import report_bug
from magnitude.server.models.main_thread import Chores
from magnitude.server.models.served import ServedModel
from magnitude.utils.log import log, watching

CHECK_SECONDS = 1.0
EXPIRY_CHECK_SECONDS = 3600
_LONGEST_RETRY_SECONDS = 600


@frozen
class Progress:
    task: str
    done: float = 0
    total: float = 0


class _Stay:
    """One model's time in memory, from the first request that waits for it."""

    def __init__(self, survey: MemoryEstimate) -> None:
        self.survey = survey
        self.served: ServedModel | None = None
        self.error: MagnitudeError | None = None
        self.settled = asyncio.Event()
        self.users = 0
        """Those still waiting count too, so that no model leaves before it has answered."""
        self.vacant = asyncio.Event()
        self.last_used = time.monotonic()
        self.progress = Progress("Waiting for memory")

    def note(self, task: str, done: float, total: float) -> None:
        self.progress = Progress(task, done, total) if done < total else Progress("Loading")

    @property
    def broken(self) -> bool:
        return self.served is not None and not self.served.healthy


class ModelPool:
    def __init__(
        self, budget: int, chores: Chores, disk_bytes: int, idle_seconds: float, controls: Controls
    ) -> None:
        self.budget = budget
        self._chores = chores
        self._controls = controls
        self._disk_bytes = disk_bytes
        self._idle_seconds = idle_seconds
        self._open: dict[MemoryEstimate, _Stay] = {}
        """The stays that a new request joins. One that is ending is not here."""
        self._loaded: list[_Stay] = []
        self._recovering: set[MemoryEstimate] = set()
        self._turn = asyncio.Lock()
        """Memory changes hands one model at a time, first come, first served."""
        self._tasks: set[asyncio.Task[None]] = set()
        self._runners: set[EngineCore] = set()
        """Only for the thread that does the chores."""

    @property
    def healthy(self) -> bool:
        return not (self._recovering or any(stay.broken for stay in self._open.values()))

    @property
    def loaded(self) -> list[ServedModel]:
        return list(self.resident.values())

    @property
    def changing(self) -> bool:
        return self._turn.locked()

    @property
    def resident(self) -> dict[MemoryEstimate, ServedModel]:
        return {stay.survey: stay.served for stay in self._loaded if stay.served}

    @property
    def arriving(self) -> dict[MemoryEstimate, Progress]:
        """The models that are loading, or waiting to."""
        return {survey: stay.progress for survey, stay in self._open.items() if not stay.served}

    def holds(self, survey: MemoryEstimate) -> bool:
        return survey in self._open or survey in self.resident

    @asynccontextmanager
    async def lease(self, survey: MemoryEstimate) -> AsyncIterator[ServedModel]:
        """Waits for the model to load, and keeps it loaded."""
        self._replace_broken()
        stay = self._open.get(survey)
        if stay is None:
            stay = self._open[survey] = _Stay(survey)
            self._spawn(self._admit(stay))
        stay.users += 1
        stay.vacant.clear()
        try:
            await stay.settled.wait()
            if stay.error:
                raise stay.error
            assert stay.served
            yield stay.served
        finally:
            stay.users -= 1
            stay.last_used = time.monotonic()
            if not stay.users:
                stay.vacant.set()

    def watch(self, working: Callable[[ServedModel], bool]) -> None:
        """Start looking out for idle models, dead engines and expired prefixes. `working` tells of
        work without a lease, which may finish before its model leaves as idle."""
        self._spawn(self._watch(partial(self._is_idle, working)))
        self._spawn(_expire_prefixes())

    def close(self) -> None:
        """For the thread that did the chores, once the loop has ended. Saves the prefixes."""
        while self._runners:
            self._runners.pop().close()

    def _spawn(self, work: Coroutine[None, None, None]) -> None:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    async def _watch(self, is_idle: Callable[[_Stay], bool]) -> None:
        while True:
            await asyncio.sleep(CHECK_SECONDS)
            self._replace_broken()
            if not self._turn.locked() and any(map(is_idle, self._loaded)):
                self._spawn(self._unload_idle(is_idle))

    def _is_idle(self, working: Callable[[ServedModel], bool], stay: _Stay) -> bool:
        if stay.users or (stay.served and working(stay.served)):
            return False
        return 0 < self._idle_seconds < time.monotonic() - stay.last_used

    async def _unload_idle(self, is_idle: Callable[[_Stay], bool]) -> None:
        async with self._turn:
            while stay := next(filter(is_idle, self._loaded), None):
                await self._unload(stay, "it was idle")
            await self._divide_budget()

    def _replace_broken(self) -> None:
        for stay in [stay for stay in self._open.values() if stay.broken]:
            self._bar(stay)
            if stay.survey not in self._recovering:
                self._recovering.add(stay.survey)
                self._spawn(self._recover(stay.survey))

    async def _recover(self, survey: MemoryEstimate) -> None:
        pause = CHECK_SECONDS
        while survey in self._recovering:
            try:
                async with self.lease(survey):
                    pass
            except MagnitudeError as error:
                log.error("%s did not load again: %s", survey.name, error)
                await asyncio.sleep(pause)
                pause = min(2 * pause, _LONGEST_RETRY_SECONDS)

    async def _admit(self, stay: _Stay) -> None:
        survey = stay.survey
        async with self._turn:
            try:
                await self._make_room(stay)
                if stay.users:  # Or they all left while they waited.
                    await self._divide_budget(arriving=[survey])
                    stay.served = await self._chores.run(partial(self._load, stay))
                    self._loaded.append(stay)
                    self._recovering.discard(survey)
            except MagnitudeError as error:
                stay.error = error
            except Exception as error:
                stay.error = report_bug(error)
            if not stay.served:
                self._bar(stay)
            await self._divide_budget()
            stay.settled.set()

    async def _make_room(self, stay: _Stay) -> None:
        for broken in [other for other in self._loaded if other.broken]:
            await self._unload(broken, "its engine failed")
        while stay.users and self._loaded and (stay.survey.alone or self._spare([stay.survey]) < 0):
            oldest = min(self._loaded, key=lambda other: (other.users > 0, other.last_used))
            await self._unload(oldest, f"{stay.survey.name} needs the room")

    async def _unload(self, stay: _Stay, reason: str) -> None:
        self._bar(stay)
        await stay.vacant.wait()
        assert stay.served
        await self._chores.run(partial(self._close, stay.served.core))
        self._loaded.remove(stay)
        stay.served = None
        await self._chores.run(gc.collect)  # A tokenizer and a template process go only now.
        log.info("Unloaded %s: %s.", stay.survey.name, reason)

    def _bar(self, stay: _Stay) -> None:
        """Later requests start a new stay, which waits its turn."""
        if self._open.get(stay.survey) is stay:
            del self._open[stay.survey]

    def _spare(self, arriving: Sequence[MemoryEstimate]) -> int:
        surveys = [*arriving, *(stay.survey for stay in self._loaded)]
        return self.budget - sum(survey.least_bytes for survey in surveys)

    async def _divide_budget(self, arriving: Sequence[MemoryEstimate] = ()) -> None:
        """Each model has room for one whole context, and an equal share of what is left."""
        share = max(0, self._spare(arriving)) // max(1, len(self._loaded) + len(arriving))
        for stay in self._loaded:
            if stay.served and not (stay.broken or stay.survey.alone):
                size = stay.survey.context_bytes + share
                with suppress(MagnitudeError):  # It has just died, which frees its pages.
                    await self._chores.run(partial(stay.served.core.limit_state, size))

    def _load(self, stay: _Stay) -> ServedModel:
        stay.progress = Progress("Loading")
        with ExitStack() as undo, watching(stay.note):
            model = stay.survey.load()
            undo.callback(model.close)
            core = EngineCore(model, disk_bytes=self._disk_bytes, throttle=self._controls.throttle)
            undo.pop_all()
        self._runners.add(core)
        return ServedModel(core, self._controls)

    def _close(self, core: EngineCore) -> None:
        core.close()
        self._runners.discard(core)


async def _expire_prefixes() -> None:
    """Also with no model loaded or the disk cache off, since earlier runs may have left files."""
    while True:
        await asyncio.to_thread(expire)
        await asyncio.sleep(EXPIRY_CHECK_SECONDS)
