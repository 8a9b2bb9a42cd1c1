import threading

import pytest
from huggingface_hub import constants

from magnitude.checkpoint.hub import retries
from tests.checkpoint.mock_hub import MockHub, point_client_at


@pytest.fixture
def hub(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(constants, "HF_HOME", str(tmp_path))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
    monkeypatch.setattr(retries, "PAUSES", (0,) * len(retries.PAUSES))
    with MockHub(tmp_path / "remote") as server:
        point_client_at(server.url, monkeypatch)
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()
