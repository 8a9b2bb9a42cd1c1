import json
import os
import re
import subprocess
import sys
from importlib.metadata import version

import pytest

from magnitude.loader.options import EngineOptions
from tests.cli.commands import REAL, finish


def test_the_version():
    assert finish("--version", program=REAL).stdout == f"magnitude {version('magnitude-engine')}\n"


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs /dev/full")
@pytest.mark.parametrize("option", ["--version", "--help"])
def test_output_to_a_full_disk(option):
    with open("/dev/full", "w") as full:
        done = subprocess.run([*REAL, option], stdout=full, stderr=subprocess.PIPE, text=True)
    assert (done.returncode, done.stderr) == (1, "error: No space left on device\n")


def test_help_imports_nothing_heavy():
    done = finish("run", "--help", program=[sys.executable, "-X", "importtime", *REAL[1:]])
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "--max-tokens" in done.stdout and "--memory" in done.stdout and "typer" in imported
    assert not imported & {"numpy", "uvicorn", "jinja2", "tokenizers", "huggingface_hub", "rich"}


def test_engine_options_reach_the_loader():
    given = {
        "backend": "a",
        "kv": "b",
        "quantize": "c",
        "draft": "D",
        "context": 9,
        "threads": 3,
        "memory": "2GB",
    }
    done = finish("bench", "missing", *(f"--{name}={value}" for name, value in given.items()))
    assert repr(EngineOptions(**given)) in done.stderr
    assert "draft='none'" in finish("bench", "missing").stderr


def test_a_bad_engine_option():
    done = finish("tune", "echo", "--memory", "lots")
    assert done.returncode == 1 and re.fullmatch("error: memory must be .*\n", done.stderr)


def test_bench_as_json():
    counts = {"prompt": 8, "generate": 4, "depth": 5, "parallel": 2, "repeat": 1}
    done = finish("bench", "babbling", "--json", *(f"--{k}={v}" for k, v in counts.items()))
    result = json.loads(done.stdout)
    assert result.items() >= counts.items()
    assert min(result["prefill_tok_s"], result["decode_tok_s"], result["peak_memory_bytes"]) > 0


def test_bench_as_a_table():
    done = finish("bench", "babbling", "--prompt", "0", "--generate", "4")
    assert re.search(r"decode 4 +[\d.]+ tok/s", done.stdout) and "prefill" not in done.stdout


def test_tune_shows_the_gains():
    rows = [line.split() for line in finish("tune", "echo").stdout.splitlines()]
    assert ["matvec", "3.000", "2.000", "1.50x", "5", "1", "rows=8"] in rows
    assert ["decode", "100.0", "125.0", "1.25x"] in rows


def test_plugins_include_one_that_fails(tmp_path):
    package = tmp_path / "broken-1.0.dist-info"
    package.mkdir()
    (package / "METADATA").write_text("Name: broken\nVersion: 1.0\n")
    (package / "entry_points.txt").write_text("[magnitude]\nbroken = no_such_module\n")
    where = {"program": REAL, "PYTHONPATH": str(tmp_path)}
    listed = {p["name"]: p for p in json.loads(finish("plugins", "--json", **where).stdout)}
    assert listed["backend_reference"]["provides"] == {"backends": ["reference"]}
    assert "no_such_module" in listed["broken"]["error"]
    table = finish("plugins", **where).stdout
    assert "backends: reference" in table and re.search("broken +broken 1.0 +failed: ", table)
