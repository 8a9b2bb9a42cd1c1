#!/usr/bin/env python3
"""Set up .venv, then serve a model: serve.py [MODEL] [options of `magnitude serve`]."""

import sys

from environment import become, install

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"

if __name__ == "__main__":
    arguments = sys.argv[1:]
    if not arguments or arguments[0].startswith("-"):
        arguments.insert(0, DEFAULT_MODEL)
    install()
    become("magnitude", "serve", *arguments)
