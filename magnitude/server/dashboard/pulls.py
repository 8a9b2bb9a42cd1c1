"""Downloads that the page started, one at a time. Lives on the event loop."""

import asyncio

from attrs import define

from magnitude.catalog import downloads
from magnitude.errors import MagnitudeError
from magnitude.server.dashboard.threads import Stopped, watched
from magnitude.server.http.errors import HTTPError, report_bug
from magnitude.server.models.library import Library
from magnitude.server.models.pool import Progress
from magnitude.server.state import ServerState


@define
class Pull:
    name: str
    phase: str = "queued"
    """Then `downloading`, `loading`, and at last `ready`, `cancelled` or `failed`."""
    progress: Progress | None = None
    """In bytes."""
    served_as: str | None = None
    error: str | None = None
    cancelling: bool = False


class Pulls:
    def __init__(self, state: ServerState) -> None:
        self._state = state
        self._turn = asyncio.Lock()
        self._tasks: dict[str, asyncio.Task[None]] = {}
        self.by_name: dict[str, Pull] = {}

    def start(self, library: Library, name: str) -> None:
        """Only what a catalog lists, so a request chooses neither a repository nor a path."""
        listed = library.catalog.find(name)
        if not (listed and listed.asked):
            message = "only an id:variant that a catalog had when the server started can be pulled"
            raise HTTPError(404, message, "model_not_found")
        if listed.name not in self._tasks or self._tasks[listed.name].done():
            pull = self.by_name[listed.name] = Pull(listed.name)
            self._tasks[listed.name] = asyncio.create_task(self._run(library, pull))

    def cancel(self, name: str) -> None:
        """What has arrived stays, and the next pull goes on from there."""
        pull = self.by_name.get(name)
        if pull and pull.phase == "queued":
            self._tasks[name].cancel()
            pull.phase = "cancelled"
        elif pull and pull.phase == "downloading":
            pull.cancelling = True

    async def _run(self, library: Library, pull: Pull) -> None:
        try:
            async with self._turn:
                pull.phase = "downloading"
                await self._download(library, pull)
            if pull.cancelling:
                pull.phase = "cancelled"
                return
            pull.phase, pull.progress = "loading", None
            await self._load(library, pull)
            pull.phase = "ready"
        except Exception as error:
            known = error if isinstance(error, MagnitudeError) else report_bug(error)
            pull.phase, pull.error = "failed", str(known)

    async def _download(self, library: Library, pull: Pull) -> None:
        from magnitude.estimates.downloads import skips_drafter

        def note(task: str, done: float, total: float) -> None:
            if pull.cancelling or self._state.health == "stopping":
                pull.cancelling = True
                raise Stopped
            pull.progress = Progress(task, done, total)

        def download() -> None:
            skip = skips_drafter(pull.name, library.options, library.limits)
            downloads.pull(pull.name, library.options.draft, skip)

        await watched(download, note)

    async def _load(self, library: Library, pull: Pull) -> None:
        state = self._state
        survey = await asyncio.to_thread(library.exactly, pull.name)
        if survey and state.pool and not state.pool.holds(survey):
            await asyncio.to_thread(library.forget, survey)
            survey = await asyncio.to_thread(library.exactly, pull.name)
        if survey is None:
            raise MagnitudeError(f"{pull.name} is no longer in the cache")
        pull.served_as = survey.name
        # Loading could push out a model that is in use, and tuning beside one would measure noise.
        if not state.computing:
            async with state.lease(survey):
                pass
