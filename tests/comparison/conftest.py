import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

USAGE = {
    "prompt_tokens": 100,
    "completion_tokens": 11,
    "prompt_tokens_details": {"cached_tokens": 20},
}
STREAM = [
    {"choices": [{"delta": {"role": "assistant", "content": None}}]},
    {"choices": [{"delta": {"reasoning_content": "Hm. "}}], "system_fingerprint": "b1234"},
    {"choices": [{"delta": {"content": "Yes."}}]},
    {"choices": [], "usage": USAGE},
]


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.asked.append((self.path, self.headers["Authorization"], body))
        self.send_response(self.server.status)
        self.end_headers()
        for chunk in self.server.stream:
            self.wfile.write(f"data: {json.dumps(chunk)}\r\n\r\n".encode())
        self.wfile.write(b"data: [DONE]\n\n")

    def log_message(self, *_):
        pass


@pytest.fixture
def other():
    """Another engine's server."""
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        server.asked, server.status, server.stream = [], 200, STREAM
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()
