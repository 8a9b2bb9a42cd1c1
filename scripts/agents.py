#!/usr/bin/env python3
"""Install the real coding agents, then have each do a task on the server. For Linux and macOS."""

import argparse
import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from environment import PYTHON, ROOT, get_llama_cpp, install, run, say

PACKAGES = {
    "pi": ("@earendil-works/pi-coding-agent", "1.10.0"),
    "opencode": ("opencode-ai", "1.19.5"),
    "hermes": ("hermes-agent", "0.19.0"),
    "codex": ("@openai/codex", "0.177.3"),
    "claude": ("@anthropic-ai/claude-code", "2.1.358"),
    "cline": ("cline", "3.0.76"),
}
OLDEST_NODE = (22, 19)
ONLY_LOOPBACK = ["unshare", "-rn", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]


def output(*command: str) -> str:
    """Empty if the command fails."""
    try:
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout
    except (OSError, subprocess.CalledProcessError):
        return ""


def get_tools(folder: Path) -> list[str]:
    """The folders that hold Node and ripgrep. Some agents would download the second themselves."""
    os.environ["PATH"] = f"{folder / 'bin'}{os.pathsep}{os.environ['PATH']}"
    node = tuple(map(int, re.findall(r"\d+", output("node", "--version"))))
    if node < OLDEST_NODE or not shutil.which("rg"):
        if not shutil.which("micromamba"):
            sys.exit("The agents need Node 22.19 or newer and ripgrep, or micromamba to get them.")
        run(
            "micromamba", "create", "-qy", "-p", folder, "-c", "conda-forge", "nodejs=22", "ripgrep"
        )
    return [os.path.dirname(shutil.which(program) or "") for program in ("node", "rg")]


def get_agent(name: str, folder: Path, latest: bool) -> str:
    """Returns the folder that holds its command."""
    package, version = PACKAGES[name]
    prefix = folder / f"{name}-{'latest' if latest else version}"
    if latest or not (prefix / "bin" / name).exists():
        say(f"Installing {package} ...")
        if name == "hermes":
            run(sys.executable, "-m", "venv", prefix)
            run(
                prefix / "bin/pip", "install", "-qU", package if latest else f"{package}=={version}"
            )
        else:
            wanted = f"{package}@{'latest' if latest else version}"
            run("npm", "install", "--global", "--no-audit", "--no-fund", "--prefix", prefix, wanted)
    return str(prefix / "bin")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other options go to pytest.")
    parser.add_argument("--agent", action="append", choices=PACKAGES, help="only this; repeatable")
    parser.add_argument("--folder", type=Path, help="keep the installations here, to use again")
    parser.add_argument("--latest", action="store_true", help="instead of the versions that passed")
    parser.add_argument("--python", help="one with Magnitude's test extra, instead of .venv's")
    options, for_pytest = parser.parse_known_args()
    names = options.agent or list(PACKAGES)
    if not options.python:
        install("test")
    python = options.python or str(PYTHON)
    with tempfile.TemporaryDirectory(prefix="magnitude-agents-") as scratch:
        folder = (options.folder or Path(scratch)).absolute()
        tools = get_tools(folder / "tools")
        agents = [get_agent(name, folder, options.latest) for name in names]
        # Download the template and the vocabulary while there is a network.
        get_llama_cpp(python)
        run(python, "-m", "tests.support.resources", cwd=ROOT)
        isolation = ONLY_LOOPBACK if output(*ONLY_LOOPBACK, "echo", "works") else []
        if not isolation:
            say("This system has no network namespaces, so the agents can reach the internet.")
        variables = {
            "MAGNITUDE_TEST_AGENTS": os.pathsep.join(agents + tools),
            "HF_HUB_OFFLINE": "1",
        }
        command = [
            python,
            "-m",
            "pytest",
            "tests/agents",
            "-v",
            "-k",
            " or ".join(f"{name}-" for name in names),
        ]
        return subprocess.call(
            [*isolation, *command, *for_pytest], cwd=ROOT, env=os.environ | variables
        )


if __name__ == "__main__":
    sys.exit(main())
