"""Two processes on loopback, as two machines."""

import os
import signal
import socket
import sys
from contextlib import ExitStack, contextmanager

import openai
import pytest

import magnitude
from tests.cli.commands import REAL, client_of, posix_only, start
from tests.core.tiny import write_tiny
from tests.server.conftest import ALLOW_COMPLETIONS

pytest.importorskip("torch")
pytestmark = ALLOW_COMPLETIONS

ASKED = {"model": "tiny", "prompt": "once upon a time " * 12, "temperature": 0, "max_tokens": 20}
SERVING = "--devices", "torchrun", "--port", "0", "--threads", "1", "--kv", "k8v4"
LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo"} if sys.platform == "linux" else {}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_tiny(tmp_path_factory.mktemp("machines") / "tiny.gguf")


@pytest.fixture(scope="module")
def expected(model):
    with magnitude.load(model, backend="cpu", kv="k8v4", threads=1) as engine:
        return engine.generate(ASKED["prompt"], temperature=0, max_tokens=20).text


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as unused:
        return str(unused.getsockname()[1])


@contextmanager
def ranks(*models, first=None):
    """With the variables that torchrun sets on separate machines, where none ends another."""
    commands = [("serve", each, *SERVING) for each in models]
    commands[0] = first or commands[0]
    shared = {
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": free_port(),
        "WORLD_SIZE": str(len(models)),
    }
    with ExitStack() as stack:
        yield [
            stack.enter_context(start(*command, program=REAL, RANK=str(rank), **shared, **LOOPBACK))
            for rank, command in enumerate(commands)
        ]


def test_the_output_is_the_same_and_a_lost_machine_fails_requests(model, expected):
    with ranks(model, model) as (first, second), client_of(first) as client:
        for cached in (False, True):
            answer = client.completions.create(**ASKED)
            assert answer.choices[0].text == expected
            assert bool(answer.usage.prompt_tokens_details.cached_tokens) == cached
        second.kill()
        second.wait()
        assert "Running layers 1-1" in second.stderr.read()
        for _ in range(2):
            with pytest.raises(openai.InternalServerError, match="machine 1 was lost"):
                client.completions.create(**ASKED, timeout=60)
        first.terminate()
        assert first.wait(60) == 0


@pytest.mark.full
@posix_only
def test_a_machine_that_falls_silent_is_lost_too(model):
    with ranks(model, model) as (first, second), client_of(first) as client:
        os.kill(second.pid, signal.SIGSTOP)
        with pytest.raises(openai.InternalServerError, match="silent for 15 s"):
            client.completions.create(**ASKED, timeout=60)


@pytest.mark.full
def test_a_machine_with_another_model_is_refused_and_both_end(model, tmp_path):
    other = write_tiny(tmp_path / "tiny.gguf", scales={"attn_v": 2})
    with ranks(model, other) as (first, second):
        assert first.wait(120) == 1
        assert "machine 1: it has another model" in first.stderr.read()
        assert second.wait(60) == 0


@pytest.mark.full
def test_the_first_machine_may_run_another_command(model):
    command = "bench", model, "--devices=torchrun", "--threads=1", "--prompt=8", "--generate=2"
    with ranks(model, model, first=command) as (first, second):
        assert first.wait(120) == second.wait(60) == 0
        assert "on machine 1" in first.stdout.read()


@pytest.mark.full
def test_the_others_end_when_the_first_is_killed(model):
    with ranks(model, model) as (first, second), client_of(first):
        first.kill()
        assert second.wait(60) == 1
        assert second.stderr.readlines()[-1].startswith("error: machine 0 was lost")


@pytest.mark.full
def test_torchrun_starts_it(model, expected):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2"]
    torchrun += ["--master-addr", "127.0.0.1", "--master-port", free_port(), "-m", "magnitude"]
    with start("serve", model, *SERVING, program=torchrun, **LOOPBACK) as both:
        try:
            with client_of(both) as client:
                assert client.completions.create(**ASKED).choices[0].text == expected
        finally:
            both.terminate()  # Killing it would leave its processes behind.
            both.wait(60)
