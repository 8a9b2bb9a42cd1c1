"""The example plugin and a remote model, through `magnitude serve` on real weights."""

import json
import re
import runpy
import tomllib
from contextlib import ExitStack
from types import SimpleNamespace

import anthropic
import pytest

from tests.cli.commands import REAL, client_of, finish, start
from tests.server.talks import TALKS
from tests.support.resources import ROOT, SMOL

EXAMPLE = ROOT / "examples/magnitude-controls"
KEY = "far-Zq81xv0PLm3nB7"
SYSTEM = "You are a helpful assistant who knows geography, and answers in one sentence. " * 4
OPTIONS = ("--port=0", "--disk-cache=off", "--threads=1", "--context=2048", "--backend=cpu")


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    """What pip would leave, without the time that it takes."""
    folder = tmp_path_factory.mktemp("controls")
    project = tomllib.loads((EXAMPLE / "pyproject.toml").read_text())["project"]
    [(name, module)] = project["entry-points"]["magnitude"].items()
    (folder / f"{module}.py").write_bytes((EXAMPLE / f"{module}.py").read_bytes())
    (info := folder / f"{module}-{project['version']}.dist-info").mkdir()
    (info / "METADATA").write_text(f"Name: {project['name']}\nVersion: {project['version']}\n")
    (info / "entry_points.txt").write_text(f"[magnitude]\n{name} = {module}\n")
    return str(folder)


def serving(stack, *options, api_key="unused", **variables):
    server = stack.enter_context(
        start("serve", SMOL, *OPTIONS, *options, program=REAL, **variables)
    )
    client = stack.enter_context(client_of(server, api_key))
    url, http = str(client.base_url).removesuffix("/v1/"), {"trust_env": False}
    claude = anthropic.Anthropic(
        base_url=url, api_key=api_key, http_client=anthropic.DefaultHttpxClient(**http)
    )

    def next_line(pattern):
        for line in server.stderr:
            assert KEY not in line
            if found := re.search(pattern, line):
                return found

    claude = stack.enter_context(claude)
    return SimpleNamespace(client=client, claude=claude, url=url, next_line=next_line)


def test_the_examples_own_tests_pass(installed, monkeypatch):
    monkeypatch.syspath_prepend(installed)
    found = runpy.run_path(str(EXAMPLE / "test_controls.py"))
    assert len([test() for name, test in found.items() if name.startswith("test_")]) == 4


def test_the_command_line_lists_them_and_refuses_other_names(installed):
    listing = json.loads(finish("plugins", "--json", PYTHONPATH=installed).stdout)
    [provides] = [plugin["provides"] for plugin in listing if plugin["name"] == "controls"]
    assert provides["inline_tools"] == ["calculate"]
    done = finish("serve", "echo", "--port=0", "--enable=calculator", PYTHONPATH=installed)
    assert done.returncode == 1 and "(installed: battery, calculate, no-emoji)" in done.stderr


@pytest.mark.full
def test_the_example_on_real_weights(installed):
    enabled = [f"--enable={name}" for name in ("calculate", "no-emoji", "battery")]
    with ExitStack() as stack:
        site = serving(stack, *enabled, PYTHONPATH=installed)
        for talk in TALKS.values():
            turn = talk(site, True).say("What is 1234 * 5678?").ask(limit=60, force="calculate")
            assert not turn.calls and site.next_line("POST.*")[0].count("inline calls")
        prompt = "🌍🌍🌍🌍🌍🌍🌍🌍🌍🌍🌍🌍"
        body = {"prompt": prompt, "temperature": 0, "logprobs": 1, "max_tokens": 8}
        [choice] = site.client.post("/completions", body=body, cast_to=object)["choices"]
        assert "🌍" not in choice["text"] and "\\xf0" in "".join(
            choice["logprobs"]["top_logprobs"][0]
        )


@pytest.mark.full
def test_a_conversation_goes_to_a_second_server_and_back():
    with ExitStack() as stack:
        far = serving(stack, api_key=KEY, MAGNITUDE_API_KEY=KEY)
        site = serving(stack, f"--remote=smol={far.url},key-env=FAR_KEY", FAR_KEY=KEY)
        for protocol, kind in TALKS.items():
            talk, turns = kind(site, True, system=f"{protocol}. {SYSTEM}"), []
            for talk.model, land in [(SMOL, "France"), ("remote:smol", "Italy"), (SMOL, "Spain")]:
                turns.append(talk.say(f"What is the capital of {land}?").ask(limit=40))
                if talk.model != SMOL:
                    assert far.next_line("POST /v1/chat/completions 200")
                    assert int(site.next_line(r"remote turn .*: (\d+) cached")[1]) > 60
            assert all(c in t.text for c, t in zip(["Paris", "Rome", "Madrid"], turns, strict=True))
            assert turns[2].cached_tokens >= turns[1].prompt_tokens + turns[1].generated_tokens
