"""A scripted server, and a user with a throwaway home who runs real agents against it."""

import json
import os
import re
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from unittest.mock import patch

import psutil

from magnitude.connect.agent import Connection
from magnitude.connect.agents import AGENTS
from tests.cli.commands import REAL, environment
from tests.support.resources import ROOT

AGENTS_PATH = os.environ.get("MAGNITUDE_TEST_AGENTS")
ONE_TASK = {
    "pi": ["-p"],
    "opencode": ["run"],
    "hermes": ["-z"],
    "codex": ["exec", "--skip-git-repo-check", "--sandbox", "workspace-write"],
    "claude": ["--permission-mode", "acceptEdits", "-p"],
    "cline": [],
}
QUIET = dict.fromkeys(
    [
        "DO_NOT_TRACK",
        "PI_OFFLINE",
        *(f"OPENCODE_DISABLE_{name}" for name in ("AUTOUPDATE", "MODELS_FETCH", "SHARE")),
        *(f"OPENCODE_DISABLE_{name}" for name in ("LSP_DOWNLOAD", "DEFAULT_PLUGINS")),
        "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC",
        "CLINE_TELEMETRY_DISABLED",
        "CLINE_NO_AUTO_UPDATE",
    ],
    "1",
)
# A user's settings, which name another model, and turn off what has no variable.
OWN_SETTINGS = {
    "pi": '{\n  // mine\n  "providers": {}\n}\n',
    "opencode": '{\n  // mine\n  "$schema": "https://opencode.ai/config.json",\n'
    '  "model": "elsewhere/big",\n}\n',
    "hermes": "# mine\nmodel:\n  default: big\n  provider: elsewhere\n  base_url: ELSEWHERE\n"
    "model_catalog: {enabled: false}\nsecurity: {allow_lazy_installs: false}\n",
    "codex": '# mine\nmodel = "big"\ncheck_for_update_on_startup = false\n\n'
    "[analytics]\nenabled = false\n\n[feedback]\nenabled = false\n",
    "claude": '{"model": "big", "env": {"ANTHROPIC_MODEL": "big", "ANTHROPIC_AUTH_TOKEN": "my"}}',
    "cline": json.dumps(
        {"version": 1, "lastUsedProvider": "elsewhere", "modes": {}, "providers": {}}, indent=2
    ),
}


class Server:
    def __init__(self, folder, key):
        self.variables = {"MAGNITUDE_API_KEY": key} if key else {}
        self.journal, self.log = folder / "journal", folder / "log"

    @contextmanager
    def serving(self, model, context):
        command = [
            sys.executable,
            "-m",
            "tests.agents.scripted_server",
            self.journal,
            "serve",
            model,
        ]
        command += ["--port", "0", "--backend", "cpu", "--threads", "1", "--context", str(context)]
        command += ["--disk-cache", "0"]
        variables = environment(**self.variables)
        with (
            self.log.open("w") as log,
            subprocess.Popen(command, cwd=ROOT, env=variables, stderr=log) as process,
        ):
            try:
                while not (said := re.search(r"Serving .* at (\S+)", self.log.read_text())):
                    assert process.poll() is None, self.log.read_text()
                    time.sleep(0.2)
                self.url = said[1]
                yield self
            finally:
                process.terminate()

    def take_turns(self):
        """The requests since the last call, apart from side ones such as for a title."""
        requests = [json.loads(line) for line in self.journal.read_text().splitlines()]
        self.journal.unlink()
        return [request for request in requests if request["step"] != "aside"]


class User:
    """Has none of this shell's variables."""

    def __init__(self, agent, server, folder):
        self.agent, self.server = agent, server
        self.project, self.output = folder / "project", folder / "output"
        self.project.mkdir()
        self.variables = QUIET | server.variables | {"LANG": "C.UTF-8", "PWD": str(self.project)}
        self.variables |= {"HOME": str(folder / "home"), "PATH": f"{AGENTS_PATH}:{os.defpath}"}
        with patch.dict(os.environ, self.variables, clear=True):
            self.settings = AGENTS[agent].changes(Connection(server.url, "", 0))[0].path
        self.settings.parent.mkdir(parents=True)
        self.own_settings = OWN_SETTINGS[agent].replace("ELSEWHERE", f"{server.url}/elsewhere")
        self.settings.write_text(self.own_settings)
        server.journal.write_text("")

    def run(self, *command):
        with self.output.open("w") as file:
            streams = {"stdin": subprocess.DEVNULL, "stdout": file, "stderr": file}
            done = subprocess.run(
                command, cwd=self.project, env=self.variables, timeout=300, **streams
            )
        assert done.returncode == 0, self.output.read_text()[-3000:]
        return self.output.read_text()

    def connect(self, *arguments):
        return self.run(*REAL, "connect", self.agent, "--url", self.server.url, *arguments)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        # Some agents leave a background process. Only this user's have this home.
        for process in psutil.process_iter():
            with suppress(psutil.Error):
                if process.environ().get("HOME") == self.variables["HOME"]:
                    process.kill()
