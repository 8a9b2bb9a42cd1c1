"""Times Magnitude beside llama.cpp on one GGUF file, in alternating runs.

    python benchmarks/compare.py LLAMA_BENCH MODEL.gguf [--prompt 512] [--generate 64] [--depth 0]

llama.cpp runs with flash attention off and on, and its better median counts. A computer's speed
drifts, so each ratio is taken within a round. Linux and macOS.
"""

import argparse
import json
import os
import subprocess
import sys
from statistics import median

Figures = dict[str, float]


def run(command: list[str]) -> tuple[str, int]:
    """A command's output and its peak resident bytes, as the system counted them."""
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as process:
        assert process.stdout
        output = process.stdout.read().decode()
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"failed: {' '.join(command)}")
    return output, usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def magnitude(args: argparse.Namespace) -> Figures:
    counts = ("prompt", "generate", "depth", "threads", "repeat")
    options = [f"--{name}={getattr(args, name)}" for name in counts]
    output, peak = run([sys.executable, "-m", "magnitude", "bench", args.model, "--json", *options])
    result = json.loads(output)
    print(f"Magnitude ran with {result['settings']}", file=sys.stderr)
    rates = {name: result[f"{name}_tok_s"] for name in ("prefill", "decode")}
    return {name: rate for name, rate in rates.items() if rate} | {"peak MB": peak / 1e6}


def peer(args: argparse.Namespace, flash: int) -> Figures:
    counts = {"p": args.prompt, "n": args.generate, "d": args.depth, "t": args.threads}
    settings = {**counts, "r": args.repeat, "fa": flash, "m": args.model, "o": "json"}
    options = [word for name, value in settings.items() for word in (f"-{name}", str(value))]
    output, peak = run([args.llama_bench, *options, *args.peer_option])
    tests = json.loads(output)
    rates = {"prefill" if t["n_prompt"] else "decode": median(t["samples_ts"]) for t in tests}
    return rates | {"peak MB": peak / 1e6}


def summary(values: list[float], digits: int) -> str:
    return f"{median(values):.{digits}f} ({min(values):.{digits}f}-{max(values):.{digits}f})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("llama_bench")
    parser.add_argument("model")
    defaults = {"prompt": 512, "generate": 64, "depth": 0, "threads": 2, "repeat": 3, "rounds": 5}
    for name, default in defaults.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument("--peer-option", action="append", default=[], help="passed to llama-bench")
    args = parser.parse_args()

    rounds = [(magnitude(args), peer(args, 0), peer(args, 1)) for _ in range(args.rounds)]
    print(f"{os.path.basename(args.model)}, depth {args.depth}: median (range) of {args.rounds}")
    for name in rounds[0][0]:
        ours, *theirs = ([each[side][name] for each in rounds] for side in range(3))
        best = (min if name == "peak MB" else max)(theirs, key=median)
        ratios = [mine / other for mine, other in zip(ours, best, strict=True)]
        cells = [summary(side, 1) for side in (ours, *theirs)]
        print(f"  {name}: Magnitude {cells[0]}; llama.cpp {cells[1]}, with flash attention", end="")
        print(f" {cells[2]}; ratio {summary(ratios, 2)}", flush=True)


if __name__ == "__main__":
    main()
