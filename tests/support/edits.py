"""Variations on a checkpoint that is checked in full elsewhere, and quick ways to run them."""

import re
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pytest
from attrs import evolve

from benchmarks.shapes import model_config
from benchmarks.synth_gguf import write_gguf
from magnitude.api import Paged
from magnitude.catalog.resolve import open_checkpoint
from magnitude.interfaces.registry import installed
from tests.support.full_size import build_graph
from tests.support.graphs import compiled, relative_error, run_chunks
from tests.support.parity import exactness

_temporary = cache(TemporaryDirectory)


def scratch():
    """A folder for models that several test files share. It is removed when the tests end."""
    return Path(_temporary(prefix="magnitude-tests-").name)


def by_default(chosen, among, others=pytest.mark.full):
    """Parameters of which only the chosen run without `--full`."""
    return [name if name in chosen else pytest.param(name, marks=others) for name in among]


def with_settings(path, changes):
    """Changes the text model's settings. GGUF keys go without their family; None removes a key."""
    checkpoint = open_checkpoint(path)
    config = dict(checkpoint.config)
    if checkpoint.container == "gguf":
        config |= {f"{checkpoint.family}.{key}": value for key, value in changes.items()}
    elif "text_config" in config:
        config["text_config"] = config["text_config"] | changes
    else:
        config |= changes
    return evolve(checkpoint, config=config)


def with_values(path, pattern, change):
    """Applies `change` to each float32 tensor whose name matches."""

    def changed(stored):
        rows = stored.read(0, int(np.prod(stored.shape[:-1])))
        values = np.ascontiguousarray(change(rows.view("<f4").reshape(stored.shape)), "<f4")
        raw = values.view(np.uint8).reshape(rows.shape)
        return evolve(stored, read=lambda start, stop: raw[start:stop])

    checkpoint = open_checkpoint(path)
    found = {name: changed(t) for name, t in checkpoint.tensors.items() if re.search(pattern, name)}
    assert found, f"no tensor matches {pattern}"
    return evolve(checkpoint, tensors={**checkpoint.tensors, **found})


def one_pass_logits(checkpoint, tokens, backend="reference"):
    """`checkpoint` may be a path."""
    opened = checkpoint if hasattr(checkpoint, "tensors") else open_checkpoint(checkpoint)
    with compiled(backend, build_graph(opened), kv=exactness(backend)[0], threads=None) as executor:
        return run_chunks(executor, tokens)["logits"]


def assert_same_logits(tiny, checkpoint, backend="reference"):
    logits = one_pass_logits(checkpoint, tiny.tokens, backend)
    assert relative_error(logits, tiny.logits) <= exactness(backend)[1]


def error_of(tiny, checkpoint):
    return relative_error(one_pass_logits(checkpoint, tiny.tokens), tiny.logits)


def assert_noticed(tiny, checkpoint):
    """The error is beyond what parity allows on any backend, so this mistake could not pass."""
    assert error_of(tiny, checkpoint) > 2e-2


def token_bytes(graph, backend, kv):
    """What each further token takes on a backend, scales and padding included."""
    device = installed().backends[backend].open(1)
    format = next(format for format in device.kv_formats if format.name == kv)
    pages = device.footprint(graph, format).pages
    return sum(size / kind.page_tokens for kind, size in pages if isinstance(kind, Paged))


def synthetic_gguf(name, folder, sizes, **options):
    """A published model's heads with random weights, and with smaller `sizes` elsewhere."""
    config = model_config(name)
    text = config.get("text_config", config)
    text |= {key: size for key, size in sizes.items() if text.get(key)}
    write_gguf(folder / "synthetic.gguf", name, config, **options)
    return folder / "synthetic.gguf"
