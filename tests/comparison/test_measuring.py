import os
from contextlib import closing
from itertools import count
from types import SimpleNamespace

import psutil
import pytest

from magnitude.bench.serving import client, servers
from magnitude.bench.serving.compare import _settings
from magnitude.bench.serving.servers import BenchServer, named_server
from magnitude.bench.serving.workloads import Sizes, Workloads, copied_share
from magnitude.errors import MagnitudeError, OptionError
from tests.comparison.conftest import STREAM, USAGE
from tests.support.fake_model import fake_model

TEXT = " ".join(f"This is sentence {number}." for number in range(2000))


def workloads(longest=200):
    return Workloads(TEXT, fake_model().tokenizer, Sizes(generate=9, agents=3, turns=2), longest)


def run(option, work):
    with closing(client.Client(named_server(option))) as asking:
        return work(asking)


def test_rates_on_a_clock_that_ticks_when_it_is_read(other, monkeypatch):
    ticks = (2.0 * tick for tick in count())
    monkeypatch.setattr(client, "time", SimpleNamespace(perf_counter=ticks.__next__))
    figures = run(f"m={other.url}", workloads().repeat(200))
    assert (figures["first_token_s"], figures["prefill_tok_s"]) == (2, (100 - 20) / 2)
    assert figures["decode_tok_s"] == (11 - 1) / 2


def test_servers_get_the_same_words_and_no_run_starts_as_another_did(other):
    maker = workloads()
    for work in (first := maker.prose(200), first, maker.prose(200), workloads().prose(200)):
        run(f"m={other.url}", work)
    bodies = [body for _, _, body in other.asked]
    assert bodies[0] == bodies[1]
    assert len({body["messages"][0]["content"][:20] for body in bodies}) == 3


def test_agents_share_a_prefix_and_replay_their_own_answers(other):
    figures = run(f"m={other.url}", workloads().agents(200))
    histories = [body["messages"] for _, _, body in other.asked]
    assert sorted(map(len, histories)) == [2, 2, 2, 4, 4, 4]
    assert len({messages[0]["content"] for messages in histories}) == 1
    assert len({messages[-1]["content"] for messages in histories}) == 6
    assert {messages[2]["content"] for messages in histories if messages[2:]} == {"Yes."}
    assert figures["peak_memory_bytes"] == pytest.approx(
        servers.held_bytes(psutil.Process()), rel=0.2
    )


@pytest.mark.skipif(os.name != "posix", reason="runs a shell script")
def test_memory_includes_what_the_process_holds_on_gpus(tmp_path, monkeypatch):
    rows = f"{os.getpid()}, 50000\n1, 70000\n{os.getpid()}, [N/A]\n{os.getpid()}, 30000"
    (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\necho '{rows}'\n")
    (tmp_path / "nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    assert servers._gpu_bytes({os.getpid()}) == 80000 << 20


def test_the_share_that_was_copied():
    passage, fresh = "a b c d e f g h", " ".join(map(str, range(8)))
    assert [copied_share(passage, text) for text in (passage, fresh, "a b")] == [1, 0, None]


@pytest.mark.parametrize(
    ("status", "stream", "message"),
    [
        (401, [{"error": "sk-secret is wrong"}], r"answered 401: .*\.\.\. is wrong"),
        (200, [*STREAM[:2], {"error": {"message": "out of memory"}}], "failed: .*out of memory"),
        (200, STREAM[:-1], "does not report usage"),
        (200, [[1]], "did not answer with a stream"),
        (200, [{"usage": USAGE | {"prompt_tokens": "many"}}], "did not answer with a stream"),
    ],
)
def test_a_server_that_misbehaves_is_named(status, stream, message, other, monkeypatch):
    monkeypatch.setenv("KEY", "sk-secret")
    other.status, other.stream = status, stream
    with pytest.raises(MagnitudeError, match=f"^Other, speculation on {message}"):
        run(f"m={other.url}, name=Other,key-env=KEY,speculation=on", workloads().repeat(200))
    assert other.asked[0][:2] == ("/v1/chat/completions", "Bearer sk-secret")


def test_secrets_in_a_servers_command_are_not_published(other):
    words = "serve --api-key sk-1 -t 2 --hf-token=hf-2 -hft hf-3 -m https://me:pw@host/m".split()  # noqa: SIM905
    process, remote = SimpleNamespace(cmdline=lambda: words), named_server(f"m={other.url}").remote
    command = _settings(BenchServer(name="", remote=remote, speculation="", process=process))[
        "command"
    ]
    assert command.split()[3:5] == ["-t", "2"]
    assert not any(secret in command for secret in ("sk-1", "hf-2", "hf-3", "pw"))


@pytest.mark.parametrize("option", ["{}", "m={},speculation=yes", "m={},pid=x", "m={}?key=1"])
def test_a_malformed_server_is_refused(option, other):
    with pytest.raises(OptionError, match="--against must look like"):
        named_server(option.format(other.url))


def test_a_short_text_is_refused():
    with pytest.raises(OptionError, match="too few for a context of 1000000"):
        workloads(10**6)
