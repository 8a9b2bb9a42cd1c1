#!/usr/bin/env python3
"""Set up .venv, then serve a model: serve.py [MODEL] [options of `magnitude serve`]."""

import sys

from environment import OLDEST_PYTHON, become, install, say
from find_gpu import gpu_extra

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"


def install_for_this_computer() -> None:
    """An extra may have no wheel for this Python or system, and the CPU can still serve then."""
    extra = gpu_extra()
    try:
        install(extra)
    except SystemExit as failure:
        if not extra or failure.code == 130 or sys.version_info < OLDEST_PYTHON:
            raise
        say(f"{failure.code}\nGoing on without the {extra} extra, and so without the GPU.")
        install()


if __name__ == "__main__":
    arguments = sys.argv[1:]
    if not arguments or arguments[0].startswith("-"):
        arguments.insert(0, DEFAULT_MODEL)
    install_for_this_computer()
    become("magnitude", "serve", *arguments)
