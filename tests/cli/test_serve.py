import json
import signal
import socket
import sys
import threading
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress

import openai
import psutil
import pytest
from tokenizers import Tokenizer

from magnitude.kvcache.disk_folder import location
from magnitude.server.http.connections import _raise_descriptor_limit
from tests.cli.commands import FAKE, REAL, client_of, finish, posix_only, start
from tests.engine.traces import traces
from tests.server.conftest import eventually
from tests.support.resources import SMOL, hub_folder

QUESTION = [{"role": "user", "content": "What is the capital of France?"}]


@posix_only
def test_a_real_models_prefix_survives_a_restart_and_leaves_no_text():
    messages = [{"role": "system", "content": f"{uuid.uuid4()}. Be helpful. " * 4}, *QUESTION]
    answers = []
    for size in ("1GB", "1GB", "off"):
        with (
            start("serve", SMOL, "--port", "0", "--disk-cache", size, program=REAL) as server,
            client_of(server) as client,
        ):
            request = {"model": SMOL, "messages": messages, "temperature": 0, "max_tokens": 20}
            answers.append(client.chat.completions.create(**request))
            server.terminate()
            assert server.wait(60) == 0
    assert all("Paris" in answer.choices[0].message.content for answer in answers)
    cached = [answer.usage.prompt_tokens_details.cached_tokens for answer in answers]
    assert cached == [0, answers[0].usage.prompt_tokens - 1, 0]
    tokenizer = Tokenizer.from_file(str(hub_folder() / "tokenizer.json"))
    for text in (message["content"] for message in messages):
        assert not traces(location(), tokenizer.encode(text).ids[:12], text[:36])


@posix_only
def test_a_signal_interrupts_a_load():
    with start("serve", "stuck", "--port", "0") as server:
        assert server.stderr.readline().startswith("loading")
        server.terminate()
        assert (server.wait(60), server.stderr.read()) == (0, "")


def test_a_bad_disk_cache_size():
    done = finish("serve", "echo", "--port", "0", "--disk-cache", "lots")
    assert done.returncode == 1 and "--disk-cache must be off or a size" in done.stderr


@posix_only
@pytest.mark.parametrize("name", ["SIGINT", "SIGTERM", "SIGHUP"])
def test_a_signal_stops_the_server_cleanly_mid_stream(name):
    signal_number = getattr(signal, name)
    if name == "SIGHUP" and signal.getsignal(signal_number) is signal.SIG_IGN:
        pytest.skip("the tests run under nohup")
    with (
        start("serve", "endless", "--port", "0", MAGNITUDE_API_KEY="secret") as server,
        client_of(server, "secret") as client,
    ):
        with pytest.raises(openai.AuthenticationError):
            client.with_options(api_key="wrong").models.list()
        stream = client.chat.completions.create(model="m", messages=QUESTION, stream=True)
        next(stream)
        server.send_signal(signal_number)
        with pytest.raises(openai.APIError, match="shutting down"):
            list(stream)
        assert server.wait(60) == 0
        assert [line.split()[0] for line in server.stderr] == ["GET", "POST"]


def test_a_busy_port_fails_before_loading():
    with socket.create_server(("127.0.0.1", 0)) as other:
        done = finish("serve", "echo", "--port", str(other.getsockname()[1]))
    (line,) = done.stderr.splitlines()
    assert done.returncode == 1 and "already in use" in line


def test_a_model_that_fails_to_load_gives_one_safe_line():
    done = finish("serve", "missing", "--port", "0")
    assert (done.returncode, done.stderr.splitlines()[1:]) == (1, ["error: no such model \\x1b[2J"])


@contextmanager
def serving_under(limit, model, *options, program=FAKE, **variables):
    """A server and its client. `limit` holds the arguments of `ulimit`."""
    limited = ["sh", "-c", f'ulimit {limit} && exec "$@"', "sh", *program]
    with (
        start("serve", model, "--port", "0", *options, program=limited, **variables) as server,
        client_of(server) as client,
    ):
        log = threading.Thread(target=server.stderr.read)  # A full pipe would stop the server.
        log.start()
        try:
            yield server, client
        finally:
            server.kill()
            log.join()


@posix_only
@pytest.mark.parametrize(("limit", "least"), [("-Sn 256", 256), ("-n 256", 170)])
def test_a_full_queue_as_the_first_traffic_under_a_low_descriptor_limit(limit, least):
    body = json.dumps({"messages": QUESTION, "stream": True, "max_tokens": 1})
    head = f"POST /v1/chat/completions HTTP/1.0\r\nContent-Length: {len(body)}\r\n\r\n"
    with serving_under(limit, "babbling") as (_, client), ExitStack() as stack:
        address, answers = ("127.0.0.1", client.base_url.port), []
        _raise_descriptor_limit()
        streams = [stack.enter_context(socket.create_connection(address)) for _ in range(256)]
        for stream in streams:
            with suppress(ConnectionError):
                stream.sendall((head + body).encode())
        for stream in streams:
            with suppress(ConnectionError), stream.makefile("rb") as file:
                answers += filter(None, [file.read()])
        assert len(answers) >= least and all(b"data: [DONE]" in answer for answer in answers)
        assert client.chat.completions.create(model="m", messages=QUESTION, max_tokens=1).choices


@pytest.mark.skipif(sys.platform != "linux", reason="other systems count freed pages as resident")
def test_memory_returns_after_bursts_of_large_bodies():
    def send(text):
        with suppress(openai.APIStatusError):  # The prompt is too long, or the server is busy.
            messages = [{"role": "user", "content": text}]
            client.chat.completions.create(model="m", messages=messages, max_tokens=1)

    with serving_under("-c 0", "babbling") as (server, client), ThreadPoolExecutor(8) as threads:
        send("Hello")
        memory = psutil.Process(server.pid).memory_info
        before = memory().rss
        list(threads.map(send, ["x" * 12_000_000] * 16))
        assert eventually(lambda: memory().rss < before + 60_000_000)


@posix_only
def test_a_cached_model_is_served_when_no_file_can_be_written():
    for limit in ("-c 0", "-f 0"):
        with serving_under(limit, SMOL, "--backend", "cpu", program=REAL) as (_, client):
            request = {"model": SMOL, "messages": QUESTION, "temperature": 0, "max_tokens": 20}
            assert "Paris" in client.chat.completions.create(**request).choices[0].message.content
