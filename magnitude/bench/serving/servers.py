"""The servers that take part: those that the user names, and Magnitude's own."""

import os
import re
import secrets
import subprocess
import sys
import threading
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from importlib.metadata import version
from typing import IO

import psutil
from attrs import asdict, field, frozen

from magnitude.bench.serving.memory import listening_process
from magnitude.errors import MagnitudeError, OptionError
from magnitude.loader.options import EngineOptions
from magnitude.server.controls.remotes import Remote, read_remote
from magnitude.utils.log import log

ON, OFF, UNSTATED = "on", "off", "unstated"
_FORM = (
    "--against must look like MODEL=http://HOST:PORT/v1, with no password or query in the address, "
    "and then any of ,name=NAME ,speculation=on|off ,pid=N and ,key-env=VARIABLE"
)
_EXTRA = re.compile(
    r",\s*(?:name=(?P<name>\w[\w .+-]{0,39})|speculation=(?P<speculation>on|off)"
    r"|pid=(?P<pid>[1-9][0-9]{0,8}))\s*(?=,|$)",
    re.ASCII,
)
_STOP_SECONDS = 20


@frozen(kw_only=True, eq=False)
class Server:
    name: str
    remote: Remote
    speculation: str
    process: psutil.Process | None
    """If it runs on this computer."""
    version: str | None = None
    settings: Mapping[str, str | int] = field(factory=dict)

    @property
    def label(self) -> str:
        stated = self.speculation != UNSTATED
        return f"{self.name}, speculation {self.speculation}" if stated else self.name


def named_server(option: str) -> Server:
    extras = {k: v for found in _EXTRA.finditer(option) for k, v in found.groupdict().items() if v}
    remote = read_remote(_EXTRA.sub("", option), _FORM)
    try:
        process = psutil.Process(int(extras["pid"])) if "pid" in extras else None
    except psutil.Error:
        raise OptionError(f"--against names pid {extras['pid']}, which is not running") from None
    return Server(
        name=extras.get("name", "").strip() or remote.url.split("/")[2],
        remote=remote,
        speculation=extras.get("speculation", UNSTATED),
        process=process or listening_process(remote.url),
    )


@contextmanager
def own_server(model: str, options: EngineOptions) -> Iterator[Server]:
    """`magnitude serve`, as users run it, but with no prefixes on disk."""
    given = {k: v for k, v in asdict(options).items() if v is not None and k != "limits"}
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in given.items() if value]
    flags += "--port=0", "--disk-cache=off", "--unload-after=0"
    key = secrets.token_urlsafe()
    with subprocess.Popen(
        [sys.executable, "-P", "-m", "magnitude", "serve", *flags, "--", model],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.PIPE,
        env=os.environ | {"MAGNITUDE_API_KEY": key, "PYTHONIOENCODING": "utf-8"},
        encoding="utf-8",
        errors="replace",
    ) as process:
        try:
            assert process.stderr
            url, loaded = _started(process.stderr)
            # It logs each request, and would block on a full pipe.
            threading.Thread(target=deque, args=(process.stderr.buffer, 0), daemon=True).start()  # type: ignore[attr-defined]
            yield Server(
                name="Magnitude",
                remote=Remote("any", url, key),
                speculation=OFF if options.draft == "none" else ON,
                process=psutil.Process(process.pid),
                version=version("magnitude-engine"),
                settings={**given, "loaded": loaded},
            )
        finally:
            process.terminate()
            try:
                process.wait(_STOP_SECONDS)
            except subprocess.TimeoutExpired:
                process.kill()


def _started(lines: IO[str]) -> tuple[str, str]:
    """Its address, and what it says that it loaded."""
    line = loaded = ""
    for line in map(str.rstrip, lines):
        if found := re.fullmatch(r"Serving .* at (\S+)", line):
            return found[1], loaded
        if line.startswith("Loaded "):
            loaded = line.removeprefix("Loaded ")
        if not line.startswith("error: "):
            log.info("%s", line)
    raise MagnitudeError(line.removeprefix("error: ") or "Magnitude's server did not start")
