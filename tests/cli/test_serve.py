import signal
import socket

import openai
import pytest

from tests.cli.commands import REAL, client_of, finish, posix_only, start
from tests.support.resources import SMOL

QUESTION = [{"role": "user", "content": "What is the capital of France?"}]


def test_a_real_model_streams_a_sensible_answer():
    with (
        start("serve", SMOL, "--port", "0", program=REAL, MAGNITUDE_TUNE_SECONDS="3") as server,
        client_of(server) as client,
    ):
        request = {"model": SMOL, "messages": QUESTION, "temperature": 0, "max_tokens": 100}
        choices = [c.choices[0] for c in client.chat.completions.create(**request, stream=True)]
        whole = client.chat.completions.create(**request).choices[0]
    pieces = [choice.delta.content for choice in choices if choice.delta.content]
    assert len(pieces) > 1 and "Paris" in "".join(pieces)
    assert ("".join(pieces), choices[-1].finish_reason) == (whole.message.content, "stop")


@posix_only
@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_stops_the_server_cleanly_mid_stream(signal_number):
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
