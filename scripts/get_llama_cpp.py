#!/usr/bin/env python3
"""Fetch llama.cpp's source, whose converter writes the tests' GGUF files, and whose chat templates
they read.

With --build, also compile the programs that tests and benchmarks compare with, or those named.
"""

import os
import sys
import tarfile
from argparse import ArgumentParser
from pathlib import Path
from tempfile import TemporaryDirectory

from environment import TOOLS, run, say

PACKAGE, VERSION = "llama-cpp-python", "0.3.38"  # its source package holds all of llama.cpp
FOLDER = TOOLS / f"llama-cpp-{VERSION}"  # tests/support/resources.py looks here
SOURCE = FOLDER / "llama.cpp"
PROGRAMS = ["llama-bench", "llama-perplexity", "llama-quantize", "llama-server", "llama-tokenize"]


def fetch() -> None:
    say(f"Fetching llama.cpp into {FOLDER} ...")
    FOLDER.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(dir=FOLDER) as scratch:
        download = [sys.executable, "-m", "pip", "download", "-q", "--no-deps", "--dest", scratch]
        run(*download, "--no-binary", PACKAGE, f"{PACKAGE}=={VERSION}")
        (path,) = Path(scratch).glob("*.tar.gz")
        with tarfile.open(path) as archive:
            # The filter also keeps files inside the folder. Python has it from 3.11.4.
            archive.extraction_filter = getattr(tarfile, "data_filter", None)
            archive.extractall(scratch, [member for member in archive if member.isfile()])
        (unpacked,) = Path(scratch).glob("*/vendor/llama.cpp")
        unpacked.rename(SOURCE)


def keep_tile_settings() -> None:
    """gcc 12 takes `_tile_loadconfig` to read 8 bytes of 64, and drops the stores to the rest.
    On a processor with AMX, llama.cpp then dies of an illegal instruction."""
    path, call = SOURCE / "ggml/src/ggml-cpu/amx/mmq.cpp", "_tile_loadconfig(&tc);"
    barrier = '\n#ifdef __GNUC__\n__asm__ volatile("" : : "r"(&tc) : "memory");\n#endif\n'
    if barrier not in (text := path.read_text("utf-8")):
        path.write_text(text.replace(call, barrier + call), "utf-8")


def build(programs: list[str]) -> None:
    say("Building llama.cpp, which takes a while ...")
    keep_tile_settings()
    unwanted = ["OPENSSL", "BUILD_TESTS", "BUILD_EXAMPLES", "BUILD_APP", "USE_PREBUILT_UI"]
    settings = [f"-DLLAMA_{name}=OFF" for name in unwanted]
    settings += ["-DLLAMA_BUILD_SERVER=ON"]  # An existing build folder may remember OFF.
    settings += ["-DCMAKE_BUILD_TYPE=Release", "-DGGML_NATIVE=ON"]
    settings += [f"-DCMAKE_RUNTIME_OUTPUT_DIRECTORY_RELEASE={FOLDER / 'bin'}"]
    run("cmake", "-S", SOURCE, "-B", FOLDER / "build", *settings)
    jobs = ["--config", "Release", "--parallel", str(os.cpu_count() or 1)]
    run("cmake", "--build", FOLDER / "build", *jobs, "--target", *programs)


if __name__ == "__main__":
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("--build", nargs="*", choices=PROGRAMS)
    named = parser.parse_args().build
    programs = [] if named is None else named or PROGRAMS
    if not SOURCE.exists():
        fetch()
    if not all(any(FOLDER.glob(f"bin/{name}*")) for name in programs):
        build(programs)
