"""The kernels that are loaded on a GPU."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from typing import Any, Generic, TypeVar

from magnitude.api import Choice, progress

from .kernel_ops import Space, default_choice

_Source = TypeVar("_Source", bound=Hashable)


class KernelLibrary(ABC, Generic[_Source]):
    """Gives the driver's handle for each source, and compiles those that it lacks."""

    def __init__(self) -> None:
        self._loaded: dict[_Source, Any] = {}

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
        for source in self._lacking(sources):
            if code := self.cached(source):
                self._loaded[source] = self.install(source, code)
            else:
                missing.append(source)
        bar = progress("Compiling kernels", len(missing)) if missing and not quiet else None
        with bar or nullcontext(None) as advance, ThreadPoolExecutor(threads) as pool:
            for source, code in zip(missing, pool.map(self.compile, missing), strict=True):
                self._loaded[source] = self.install(source, code)
                if advance:
                    advance(1)

    def load_candidate(
        self, source_for: Callable[[Choice], _Source], space: Space, choice: Choice, threads: int
    ) -> None:
        """Compiling takes longer than timing, so spare threads compile the candidates that a tuner
        is likely to try after `choice`."""
        if source_for(choice) not in self._loaded:
            bases = default_choice(space), choice
            near = [{**base, name: v} for base in bases for name in space for v in space[name]]
            self.load(self._lacking(map(source_for, [choice, *near]))[:threads], threads, True)

    def _lacking(self, sources: Iterable[_Source]) -> list[_Source]:
        return [source for source in dict.fromkeys(sources) if source not in self._loaded]
