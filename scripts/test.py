#!/usr/bin/env python3
"""Set up .venv and the test tools, then run the tests: test.py [--full] [options of pytest]."""

import os
import platform
import shutil
import sys

from environment import PYTHON, ROOT, become, install, run, say


def linux_distribution() -> str:
    try:
        return platform.freedesktop_os_release()["ID"]
    except OSError:
        return ""


if __name__ == "__main__":
    arguments = sys.argv[1:]
    full = "--full" in arguments
    install("test")
    if not os.environ.get("LLAMA_CPP"):
        build = full and shutil.which("cmake")
        if full and not build:
            say("Without cmake, llama.cpp's programs are not built.")
        run(PYTHON, ROOT / "scripts/get_llama_cpp.py", *(["--build"] if build else []))
    # Debian's derivatives keep their Arm packages on other servers.
    if shutil.which("qemu-aarch64") and linux_distribution() == "debian":
        run(PYTHON, ROOT / "scripts/get_arm_python.py")
    os.chdir(ROOT)
    become("pytest", *arguments)
