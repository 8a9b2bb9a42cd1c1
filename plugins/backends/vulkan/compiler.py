"""Compiles GLSL to SPIR-V by the glslang library in the `slangpy` wheel, with a cache on disk.

The cache is keyed by source alone, so what it holds runs without the compiler.
"""

import ctypes
import hashlib
import re
from ctypes import CFUNCTYPE, c_char_p, c_int, c_size_t, c_void_p
from functools import cache
from importlib.util import find_spec
from pathlib import Path

from magnitude.api import UnsupportedError, cache_folder, digest, save_cached

_FOLDER = "vulkan-kernels-v1"
_KERNELS = Path(__file__).parent / "kernels"
_INCLUDE = re.compile(r'^#include "(\w+\.glsl)"$', re.MULTILINE)
_CHECKSUM_BYTES = 32
_COMPUTE_STAGE = 6
_Output = CFUNCTYPE(None, c_void_p, c_size_t, c_void_p)
NO_COMPILER = (
    "Magnitude was installed without its vulkan extra, which compiles the GPU's kernels. "
    'To use the GPU, run pip install ".[vulkan]" in Magnitude\'s folder.'
)


class _Request(ctypes.Structure):
    """`glslang_CompileRequest_1_2`."""

    _fields_ = (
        ("size", c_size_t),
        ("path", c_char_p),
        ("begin", c_void_p),
        ("end", c_void_p),
        ("report", _Output),
        ("report_to", c_void_p),
        ("output", _Output),
        ("output_to", c_void_p),
        ("stage", c_int),
        ("action", c_int),
        ("optimization", c_int),
        ("debugging", c_int),
        ("target", c_char_p),
        ("spirv_version", c_int * 3),
        ("entry", c_char_p),
    )


def can_provide_kernels() -> bool:
    return _library_path() is not None or any(cache_folder(_FOLDER).glob("*.spv"))


def kernels_digest() -> str:
    return digest(*(_header(path.name) for path in sorted(_KERNELS.glob("*.glsl"))))


def expanded(text: str) -> str:
    """The text with each file that it includes, once."""
    seen: set[str] = set()

    def include(match: re.Match[str]) -> str:
        if match[1] in seen:
            return ""
        seen.add(match[1])
        return _INCLUDE.sub(include, _header(match[1]))

    return _INCLUDE.sub(include, text)


def spirv(text: str) -> bytes:
    text = expanded(text)
    path = cache_folder(_FOLDER) / f"{digest(text)}.spv"
    try:
        stored = path.read_bytes()
    except OSError:
        stored = b""
    code = stored[:-_CHECKSUM_BYTES]
    if hashlib.sha256(code).digest() != stored[-_CHECKSUM_BYTES:]:
        code = _compile(text)
        save_cached(path, code + hashlib.sha256(code).digest())
    return code


@cache
def _header(name: str) -> str:
    return (_KERNELS / name).read_text("utf-8")


def _library_path() -> Path | None:
    """Found without importing the package, which is slow and opens devices."""
    package = find_spec("slangpy")
    folders = package.submodule_search_locations or () if package else ()
    found = (path for folder in folders for path in Path(folder).glob("*slang-glslang*"))
    return next((path for path in found if path.suffix in (".so", ".dll", ".dylib")), None)


def _compile(text: str) -> bytes:
    if not (path := _library_path()):
        raise UnsupportedError(NO_COMPILER)
    source = ctypes.create_string_buffer(text.encode())
    code: list[bytes] = []
    reports: list[bytes] = []
    request = _Request(
        size=ctypes.sizeof(_Request),
        path=b"kernel",
        begin=ctypes.addressof(source),
        end=ctypes.addressof(source) + len(source.value),
        report=_Output(lambda data, size, _: reports.append(ctypes.string_at(data, size))),
        output=_Output(lambda data, size, _: code.append(ctypes.string_at(data, size))),
        stage=_COMPUTE_STAGE,
        spirv_version=(1, 5, 0),
        entry=b"main",
    )
    if ctypes.CDLL(str(path)).glslang_compile_1_2(ctypes.byref(request)) or not code:
        report = b"".join(reports).decode(errors="replace").strip()
        raise UnsupportedError(f"a kernel did not compile: {report[:2000]}")
    return b"".join(code)
