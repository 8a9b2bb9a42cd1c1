"""Small checkpoints: sound ones from the formats' own packages, and hand-made ones to damage."""

import json
import struct

import gguf
import numpy as np
import pytest
from safetensors.numpy import save_file

from magnitude.catalog.resolve import open_checkpoint
from magnitude.errors import CheckpointError

ARRAYS = {
    "matrix": np.arange(6 * 32, dtype=np.float16).reshape(6, 32),
    "experts": np.arange(2 * 3 * 8, dtype=np.float32).reshape(2, 3, 8),
    "gain": np.arange(5, dtype=np.float32),
}


def contents(checkpoint):
    return {
        name: tensor.read(0, int(np.prod(tensor.shape[:-1]))).tobytes()
        for name, tensor in checkpoint.tensors.items()
    }


def holds_the_arrays(checkpoint):
    shapes = {name: tensor.shape for name, tensor in checkpoint.tensors.items()}
    assert shapes == {name: array.shape for name, array in ARRAYS.items()}
    return contents(checkpoint) == {name: array.tobytes() for name, array in ARRAYS.items()}


def refusal(model):
    with pytest.raises(CheckpointError) as caught:
        open_checkpoint(model)
    assert str(caught.value).isprintable()
    return str(caught.value)


def write_gguf(path, metadata=None, arrays=ARRAYS, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    writer = gguf.GGUFWriter(path, "llama", **options)
    for key, value in (metadata or {}).items():
        unsigned = type(value) is int and value >= 0
        kind = gguf.GGUFValueType.UINT32 if unsigned else gguf.GGUFValueType.get_type(value)
        writer.add_key_value(key, value, kind)
    for name, array in arrays.items():
        writer.add_tensor(name, array)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def write_json(path, content):
    path.write_text(json.dumps(content), "utf-8")


def write_folder(folder, sharded=False, **config):
    folder.mkdir(parents=True, exist_ok=True)
    write_json(folder / "config.json", {"model_type": "llama", **config})
    if not sharded:
        save_file(ARRAYS, folder / "model.safetensors")
        return folder
    shards = {name: f"model-{n:05}-of-00003.safetensors" for n, name in enumerate(ARRAYS, 1)}
    for name, shard in shards.items():
        save_file({name: ARRAYS[name]}, folder / shard)
    write_json(folder / "model.safetensors.index.json", {"weight_map": shards})
    return folder


def write_stale_index(folder):
    """The index of the same model when it had five shards."""
    names = {f"tensor{n}": f"model-{n:05}-of-00005.safetensors" for n in range(1, 6)}
    write_json(folder / "model.safetensors.index.json", {"weight_map": names})


def text(value):
    return struct.pack("<Q", len(value)) + value


def key(name, kind, payload):
    return text(name) + struct.pack("<I", kind) + payload


def entry(name=b"t", dimensions=(8,), kind=0, offset=0):
    rank = len(dimensions)
    return text(name) + struct.pack(f"<I{rank}QIQ", rank, *dimensions, kind, offset)


def raw_gguf(keys=(), entries=(), *, version=3, counts=None):
    keys = [key(b"general.architecture", 8, text(b"llama")), *keys]
    start = struct.pack("<4sIQQ", b"GGUF", version, *(counts or (len(entries), len(keys))))
    return b"".join([start, *keys, *entries, bytes(1024)])


def raw_safetensors(header):
    header = header if isinstance(header, bytes) else json.dumps(header).encode()
    return text(header) + bytes(64)
