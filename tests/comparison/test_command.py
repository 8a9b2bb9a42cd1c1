import json
from xml.etree import ElementTree

import psutil
import pytest

from tests.cli.commands import REAL, finish
from tests.comparison.test_measuring import TEXT
from tests.core.tiny import write_tiny


@pytest.fixture
def bench(tmp_path):
    model, text = write_tiny(tmp_path / "tiny.gguf"), tmp_path / "text.txt"
    text.write_text(TEXT)
    yield lambda *flags: finish("bench", str(model), f"--text={text}", *flags, program=REAL)
    running = (p.info["cmdline"] or () for p in psutil.process_iter(["cmdline"]))
    assert not any(str(model) in command for command in running)


@pytest.mark.full
def test_a_whole_comparison(bench, other, tmp_path):
    flags = "--contexts=200,400 --repeat=2 --generate=16 --agents=2 --turns=2 --backend=cpu --json"
    against = f"--against=m={other.url},name=Other,speculation=off"
    done = bench(*flags.split(), against, f"--plot={tmp_path / 'plot.svg'}")
    assert done.returncode == 0, done.stderr
    result = json.loads(done.stdout)
    plain, theirs, drafting = result["servers"]
    assert (theirs["label"], theirs["version"]) == ("Other, speculation off", "b1234")
    assert plain["settings"]["loaded"].endswith("draft none.")
    assert drafting["settings"]["loaded"].endswith("draft suffix.")
    assert len(result["results"]) == 3 * 2 * 3
    for each in (r for r in result["results"] if r["server"] != theirs["label"]):
        prompt, cached = (each["figures"][f"{kind}_tokens"] for kind in ("prompt", "cached"))
        assert len(prompt["samples"]) == 2 and prompt["low"] > each["context"]
        if each["task"] == "agents":
            assert cached["low"] > each["context"] / 2
        else:
            assert cached["high"] < 20
    texts = {"".join(node.itertext()) for node in ElementTree.parse(tmp_path / "plot.svg").iter()}
    assert {server["label"] for server in result["servers"]} <= texts


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--depth=5", "--depth does not go with --text"),
        ("--plot=plot.txt", "ends in .svg"),
        ("--speculation=maybe", "must be off, on or off,on"),
        ("--kv=k2", "error: kv on this backend"),
    ],
)
def test_refusals(flag, message, bench):
    done = bench(flag)
    assert done.returncode == 1 and message in done.stderr and done.stderr.count("error:") == 1


def test_servers_are_not_compared_without_a_text(other):
    done = finish("bench", "echo", f"--against=m={other.url}")
    assert "--against needs --text" in done.stderr and not other.asked
