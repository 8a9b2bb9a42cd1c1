#!/usr/bin/env python3
"""Run tests with Windows' Python under Wine: under_wine.py [options of pytest].

Without options, it runs a user's first commands. It needs x86-64 Linux, Wine 8 or newer, and
micromamba. What Wine lacks is made up in scripts/wine/.
"""

import hashlib
import os
import shutil
import subprocess
import sys
from pathlib import Path, PureWindowsPath

from environment import ROOT, TOOLS, run, say

FOLDER = TOOLS / "wine"
BASE, VENV, PREFIX = FOLDER / "python", FOLDER / "venv", FOLDER / "prefix"
PYTHON = VENV / "Scripts/python.exe"
ZIG = FOLDER / "zig/ziglang/zig"
SHIMS = ROOT / "scripts/wine"
FIRST_COMMANDS = ["--full", "-v", "tests/portability/test_first_commands.py"]


def on_windows(path: Path) -> str:
    return str(PureWindowsPath("Z:", path))


def wine(*command: str | Path) -> int:
    """Python under Wine cannot start on some of Linux's descriptors, so it gets pipes."""
    with subprocess.Popen(
        ["wine", *command],
        cwd=ROOT,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
    ) as process:
        process.stdin.close()
        while data := process.stdout.read1():
            sys.stdout.buffer.write(data)
            sys.stdout.buffer.flush()
    return process.returncode


def set_up(*command: str | Path) -> None:
    if wine(*command):
        sys.exit(f"This failed under Wine: {' '.join(map(str, command))}")


def get_python() -> None:
    say(f"Making a Windows with Python in {FOLDER} ...")
    shutil.rmtree(FOLDER, ignore_errors=True)
    FOLDER.mkdir(parents=True)
    # Later Pythons call functions that Wine 8 lacks.
    conda = ["-c", "conda-forge", "--platform", "win-64", "python=3.11"]
    run("micromamba", "create", "-qy", "-p", BASE, *conda)
    # micromamba puts pip where Linux would, and Windows would take that folder for `Lib`.
    shutil.rmtree(BASE / "lib")
    shutil.copy(SHIMS / "sitecustomize.py", BASE / "Lib")
    run(sys.executable, "-m", "pip", "install", "-q", "--target", ZIG.parents[1], "ziglang")
    set_up("winecfg", "-v", "win10")
    library = PREFIX / "drive_c/windows/system32/bcryptprimitives.dll"
    if not library.exists():
        compiler = [ZIG, "cc", "-target", "x86_64-windows-gnu", "-shared"]
        run(*compiler, SHIMS / "process_prng.c", "-ladvapi32", "-o", library)
    set_up(BASE / "python.exe", "-m", "venv", on_windows(VENV))


def install() -> None:
    """Makes the environment hold this checkout, unless it does already."""
    recipe = hashlib.sha256((ROOT / "pyproject.toml").read_bytes() + bytes(ROOT)).hexdigest()
    stamp = FOLDER / "installed"
    if not PYTHON.exists():
        get_python()
    if not stamp.exists() or stamp.read_text() != recipe:
        say(f"Installing into {VENV} ...")
        set_up(PYTHON, "-m", "pip", "install", "-q", "--no-compile", "-e", ".[test]")
        stamp.write_text(recipe)


if __name__ == "__main__":
    if absent := [name for name in ("wine", "micromamba") if not shutil.which(name)]:
        sys.exit(f"This needs {' and '.join(absent)}.")
    os.environ |= {
        "WINEPREFIX": str(PREFIX),
        "WINEDEBUG": "-all",
        # No dialog may wait for an answer, and numpy needs Microsoft's C library, not Wine's.
        "WINEDLLOVERRIDES": "mscoree,mshtml,winemenubuilder.exe,winedbg.exe=d;ucrtbase=n,b",
        "MAGNITUDE_TEST_TOOLS": on_windows(TOOLS),
        # Wine lacks the functions with which torch would learn how the cores are laid out.
        "KMP_AFFINITY": "disabled",
        # Windows' sockets refuse the longest timeouts that Linux's accept.
        "HF_HUB_ETAG_TIMEOUT": "300",
    }
    install()
    # The desktop would start inside some test's command, and keep that one's pipes open.
    os.environ["WINEDLLOVERRIDES"] += ";explorer.exe,rpcss.exe=d"
    compiler = [BASE / "python.exe", SHIMS / "linux_zig.py"]
    os.environ["MAGNITUDE_CC"] = subprocess.list2cmdline([*map(on_windows, compiler), str(ZIG)])
    sys.exit(wine(PYTHON, "-m", "pytest", *(sys.argv[1:] or FIRST_COMMANDS)))
