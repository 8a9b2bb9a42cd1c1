"""Decoding with offloaded experts, or split over devices, as docs/benchmarks.md reports it.

    python benchmarks/offloading.py MODEL --memory 12GB [--backend NAME] [--devices LIST]
                                          [--pinnable 6GB]
    python benchmarks/offloading.py MODEL --memory 4GB --leave 4.5GB --llama-bench PROGRAM

The first also compares the logits with those of the whole model on one device. The second takes
all of the computer's memory but `--leave`, so that no file cache helps either engine (Linux).

Each step is fed a random token, as llama-bench does. Greedy decoding on random weights soon repeats
itself, and then needs the same few experts over and over.
"""

import argparse
import json
import mmap
import os
import random
import subprocess
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import closing, contextmanager
from multiprocessing import get_context
from statistics import median
from typing import Any

import numpy as np
import psutil
from attrs import evolve

from magnitude.bench.speed import peak_memory_bytes
from magnitude.kvcache.state import PageStore
from magnitude.loader.load import load_model
from magnitude.loader.options import EngineOptions, parse_size
from magnitude.weights.formats import Floats
from magnitude_plugins.backends.gpu.offloading import store

COMPARED = 32
_PIECE = 64 << 20


def measure(
    path: str, options: EngineOptions, prompt: int, steps: int, pinnable: str | None
) -> tuple[float, Floats]:
    """Tokens a second, after as many to warm up, and the first steps' logits."""
    if limit := parse_size(pinnable):  # Windows sets such a limit.
        store.pinnable_bytes = lambda: limit
    with closing(load_model(path, options)) as model:
        executor, tokens = model.executor, random.Random(0)
        state = PageStore(executor.pools, model.state_budget).sequence()
        counts = executor.expert_counts

        def step(count: int) -> Floats:
            fed = tokens.choices(range(model.vocabulary), k=count)
            return executor.run([state.extend(fed)])["logits"]

        figures: dict[str, object] = dict(model.settings)
        for _ in range(2 if prompt else 0):
            started = time.perf_counter()
            step(min(prompt, executor.max_rows))
            figures["prefill"] = round(
                min(prompt, executor.max_rows) / (time.perf_counter() - started)
            )
        logits = np.concatenate([step(1).copy() for _ in range(COMPARED)])
        for _ in range(steps - COMPARED):
            step(1)
        before, started = counts(), time.perf_counter()
        for _ in range(steps):
            step(1)
        figures["decode"] = round(rate := steps / (time.perf_counter() - started), 2)
        needed, fetched = np.subtract(counts(), before).tolist()
        figures["hit rate"] = round(1 - fetched / needed, 3) if needed else None
        figures |= {"peak bytes": peak_memory_bytes(), "on a GPU": executor.peak_device_bytes()}
        print(json.dumps(figures), flush=True)
        state.release()
    return rate, logits


def apart(path: str, options: EngineOptions, *work: Any) -> tuple[float, Floats]:
    with ProcessPoolExecutor(1, get_context("spawn")) as process:
        return process.submit(measure, path, options, *work).result()


def peer(args: argparse.Namespace) -> float:
    """Its first run warms it up. Repacking would copy the experts out of the mapped file."""
    options = f"-p 0 -n {args.steps} -r 2 -t {args.threads or os.cpu_count()} -o json".split()
    command = [args.llama_bench, "-m", args.model, *options, *args.peer_option]
    done = subprocess.run(command, capture_output=True, check=True)
    return json.loads(done.stdout)[0]["samples_ts"][-1]


@contextmanager
def leaving(size: int) -> Iterator[None]:
    if psutil.swap_memory().total:
        raise SystemExit("--leave needs a computer without swap")
    with open("/proc/self/oom_score_adj", "w") as score:
        score.write("1000")  # If memory does run out, this benchmark is what ends.
    taken = []
    while psutil.virtual_memory().available > size:
        flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | mmap.MAP_POPULATE
        taken.append(mmap.mmap(-1, _PIECE, flags))
    yield


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model")
    for name in ("memory", "leave", "pinnable", "llama-bench"):
        parser.add_argument(f"--{name}")
    for name in ("backend", "devices"):
        parser.add_argument(f"--{name}", default="auto")
    parser.add_argument("--peer-option", action="append", default=[], help="passed to llama-bench")
    for name, default in {"threads": None, "prompt": 0, "steps": 128, "rounds": 3}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    args = parser.parse_args()
    whole = EngineOptions(backend=args.backend, threads=args.threads, draft="none")
    split = {} if args.devices == "auto" else {"devices": args.devices, "backend": "auto"}
    limited = evolve(whole, memory=args.memory, **split)
    work = args.prompt, args.steps, args.pinnable
    if not args.leave:
        expected, found = (apart(args.model, options, *work)[1] for options in (whole, limited))
        error = abs(found - expected).max() / abs(expected).max()
        print(f"largest difference of a logit, over the largest logit: {error:.2g}")
        return
    with leaving(parse_size(args.leave) or 0):
        rounds = [(apart(args.model, limited, *work)[0], peer(args)) for _ in range(args.rounds)]
    print("Magnitude, llama.cpp:", rounds, f"ratio {median(a / b for a, b in rounds):.2f}")


if __name__ == "__main__":
    main()
