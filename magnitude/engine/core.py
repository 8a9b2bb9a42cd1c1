"""The engine thread: the only user of a model's executor and pages."""

import atexit
import threading
import time
from collections.abc import Callable, Sequence
from functools import partial
from operator import sub
from queue import Empty, SimpleQueue
from typing import Any, Self

from attrs import evolve, fields_dict, frozen

from magnitude.engine.idle import Idler, activity
from magnitude.engine.jobs import GenerationJob, Job, Prefix, ScoringJob
from magnitude.engine.model import LoadedModel
from magnitude.engine.request import Delta, Listener, Request, SamplingParams, token_ids
from magnitude.engine.stepper import Stepper
from magnitude.engine.stream import DeltaStream, receive
from magnitude.engine.throttle import Throttle
from magnitude.errors import BusyError, ContextOverflowError, MagnitudeError, RequestError
from magnitude.kvcache.disk_cache import DiskCache
from magnitude.kvcache.prefix_cache import PrefixCache
from magnitude.kvcache.state import PageStore
from magnitude.utils.log import log, notice
from magnitude.weights.formats import Floats

MAX_REQUESTS = 256
"""Requests that may be unfinished at once, running or queued."""
_UPKEEP_PAUSE_SECONDS = 0.002


@frozen(kw_only=True)
class Stats:
    running: int
    waiting: int
    state_bytes: int
    """The size of all pages, whether requests or the prefix cache hold them."""
    state_budget: int
    preemptions: int
    prefixes: int
    """How many snapshots the prefix cache has in memory."""
    disk_bytes: int
    drafted: int
    accepted: int
    experts_needed: int
    """How often steps needed an offloaded expert."""
    experts_fetched: int


