"""The kernels that are loaded on a GPU."""

from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

from magnitude.api import UnsupportedError, progress

from .driver import Gpu, Handle
from .source import Source


class Library:
    def __init__(self, gpu: Gpu, threads: int) -> None:
        self._gpu = gpu
        self.threads = threads
        self._loaded: dict[Source, Handle] = {}

    def __contains__(self, source: Source) -> bool:
        return source in self._loaded

    def __getitem__(self, source: Source) -> Handle:
        if source not in self._loaded:
            self.load([source], quiet=True)
        return self._loaded[source]

    def load(self, sources: Iterable[Source], quiet: bool = False) -> None:
        """Compile, side by side, whichever of these are not cached."""
        gpu = self._gpu
        wanted = [source for source in dict.fromkeys(sources) if source not in self._loaded]
        for source in wanted:
            if source.shared_bytes > gpu.chip.shared_bytes:
                raise UnsupportedError(
                    f"this model's {source.name} needs {source.shared_bytes} bytes of shared "
                    f"memory, and {gpu.name} has {gpu.chip.shared_bytes}"
                )
        codes = {source: code for source in wanted if (code := gpu.compiler.cached(source))}
        if missing := [source for source in wanted if source not in codes]:
            bar = nullcontext(None) if quiet else progress("Compiling kernels", len(missing))
            with bar as advance, ThreadPoolExecutor(self.threads) as pool:
                for source, code in zip(
                    missing, pool.map(gpu.compiler.build, missing), strict=True
                ):
                    codes[source] = code
                    if advance:
                        advance(1)
        self._loaded |= {source: gpu.load(source, code) for source, code in codes.items()}
