"""The pipelines that a device has compiled."""

from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from ctypes import c_void_p

from magnitude.api import progress

from .compiler import spirv
from .driver import Gpu
from .source import Source


class Library:
    def __init__(self, gpu: Gpu) -> None:
        self._gpu = gpu
        self._pipelines: dict[Source, c_void_p] = {}

    def __contains__(self, source: Source) -> bool:
        return source in self._pipelines

    def __getitem__(self, source: Source) -> c_void_p:
        if source not in self._pipelines:
            self._pipelines[source] = self._gpu.pipeline(spirv(source.text), source.constants)
        return self._pipelines[source]

    def load(self, sources: Iterable[Source], threads: int, quiet: bool = False) -> None:
        missing = [source for source in dict.fromkeys(sources) if source not in self._pipelines]
        with ThreadPoolExecutor(threads) as pool:
            compiled = pool.map(self.__getitem__, missing)
            if quiet or not missing:
                list(compiled)
                return
            with progress("Compiling kernels", len(missing)) as advance:
                for _ in compiled:
                    advance(1)
