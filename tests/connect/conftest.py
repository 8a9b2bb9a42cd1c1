import json
import os
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

MOVED = ["PI_CODING_AGENT_DIR", "XDG_CONFIG_HOME", "HERMES_HOME", "CODEX_HOME", "CLAUDE_CONFIG_DIR"]
MOVED += ["CLINE_DIR", "CLINE_DATA_DIR", "CLINE_PROVIDER_SETTINGS_PATH", "OPENCODE_CONFIG_CONTENT"]
posix_only = pytest.mark.skipif(os.name != "posix", reason="needs POSIX permissions or signals")


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    folder = tmp_path / "home"
    folder.mkdir()
    for name in [*MOVED, "MAGNITUDE_API_KEY", "no_proxy", "NO_PROXY"]:
        monkeypatch.delenv(name, raising=False)
    for name in ("HOME", "USERPROFILE", "LOCALAPPDATA"):
        monkeypatch.setenv(name, str(folder))
    monkeypatch.setenv("MAGNITUDE_HOME", str(tmp_path / "state"))
    return folder


class Listing(BaseHTTPRequestHandler):
    def do_GET(self):
        server = self.server
        server.paths.append(self.path)
        allowed = server.key is None or self.headers["Authorization"] == f"Bearer {server.key}"
        self.send_response(server.status if allowed else 401)
        self.send_header("Location", "/elsewhere")
        self.end_headers()
        with suppress(ConnectionError):
            self.wfile.write(server.body or json.dumps({"data": server.models}).encode())

    def log_message(self, *_):
        pass


@pytest.fixture
def server():
    """Lists its `models`, or answers with `status` and `body`."""
    with HTTPServer(("127.0.0.1", 0), Listing) as server:
        server.models = [{"id": "owner/model:q4", "context_length": 100_000}]
        server.key, server.status, server.body, server.paths = None, 200, None, []
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()
