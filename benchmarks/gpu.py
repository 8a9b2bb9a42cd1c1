"""Runs several `magnitude bench` measurements on one loaded model, as the GPUs' docs report them.

    python benchmarks/gpu.py MODEL decode:0 decode:65536 prefill:0 decode:8192:16 verify:0

Each is WORK:DEPTH[:PARALLEL]. `both` is prefill and decode, on one cache. `verify` is the time of a
step with 8 tokens and all their logits, over that of a step with one.
"""

import argparse
import statistics
import time

from attrs import evolve

from magnitude.bench.speed import run_benchmark
from magnitude.engine.core import EngineCore
from magnitude.engine.model import LoadedModel
from magnitude.interfaces.executor import RowSampling
from magnitude.kvcache.state import PageStore
from magnitude.loader.load import load_model
from magnitude.loader.options import EngineOptions

PROMPT, GENERATE, VERIFIED = 2048, 128, 8


def verification_cost(model: LoadedModel, depth: int) -> float:
    executor = model.executor
    assert executor.capabilities.sampling
    state = PageStore(executor.pools, model.state_budget).sequence()
    while state.length < depth:
        executor.run([state.extend(range(min(executor.max_rows, depth - state.length)), 0)])
    seconds: dict[int, list[float]] = {1: [], VERIFIED: []}
    for _ in range(GENERATE):
        for count, samples in seconds.items():
            started = time.perf_counter()
            span = state.extend(range(count), count, count - 1)
            step = executor.start([evolve(span, samples=True)])
            step.sample([RowSampling()] * count)
            step.wait()
            samples.append(time.perf_counter() - started)
            state.keep(1)
    state.release()
    return statistics.median(seconds[VERIFIED]) / statistics.median(seconds[1])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model")
    parser.add_argument("measurements", nargs="+", metavar="WORK:DEPTH[:PARALLEL]")
    parser.add_argument("--backend", default="cuda")
    args = parser.parse_args()
    started = time.perf_counter()
    options = EngineOptions(backend=args.backend, draft="none")
    with EngineCore(load_model(args.model, options)) as core:
        print(f"{core.model.settings}: ready after {time.perf_counter() - started:.0f} s")
        for measurement in args.measurements:
            work, depth, parallel, *_ = *measurement.split(":"), "1"
            if work == "verify":
                print(measurement, f"{verification_cost(core.model, int(depth)):.3f}x")
                continue
            result = run_benchmark(
                core,
                prompt=0 if work == "decode" else PROMPT,
                generate=0 if work == "prefill" else GENERATE,
                depth=int(depth),
                parallel=int(parallel),
            )
            prefill = f"prefill {result.prefill_tok_s:.0f} tok/s" if result.prefill_tok_s else ""
            decode = f"decode {result.decode_tok_s:.1f} tok/s" if result.decode_tok_s else ""
            share = f"{result.bandwidth_share:.0%} of bandwidth" if result.bandwidth_share else ""
            peak = f"GPU peak so far {result.peak_device_bytes / 1e9:.1f} GB"
            print(measurement, ", ".join(filter(None, (prefill, decode, share, peak))))


if __name__ == "__main__":
    main()
