"""`magnitude serve` in a process of its own, on a GPU that another program fills."""

import json
import re
from concurrent.futures import ThreadPoolExecutor

import httpx

from tests.cli.commands import REAL, start
from tests.core.tiny import write_tiny
from tests.cuda.filling import filled

ASKED = {"temperature": 0, "max_tokens": 24}


def chat(text):
    return ASKED | {"messages": [{"role": "user", "content": text}]}


def test_auto_serves_on_the_gpu_and_outlives_its_filling_up(real_gpu, tmp_path):
    model = write_tiny(tmp_path / "tiny.gguf")
    with start("serve", model, "--port", "0", "--disk-cache", "off", program=REAL) as server:
        said = ""
        while not (address := re.search(r"Serving .* at (\S+)", said)):
            said += (line := server.stderr.readline())
            assert line, said
        assert real_gpu.name in said
        with httpx.Client(base_url=address[1], trust_env=False, timeout=120) as client:

            def answer(text):
                response = client.post("chat/completions", json=chat(text))
                return response.raise_for_status().json()["choices"][0]["message"]["content"]

            with filled(real_gpu):
                refused = client.post("chat/completions", json=chat("hello"))
            assert refused.status_code == 500
            assert "GPU is out of memory" in refused.json()["error"]["message"]

            alone = answer("hello")
            with ThreadPoolExecutor(8) as pool:
                assert [*pool.map(answer, ["hello"] * 8)] == [alone] * 8
            events = client.post("chat/completions", json=chat("hello") | {"stream": True}).text
            chunks = [json.loads(each) for each in re.findall(r"^data: (\{.*)", events, re.M)]
            assert "".join(c["choices"][0]["delta"].get("content") or "" for c in chunks) == alone
