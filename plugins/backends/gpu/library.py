"""The kernels that are loaded on a GPU."""

from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from threading import Lock
from typing import Any, Generic, TypeVar

from magnitude.api import progress

_Source = TypeVar("_Source", bound=Hashable)


class KernelLibrary(ABC, Generic[_Source]):
    """Gives the driver's handle for each source, and compiles those that it lacks."""

    def __init__(self) -> None:
        self._loaded: dict[_Source, Any] = {}
        self._compiled: dict[_Source, Any] = {}
        self._locks: dict[_Source, Lock] = {}

    @abstractmethod
    def compile(self, source: _Source) -> Any:
        """Make the source's code. Several threads call this at once."""

    def cached(self, source: _Source) -> Any:
        """The code that an earlier process compiled, or None."""
        return None

    def install(self, source: _Source, code: Any) -> Any:
        """Turn code into a handle, on the thread that asked for it."""
        return code

    def __getitem__(self, source: _Source) -> Any:
        if source not in self._loaded:
            self.load([source], threads=1, quiet=True)
        return self._loaded[source]

    def load(self, sources: Iterable[_Source], threads: int, quiet: bool = False) -> None:
        missing = []
        for source in [each for each in dict.fromkeys(sources) if each not in self._loaded]:
            if code := self._compiled.get(source) or self.cached(source):
                self._loaded[source] = self.install(source, code)
            else:
                missing.append(source)
        bar = progress("Compiling kernels", len(missing)) if missing and not quiet else None
        with bar or nullcontext(None) as advance, ThreadPoolExecutor(threads) as pool:
            for source, code in zip(missing, pool.map(self._code, missing), strict=True):
                self._loaded[source] = self.install(source, code)
                if advance:
                    advance(1)

    def prepare(self, source: _Source) -> None:
        """Compile ahead, on any thread, unless another one is doing so."""
        if source not in self._loaded and not self._lock(source).locked():
            self._code(source)

    def _code(self, source: _Source) -> Any:
        with self._lock(source):
            if source not in self._compiled:
                self._compiled[source] = self.cached(source) or self.compile(source)
            return self._compiled[source]

    def _lock(self, source: _Source) -> Lock:
        return self._locks.setdefault(source, Lock())
