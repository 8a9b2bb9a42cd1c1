#!/usr/bin/env python3
"""Set up .venv and the test tools, then run the tests: test.py [--full] [options of pytest]."""

import os
import platform
import shutil
import sys

from environment import PYTHON, ROOT, become, get_llama_cpp, install, run, say

PEER_PROGRAMS = ["llama-perplexity", "llama-quantize", "llama-tokenize"]


def linux_distribution() -> str:
    try:
        return platform.freedesktop_os_release()["ID"]
    except OSError:
        return ""


if __name__ == "__main__":
    arguments = sys.argv[1:]
    install("test")
    build = "--full" in arguments
    if build and not shutil.which("cmake"):
        say("Without cmake, llama.cpp's programs are not built.")
        build = False
    get_llama_cpp(PYTHON, *(["--build", *PEER_PROGRAMS] if build else []))
    # Debian's derivatives keep their Arm packages on other servers.
    if shutil.which("qemu-aarch64") and linux_distribution() == "debian":
        run(PYTHON, ROOT / "scripts/get_arm_python.py")
    os.chdir(ROOT)
    become("pytest", *arguments)
