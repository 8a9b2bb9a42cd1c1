"""Things that tests need from outside the repository."""

import os
import subprocess
import sys
from functools import cache
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
SHARED = Path(os.environ.get("MAGNITUDE_SHARED", ROOT.parent / "shared"))
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def shared_file(name):
    if not (SHARED / name).exists():
        pytest.skip(f"needs {name} in {SHARED} (set MAGNITUDE_SHARED)")
    return SHARED / name


@cache
def hub_folder(repo=SMOL):
    from huggingface_hub import snapshot_download

    return Path(snapshot_download(repo, allow_patterns=["*.json", "model*.safetensors", "*.txt"]))


def peer(name):
    """A path in the llama.cpp build that LLAMA_CPP names: `bin/` and `llama.cpp/` side by side."""
    folder = os.environ.get("LLAMA_CPP")
    if not folder:
        pytest.skip("needs llama.cpp (set LLAMA_CPP; see docs/development.md)")
    return Path(folder) / name


def peer_gguf(quant="f16", repo=SMOL):
    """The model as llama.cpp's converter and quantizer write it, kept beside that build."""
    target = peer("models") / f"{repo.split('/')[1]}-{quant}.gguf"
    if not target.exists():
        target.parent.mkdir(exist_ok=True)
        scratch = target.with_suffix(f".{os.getpid()}")
        if quant in ("f16", "bf16", "f32"):
            convert = [sys.executable, peer("llama.cpp/convert_hf_to_gguf.py"), hub_folder(repo)]
            command = [*convert, "--outtype", quant, "--outfile", scratch]
        else:
            command = [peer("bin/llama-quantize"), peer_gguf("f16", repo), scratch, quant]
        subprocess.run(command, check=True, capture_output=True)
        scratch.replace(target)
    return target
