"""Compiles kernels into shared libraries, and caches them."""

import hashlib
import os
import platform
import re
import shlex
import shutil
import subprocess
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory

from attrs import frozen

from magnitude.api import (
    MagnitudeError,
    UnsupportedError,
    cache_folder,
    cpu_features,
    digest,
    notice,
    replacing,
    save_cached,
)

from .isa import choose_isa, supported

KERNELS = Path(__file__).parent / "kernels"
CACHE_VERSION = 1
_WINDOWS = sys.platform == "win32"
_SUFFIX = ".dll" if _WINDOWS else ".dylib" if sys.platform == "darwin" else ".so"
_FLAGS = ("-O3", "-std=gnu11", "-g0", "-ffp-contract=fast", "-fno-math-errno", "-shared")
_SYSTEM_FLAGS = () if _WINDOWS else ("-fPIC", "-pthread", "-lm")
_notice_once = cache(notice)

Parameter = int | tuple[tuple[int, ...], ...]
"""A number, or rows of numbers, which become a list of `ROW(...)`. Text never reaches a kernel."""


@frozen
class Source:
    """A kernel's file, and the values of its parameters."""

    name: str
    parameters: tuple[tuple[str, Parameter], ...] = ()

    @classmethod
    def of(cls, name: str, **parameters: Parameter) -> "Source":
        return cls(name, tuple(sorted(parameters.items())))

    @property
    def path(self) -> Path:
        return KERNELS / f"{self.name}.c"

    @property
    def definitions(self) -> list[str]:
        return [f"-D{name}={_literal(value)}" for name, value in self.parameters]


def _literal(value: Parameter) -> str:
    if isinstance(value, tuple):
        return " ".join(f"ROW({','.join(f'{n:d}' for n in row)})" for row in value)
    return f"({value:d})"


class Compiler:
    def __init__(self) -> None:
        self._command = find_compiler()
        if not any(word.startswith(("-march=", "-mcpu=")) for word in self._command):
            x86 = platform.machine().lower() in ("x86_64", "amd64")
            self._command.append("-march=native" if x86 else "-mcpu=native")
        self._folder = cache_folder(f"cpu-kernels-v{CACHE_VERSION}")
        listing = self._list_macros()
        self.macros = frozenset(re.findall(r"^#define (\w+)", listing, re.MULTILINE))
        self.isa = choose_isa(self.macros)
        forced = self.isa.only if self.isa is not supported(self.macros)[0] else ()
        self._flags = [*_FLAGS, *forced, f"-DISA_{self.isa.name}"]
        self.identity = digest(
            sorted(listing.splitlines()), self._command[1:], self._flags, _text()
        )

    def cached(self, source: Source) -> Path | None:
        """A library's name ends in its checksum, since loading a damaged one would crash."""
        for library in self._folder.glob(f"{self._stem(source)}-*{_SUFFIX}"):
            with suppress(OSError):
                if library.stem.endswith(_checksum(library.read_bytes())):
                    return library
        return None

    def build(self, source: Source) -> Path:
        with TemporaryDirectory(prefix="magnitude-") as folder:
            output = Path(folder, source.name + _SUFFIX)
            arguments = [*self._flags, *source.definitions, str(source.path), "-o", str(output)]
            self._run([*arguments, *_SYSTEM_FLAGS])
            code = output.read_bytes()
        library = self._folder / f"{self._stem(source)}-{_checksum(code)}{_SUFFIX}"
        # Another process may have built and loaded it by now, and Windows would refuse the write.
        if self.cached(source) != library:
            with replacing(library) as scratch:
                scratch.write_bytes(code)
        return library

    def _list_macros(self) -> str:
        """Predefined macros name the compiler's version, the system and the CPU's features. They
        are kept for when the compiler cannot run, as on a full disk, but its kernels are cached."""
        key = digest(self._command, cpu_features(), _text())
        path, kept = self._folder / f"macros-{key}.h", ""
        with suppress(OSError, ValueError):
            kept = path.read_bytes().decode()
        try:
            listing = self._run(["-dM", "-E", "-x", "c", str(KERNELS / "kernel.h")])
        except MagnitudeError as error:
            if not kept:
                raise
            _notice_once(f"Only cached kernels can be used, since {error}")
            return kept
        if listing != kept:
            save_cached(path, listing.encode())
        return listing

    def _stem(self, source: Source) -> str:
        return f"{source.name}-{digest(self.identity, source)}"

    def _run(self, arguments: Sequence[str]) -> str:
        try:
            result = subprocess.run(
                [*self._command, *arguments],
                stdin=subprocess.DEVNULL,
                capture_output=True,
                encoding="utf-8",
                errors="replace",
                env=_environment(),
                check=False,
            )
        except OSError as error:
            raise UnsupportedError(
                f"cannot run the C compiler {self._command[0]}: {error}"
            ) from error
        if result.returncode:
            lines = result.stderr.strip().splitlines() or [f"exit status {result.returncode}"]
            cause = next((line for line in lines if "error" in line), lines[-1])
            raise MagnitudeError(f"the C compiler {self._command[0]} failed: {cause}")
        return result.stdout


def find_compiler() -> list[str]:
    if chosen := os.environ.get("MAGNITUDE_CC", "").strip():
        try:
            return [word.strip('"') for word in shlex.split(chosen, posix=not _WINDOWS)]
        except ValueError as error:
            raise UnsupportedError(f"MAGNITUDE_CC is not a command: {error}") from error
    if (package := find_spec("ziglang")) and package.origin:
        return [str(Path(package.origin).with_name("zig.exe" if _WINDOWS else "zig")), "cc"]
    for name in ("clang", "gcc", "cc"):
        if found := shutil.which(name):
            return [found]
    raise UnsupportedError("the cpu backend needs a C compiler: pip install ziglang")


def _environment() -> Mapping[str, str]:
    folder = str(cache_folder("zig"))
    return {**os.environ, "ZIG_GLOBAL_CACHE_DIR": folder, "ZIG_LOCAL_CACHE_DIR": folder}


def _checksum(code: bytes) -> str:
    return hashlib.sha256(code).hexdigest()[:16]


@cache
def _text() -> str:
    return digest(*(path.read_bytes() for path in sorted(KERNELS.rglob("*.[ch]"))))