class EngineCore:
    """Serves one model, which it owns from now on. Every method is safe on any thread."""

    def __init__(
        self,
        model: LoadedModel,
        *,
        max_requests: int = MAX_REQUESTS,
        disk_bytes: int = 0,
        throttle: Throttle | None = None,
        tunes_when_idle: bool = False,
    ) -> None:
        self.model = model
        self.max_requests = max_requests
        store = PageStore(model.executor.pools, model.state_budget)
        identity = model.identity() if disk_bytes and model.identity else None
        self._disk = DiskCache(store, identity, disk_bytes) if identity else None
        self._cache = PrefixCache(store, self._disk)
        self._stepper = Stepper(model, self._cache, self._forget)
        self._scheduler = self._stepper.scheduler
        self._throttle = throttle or Throttle()
        if throttle:
            model.executor.pause_with(partial(throttle.pause_step, self._sleep))
        self._defaults = _publisher_sampling(model)
        self._other_counts: tuple[int, ...] = self.model.executor.expert_counts()
        """The expert counts of loading and tuning."""
        self._served_counts: tuple[int, ...] = ()
        """Those of requests, while tuning adds to the others."""
        work = model.idle_tuning if tunes_when_idle else None
        self._idler = Idler(work, store, self._throttle, self._wanted)
        self._unfinished: set[Job] = set()
        """The jobs in the inbox and in the stepper. The lock guards this set."""
        self._lock = threading.Lock()
        self._inbox: SimpleQueue[Callable[[], None]] = SimpleQueue()
        self._closing = False
        # Python joins other threads before it runs exit handlers, so this must be a daemon; the
        # handler then stops it before the memory that its kernels use is torn down.
        self._thread = threading.Thread(target=self._serve, name="magnitude-engine", daemon=True)
        self._thread.start()
        atexit.register(self.close)

    @property
    def alive(self) -> bool:
        return self._thread.is_alive() and not self._closing

    @property
    def busy(self) -> bool:
        return bool(self._unfinished)

    @property
    def preemptions(self) -> int:
        """How many times a request lost its pages to an older one."""
        return self._scheduler.preemptions

    def stats(self) -> Stats:
        scheduler = self._scheduler
        needed, fetched = self._served_counts or self._expert_counts()
        return Stats(
            running=len(scheduler.running),
            waiting=len(scheduler.waiting),
            state_bytes=scheduler.store.used_bytes,
            state_budget=scheduler.store.budget.limit,
            preemptions=scheduler.preemptions,
            prefixes=len(self._cache.entries),
            disk_bytes=self._disk.files.used if self._disk else 0,
            drafted=self._stepper.drafted,
            accepted=self._stepper.accepted,
            experts_needed=needed,
            experts_fetched=fetched,
        )

    def limit_state(self, size: int) -> None:
        """Change the budget for pages, and return once they fit it. It must hold one context."""
        done = threading.Event()

        def limit() -> None:
            self._stepper.collect()
            self._scheduler.limit(size)
            done.set()

        self._inbox.put(limit)
        while self._thread.is_alive() and not done.wait(0.1):
            pass

    def sampling(self, **overrides: Any) -> SamplingParams:
        """The publisher's defaults, with those overrides that are not None."""
        known = fields_dict(SamplingParams)
        for name in overrides:
            if name not in known:
                raise RequestError(f"unknown option {name}; sampling has {', '.join(known)}", name)
        given = {name: value for name, value in overrides.items() if value is not None}
        return evolve(self._defaults, **given)

    def submit(
        self,
        request: Request,
        listener: Listener,
        keep: Callable[[GenerationJob], None] = lambda job: None,
    ) -> GenerationJob:
        """Queue a request, or raise `RequestError`, `ContextOverflowError` or `BusyError`. `keep`
        gets the job before it can run, so that no interruption leaves it without an owner."""
        job = self._generation(request, listener)
        self.start([job], partial(keep, job))
        return job

    def stream(self, request: Request) -> DeltaStream:
        """Submit a request, and iterate over its deltas as they come."""
        return DeltaStream(partial(self.submit, request))

    def complete(self, request: Request) -> list[Delta]:
        """All of a request's deltas. The caller sleeps throughout, leaving its core to kernels."""
        deltas: list[Delta] = []
        ended: SimpleQueue[Delta | MagnitudeError] = SimpleQueue()

        def collect(event: Delta | MagnitudeError) -> None:
            if isinstance(event, MagnitudeError) or event.finish_reason:
                ended.put(event)
            else:
                deltas.append(event)

        job = self._generation(request, collect)
        try:
            self.start([job])
            last = receive(ended)
        finally:
            job.cancel()
        return [*deltas, last]

    def logits(self, ids: Sequence[int]) -> Floats:
        """The logits after each token, one row a token."""
        result: SimpleQueue[Floats | MagnitudeError] = SimpleQueue()
        job = ScoringJob(self.model, token_ids(ids), result.put)
        try:
            self.start([job])
            return receive(result)
        finally:
            job.cancel()

    def start(self, jobs: Sequence[Job], admitted: Callable[[], object] = lambda: None) -> None:
        """Queue all of the jobs before one step, or none of them."""
        with self._lock:
            if not self.alive:
                raise MagnitudeError("the engine is closed")
            if len(self._unfinished) + len(jobs) > self.max_requests:
                raise BusyError(
                    f"the engine is busy: it takes {self.max_requests} requests at a time"
                )
            admitted()
            self._unfinished.update(jobs)
            self._inbox.put(partial(self._stepper.enter, tuple(jobs)))

    def release(self, prefix: Prefix) -> None:
        """Free a prefix's pages before any job started after this call runs."""
        self._inbox.put(prefix.snapshot.release)

    def close(self) -> None:
        """Finish the current step, fail the unfinished requests, save prefixes, free the model."""
        # A finalizer may call this at any point on any thread, so it takes no lock.
        self._closing = True
        self._inbox.put(lambda: None)
        if threading.current_thread() is not self._thread:
            self._thread.join()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _generation(self, request: Request, listener: Listener) -> GenerationJob:
        room = self.model.context - len(request.prompt)
        if room < 1:
            raise ContextOverflowError(len(request.prompt), self.model.context - 1)
        return GenerationJob(self.model, request, listener, min(room, request.max_tokens or room))

    def _serve(self) -> None:
        reason = "the engine was closed before the request finished"
        try:
            while not self._closing:
                activity.note(self, self._stepper.busy or bool(self._cache.saving))
                if not (self._stepper.busy and self._inbox.empty()):
                    self._handle_message(self._until_due())
                    self._idle()
                elif pause := self._throttle.step(self._stepper):
                    self._handle_message(pause)
                self._cache.tidy()
            self._stepper.stop_all(MagnitudeError(reason))
            self._stepper.speculator.close()
            self._cache.close()
        except BaseException as error:
            # Even cleaning up failed, so the pages can no longer be trusted.
            reason = f"the engine stopped after {error!r}"
            log.error("%s", reason)
            log.debug("the engine thread's failure", exc_info=True)
        finally:
            activity.note(self, False)
            with self._lock:
                self._closing = True
                unfinished, self._unfinished = self._unfinished, set()
            self._stepper.jobs.clear()
            for job in unfinished:
                job.fail(MagnitudeError(reason))
            try:
                if self._disk:
                    self._disk.files.close()
                self.model.close()
            finally:
                atexit.unregister(self.close)

    def _sleep(self, seconds: float) -> bool:
        """Sleeps within a step. Once the engine is closing, the step finishes at full speed."""
        if not self._closing:
            time.sleep(seconds)
        return not self._closing

    def _idle(self) -> None:
        if self._idler.due is None or self._wanted():
            return
        self._served_counts = served = self._expert_counts()
        self._idler.run()
        self._other_counts = tuple(map(sub, self.model.executor.expert_counts(), served))
        self._served_counts = ()

    def _wanted(self) -> bool:
        upkeep = self._cache.next_upkeep
        due = upkeep is not None and upkeep <= time.monotonic()
        return due or self._closing or self._stepper.busy or not self._inbox.empty()

    def _expert_counts(self) -> tuple[int, ...]:
        return tuple(map(sub, self.model.executor.expert_counts(), self._other_counts))

    def _until_due(self) -> float | None:
        due = min(filter(None, (self._cache.next_upkeep, self._idler.due)), default=None)
        return None if due is None else max(_UPKEEP_PAUSE_SECONDS, due - time.monotonic())

    def _handle_message(self, seconds: float | None) -> None:
        """Runs the next message from another thread, if one comes in time."""
        try:
            message = self._inbox.get(timeout=seconds)
        except Empty:
            return
        message()

    def _forget(self, job: Job) -> None:
        with self._lock:
            self._unfinished.remove(job)


def _publisher_sampling(model: LoadedModel) -> SamplingParams:
    sampling = SamplingParams()
    for name, value in model.sampling.items():
        # Files may store a count as a float.
        whole = name == "top_k" and isinstance(value, float) and value.is_integer()
        change: dict[str, Any] = {name: int(value) if whole else value}
        try:
            sampling = evolve(sampling, **change)
        except RequestError as error:
            notice(f"ignoring a sampling default of {model.name}: {error}")
    return sampling
