"""Times mlx-lm as `bench` times Magnitude, in a process of its own."""

import json
import random
import statistics
import subprocess
import sys
import time
from importlib.util import find_spec
from pathlib import Path

from attrs import frozen

from magnitude.checkpoint.base import Checkpoint
from magnitude.errors import MagnitudeError


@frozen
class PeerResult:
    version: str
    prefill_tok_s: float
    decode_tok_s: float


def time_mlx_lm(checkpoint: Checkpoint, prompt: int, generate: int, repeat: int) -> PeerResult:
    """Raises `MagnitudeError`, with the reason, if there is nothing to compare."""
    if not find_spec("mlx_lm"):
        raise MagnitudeError("it is not installed (pip install mlx-lm)")
    if checkpoint.container != "safetensors":
        raise MagnitudeError("it does not read GGUF files")
    if "model_file" in checkpoint.config:
        raise MagnitudeError("it would run code that came with the checkpoint")
    settings = map(str, (checkpoint.files[0].parent, prompt, generate, repeat))
    command = [sys.executable, "-P", "-m", __name__, *settings]
    done = subprocess.run(command, capture_output=True, text=True, errors="replace")
    if done.returncode:
        last = done.stderr.strip().rpartition("\n")[2][:300]
        raise MagnitudeError(f"it failed: {last or f'status {done.returncode}'}")
    return PeerResult(*json.loads(done.stdout.splitlines()[-1]))


def _main(folder: str, prompt: int, generate: int, repeat: int) -> None:
    import mlx.core as mx
    import mlx_lm
    from mlx_lm.generate import generate_step, wired_limit
    from mlx_lm.utils import load_model

    # Its own benchmark command would let the tokenizer run code from the checkpoint.
    model, config = load_model(Path(folder))
    vocabulary = config.get("vocab_size") or config["text_config"]["vocab_size"]

    def seconds(new: int, steps: int) -> float:
        tokens = mx.array(random.choices(range(vocabulary), k=new))
        mx.synchronize()
        started = time.perf_counter()
        ends = [time.perf_counter() for _ in generate_step(tokens, model, max_tokens=steps)]
        return ends[-1] - started

    with wired_limit(model):
        seconds(prompt, 4)
        prefill = statistics.median(prompt / seconds(prompt, 1) for _ in range(repeat))
        decode = statistics.median(generate / seconds(1, generate) for _ in range(repeat))
    print(json.dumps([mlx_lm.__version__, prefill, decode]))


if __name__ == "__main__":
    _main(sys.argv[1], *map(int, sys.argv[2:]))
