"""Compiles kernels with NVRTC, which needs no GPU, and caches them.

Kernels are CUDA C++ because Triton, and unpacking for cuBLAS, are slower on packed weights and
would add gigabytes to the install. C++ also lets the tests run the kernels without a GPU.
"""

import hashlib
from contextlib import suppress
from functools import cache
from pathlib import Path

from cuda.bindings import nvrtc

from magnitude.api import MagnitudeError, UnsupportedError, cache_folder, digest, save_cached

from .chip import Chip
from .source import Source

KERNELS = Path(__file__).parent / "kernels"
CACHE_VERSION = 1
_CHECKSUM_BYTES = 32


@cache
def headers() -> dict[str, bytes]:
    return {path.name: path.read_bytes() for path in sorted(KERNELS.glob("*.cuh"))}


class Compiler:
    def __init__(self, chip: Chip) -> None:
        try:
            _, *self.version = nvrtc.nvrtcVersion()
        except (RuntimeError, OSError) as error:
            raise UnsupportedError(
                "NVIDIA's kernel compiler, NVRTC, is missing. To get it, run "
                'pip install ".[cuda]" in Magnitude\'s folder.'
            ) from error
        self._options = ["-std=c++20", "-default-device", f"-arch={chip.target}"]
        self._options += [f"-DHAS_PDL={chip.has_pdl:d}", f"-DHAS_WGMMA={chip.has_wgmma:d}"]
        self.identity = digest(self.version, self._options, headers())
        self._folder = cache_folder(f"cuda-kernels-v{CACHE_VERSION}")

    def cached(self, source: Source) -> bytes | None:
        """A file starts with the checksum of the rest, since damaged code could do anything."""
        with suppress(OSError):
            stored = self._path(source).read_bytes()
            if stored[:_CHECKSUM_BYTES] == hashlib.sha256(stored[_CHECKSUM_BYTES:]).digest():
                return stored[_CHECKSUM_BYTES:]
        return None

    def build(self, source: Source) -> bytes:
        code, _ = self.compile(source)
        save_cached(self._path(source), hashlib.sha256(code).digest() + code)
        return code

    def compile(self, source: Source, *options: str) -> tuple[bytes, str]:
        """The machine code, and what the compiler said."""
        names = [name.encode() for name in headers()]
        _, program = nvrtc.nvrtcCreateProgram(
            source.text.encode(), b"kernel.cu", len(names), list(headers().values()), names
        )
        try:
            flags = [option.encode() for option in (*self._options, *options)]
            (status,) = nvrtc.nvrtcCompileProgram(program, len(flags), flags)
            raw = bytes(nvrtc.nvrtcGetProgramLogSize(program)[1])
            nvrtc.nvrtcGetProgramLog(program, raw)
            log = raw.decode(errors="replace").rstrip("\0")
            if status != nvrtc.nvrtcResult.NVRTC_SUCCESS:
                cause = next((line for line in log.splitlines() if "error" in line), log)
                raise MagnitudeError(f"NVRTC could not compile {source.name}: {cause}") from (
                    RuntimeError(log)
                )
            code = bytes(nvrtc.nvrtcGetCUBINSize(program)[1])
            nvrtc.nvrtcGetCUBIN(program, code)
            return code, log
        finally:
            nvrtc.nvrtcDestroyProgram(program)

    def _path(self, source: Source) -> Path:
        return self._folder / f"{source.name}-{digest(self.identity, source.text)}.cubin"
