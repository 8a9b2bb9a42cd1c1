"""Runs the command line in a process of its own, as a user does."""

import ctypes
import os
import re
import signal
import subprocess
import sys
from contextlib import contextmanager

import openai
import pytest

from tests.support.resources import ROOT

FAKE = [sys.executable, "-m", "tests.cli.fake_main"]
REAL = [sys.executable, "-m", "magnitude"]
posix_only = pytest.mark.skipif(os.name != "posix", reason="needs POSIX signals or terminals")
# Only a process that shares a console can press its Ctrl-C.
_CTRL_C = """
import ctypes, sys
system = ctypes.windll.kernel32
system.FreeConsole()
assert system.AttachConsole(int(sys.argv[1])) and system.SetConsoleCtrlHandler(None, True)
assert system.GenerateConsoleCtrlEvent(0, 0)
"""


def environment(**more):
    inherited = {name: value for name, value in os.environ.items() if name != "MAGNITUDE_API_KEY"}
    return {**inherited, "PYTHONIOENCODING": "utf-8", **more}


def finish(*arguments, program=FAKE, stdin=b"", **variables):
    done = subprocess.run(
        [*program, *arguments],
        input=stdin,
        capture_output=True,
        cwd=ROOT,
        env=environment(**variables),
        timeout=600,
    )
    done.stdout, done.stderr = (
        b.decode().replace(os.linesep, "\n") for b in (done.stdout, done.stderr)
    )
    return done


@contextmanager
def start(*arguments, program=FAKE, stdin=subprocess.DEVNULL, **variables):
    # In a background job SIGINT is ignored, and a child would inherit that.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    if os.name == "nt":
        ctypes.windll.kernel32.SetConsoleCtrlHandler(None, False)
    with subprocess.Popen(
        [*program, *arguments],
        stdin=stdin,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        cwd=ROOT,
        env=environment(**variables),
        encoding="utf-8",
        # On Windows it gets a hidden console, whose Ctrl-C reaches nothing else.
        creationflags=getattr(subprocess, "CREATE_NO_WINDOW", 0),
    ) as process:
        try:
            yield process
        finally:
            process.kill()


def press_ctrl_c(process):
    if os.name == "nt":
        subprocess.run([sys.executable, "-c", _CTRL_C, str(process.pid)], check=True)
    else:
        process.send_signal(signal.SIGINT)


def client_of(server, api_key="unused"):
    """Waits for a `serve` process to say where it is."""
    said = ""
    for line in server.stderr:
        if match := re.match(r"Serving .* at (\S+)", line):
            http = openai.DefaultHttpxClient(trust_env=False)
            return openai.OpenAI(
                base_url=match[1], api_key=api_key, max_retries=0, http_client=http
            )
        said += line
    pytest.fail(f"the server ended without serving:\n{said}")
