"""Whatever a file holds, it opens and reads or is refused with a message."""

import json
import tracemalloc
from contextlib import contextmanager

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from magnitude.catalog.resolve import open_checkpoint
from magnitude.errors import CheckpointError, UnsupportedError
from tests.checkpoint.samples import raw_safetensors, write_folder, write_gguf, write_json

EXTREMES = [0, 1, 8, 9, 255, 2**16, 2**22 - 40, 2**31, 2**32 - 1, 2**40, 2**63, 2**64 - 1]
patches = st.lists(
    st.tuples(
        st.integers(0, 2**16),
        st.binary(min_size=1, max_size=4)
        | st.sampled_from([number.to_bytes(8, "little") for number in EXTREMES]),
    ),
    min_size=1,
    max_size=3,
)
json_values = st.recursive(
    st.none()
    | st.booleans()
    | st.floats()
    | st.sampled_from([-1, *EXTREMES])
    | st.text(max_size=5),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.dictionaries(st.sampled_from(["content", "name", "template", "1"]), inner, max_size=3)
    ),
    max_leaves=5,
)
VOCABULARIES = {
    "gpt2": {"pre": "gpt-2", "tokens": ["<s>", "a", "b", "ab"], "merges": ["a b"]},
    "llama": {"tokens": ["<s>", "a", "b", "ab"], "scores": [0.0, -1.0, -2.0, -3.0]},
}


@contextmanager
def bounded_memory():
    tracemalloc.start()
    try:
        yield
        assert tracemalloc.get_traced_memory()[1] < 30_000_000
    finally:
        tracemalloc.stop()


def use(model):
    with bounded_memory():
        try:
            checkpoint = open_checkpoint(model)
            for tensor in checkpoint.tensors.values():
                rows = int(all(tensor.shape[:-1]))
                assert len(tensor.read(0, rows)) == rows
            if tokenizer := checkpoint.load_tokenizer():
                assert isinstance(tokenizer.decode(tokenizer.encode("ab <s>é")), str)
        except (CheckpointError, UnsupportedError) as error:
            assert str(error).isprintable()
            assert len(str(error)) < 1000


def patched(data, changes, within):
    data = bytearray(data)
    for position, patch in changes:
        start = position % within
        data[start : start + len(patch)] = patch
    return data


@pytest.fixture(scope="module")
def scratch(tmp_path_factory):
    return tmp_path_factory.mktemp("fuzz")


@pytest.mark.parametrize("kind", VOCABULARIES)
@settings(max_examples=250)
@given(changes=patches)
def test_gguf_headers(scratch, kind, changes):
    keys = VOCABULARIES[kind] | {"model": kind, "token_type": [3, 1, 1, 1], "bos_token_id": 0}
    path = write_gguf(scratch / "m.gguf", {f"tokenizer.ggml.{k}": v for k, v in keys.items()})
    data = path.read_bytes()
    path.write_bytes(patched(data, changes, within=data.index(b"gain") + 28))
    use(path)


@settings(max_examples=150)
@given(changes=patches)
def test_safetensors_headers(scratch, changes):
    path = write_folder(scratch / "bytes") / "model.safetensors"
    data = path.read_bytes()
    path.write_bytes(patched(data, changes, within=8 + data[0]))
    use(path)


@settings(max_examples=150)
@given(st.dictionaries(st.sampled_from(["dtype", "shape", "data_offsets"]), json_values))
def test_safetensors_entries(scratch, fields):
    entry = {"dtype": "U8", "shape": [8], "data_offsets": [0, 8]} | fields
    path = write_folder(scratch / "entries") / "model.safetensors"
    path.write_bytes(raw_safetensors({"t": entry}))
    use(path)


SETTINGS = {
    "config.json": "model_type eos_token_id text_config",
    "generation_config.json": "eos_token_id temperature top_k",
    "tokenizer_config.json": "chat_template eos_token bos_token added_tokens_decoder add_bos_token",
    "model.safetensors.index.json": "weight_map",
    "tokenizer.json": "model decoder added_tokens post_processor",
}


@settings(max_examples=300)
@given(st.sampled_from([(n, k) for n, keys in SETTINGS.items() for k in keys.split()]), json_values)
def test_settings(scratch, place, value):
    folder = write_folder(scratch / "settings", sharded=True)
    model = {"type": "BPE", "vocab": {"a": 0, "b": 1}, "merges": []}
    write_json(folder / "tokenizer.json", {"model": model})
    write_json(folder / "tokenizer_config.json", {"eos_token": "a"})
    write_json(folder / "generation_config.json", {})
    name, key = place
    write_json(folder / name, json.loads((folder / name).read_text()) | {key: value})
    use(folder)
