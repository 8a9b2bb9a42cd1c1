"""Runs the command line in a process of its own, as a user does."""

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
    with subprocess.Popen(
        [*program, *arguments],
        stdin=stdin,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        cwd=ROOT,
        env=environment(**variables),
        encoding="utf-8",
    ) as process:
        try:
            yield process
        finally:
            process.kill()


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
