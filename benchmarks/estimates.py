"""Compares the estimates of `magnitude models` with measurements, as docs/hardware.md reports.

    python benchmarks/estimates.py MODEL... [--at DEPTH[:AGENTS]]... [--backend NAME] [--json FILE]

Each model is described as `catalog add` would, then loaded in a process of its own, with a `k8v4`
cache and no drafter. List the depths in order of growing memory: a process's peak never falls.
`--remeasure` times the device anew before each model, for a computer whose speed drifts.
"""

import argparse
import json
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from typing import Any

from attrs import asdict, evolve

from magnitude import choosing
from magnitude.assessment.estimate import Estimator
from magnitude.assessment.models import listed
from magnitude.assessment.profile import Profile
from magnitude.assessment.results import Estimate
from magnitude.bench import run_benchmark
from magnitude.catalog.describing import outline_of
from magnitude.catalog.entry import Entry, Variant
from magnitude.catalog.measuring import shape_of
from magnitude.checkpoint import open_checkpoint
from magnitude.engine.runner import Runner
from magnitude.engine.state import PageStore
from magnitude.loading import load_model
from magnitude.model import LoadedModel
from magnitude.options import EngineOptions
from magnitude.registry import installed

GENERATE = 32
Case = tuple[int, int]


def profile_of(options: EngineOptions) -> Profile:
    return choosing.first_backend(installed(), options, lambda b: Profile(b, options.threads))[1]


def measure_device(options: EngineOptions, again: bool) -> None:
    profile = profile_of(options)
    if again:
        profile.forget()
    profile.rates(measure=True)


def entry_of(model: str) -> Entry:
    """Its `sized` variant knows only the size of its weights, like most built-in entries."""
    checkpoint = open_checkpoint(model)
    graph = outline_of(checkpoint).target
    shape = shape_of(graph)
    if "tokenizer.ggml.tokens" not in checkpoint.config and checkpoint.container == "gguf":
        shape = evolve(shape, vocabulary=0)  # Files of random weights have no tokenizer to hold.
    size = sum(tensor.nbytes for tensor in graph.tensors)
    variants = {
        "read": Variant(repo=model, weight_bytes=size, step_bytes=graph.active_weight_bytes),
        "sized": Variant(repo=model, bytes=size),
    }
    return Entry(context=graph.context, shape=shape, variants=variants)


def device_bytes(model: LoadedModel, profile: Profile, tokens: int, agents: int) -> int:
    """How much less the driver has free than before the load, while the conversations are held."""
    store = PageStore(model.plan.pools, model.state_budget)
    states = [store.sequence() for _ in range(agents)]
    for state in states:
        while state.length < tokens:
            state.extend([0] * min(model.plan.max_rows, tokens - state.length))
    taken = profile.available_memory() - profile.backend.hardware()[0].available_bytes
    for state in states:
        state.release()
    return taken


def compare(model: str, options: EngineOptions, cases: Sequence[Case]) -> list[dict[str, Any]]:
    profile, entry = profile_of(options), entry_of(model)
    rates = profile.rates(measure=False)
    assert rates and entry.shape

    def estimate(tokens: int, agents: int, name: str = "read") -> Estimate:
        estimator = Estimator(
            profile=profile, rates=rates, options=options, usable=2**62, agents=agents
        )
        variant = entry.variants[name]
        return estimator.complete(listed(model, entry, variant, tokens), entry, variant)

    loaded = load_model(model, options)
    # Measuring bandwidth takes a buffer, which would count in the next depth's peak.
    with Runner(evolve(loaded, measure_bandwidth=lambda: rates.bandwidth)) as runner:
        results = []
        for depth, agents in cases:
            prompt = loaded.plan.max_rows if agents == 1 else 0
            counts = {"prompt": prompt, "generate": GENERATE, "depth": depth, "parallel": agents}
            result = run_benchmark(runner, **counts)
            tokens = depth + max(prompt, GENERATE)
            held = None if profile.on_host else device_bytes(loaded, profile, tokens, agents)
            results.append((result, tokens, held or result.peak_memory_bytes))
        bandwidth = loaded.measure_bandwidth()
    rows = []
    for result, tokens, memory in results:
        depth, agents = result.depth, result.parallel
        decoding = depth + GENERATE // 2
        prefill = estimate(depth + result.prompt // 2 + 1, agents).prefill_tok_s
        assert result.decode_tok_s
        row = {
            "model": result.model,
            "device": profile.name,
            "depth": depth,
            "agents": agents,
            "memory": (estimate(tokens, agents).memory_bytes, memory),
            "decode": (estimate(decoding, agents).decode_tok_s, result.decode_tok_s / agents),
            "decode_from_size": estimate(decoding, agents, "sized").decode_tok_s,
            "prefill": (prefill, result.prefill_tok_s),
            "bandwidth": (rates.bandwidth, bandwidth),
            "rates": asdict(rates),
            "entry": asdict(entry),
        }
        rows.append(row)
    return rows


def describe(row: dict[str, Any]) -> str:
    def pair(name: str, unit: float = 1) -> str:
        guess, found = row[name]
        if not found:
            return f"{name} -"
        return f"{name} {guess / unit:.4g} / {found / unit:.4g} ({guess / found - 1:+.0%})"

    from_size = f"from size alone {row['decode_from_size'] / row['decode'][1] - 1:+.0%}"
    figures = (
        pair("memory", 1e9),
        pair("decode"),
        from_size,
        pair("prefill"),
        pair("bandwidth", 1e9),
    )
    return f"{row['model']} at {row['depth']} x {row['agents']}: {', '.join(figures)}"


def case(text: str) -> Case:
    depth, _, agents = text.partition(":")
    return int(depth), int(agents or 1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("models", nargs="+", metavar="MODEL")
    parser.add_argument("--at", type=case, action="append", metavar="DEPTH[:AGENTS]")
    parser.add_argument("--backend", default="auto")
    parser.add_argument("--threads", type=int)
    parser.add_argument("--remeasure", action="store_true")
    parser.add_argument("--json", type=Path, metavar="FILE", help="append a line for each result")
    args = parser.parse_args()
    options = EngineOptions(backend=args.backend, threads=args.threads, kv="k8v4", draft="none")
    print("Estimated / measured (error). Memory is in GB; bandwidth in GB/s, before / after.")
    with ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as apart:
        for model in args.models:
            if args.remeasure or model == args.models[0]:
                apart.submit(measure_device, options, args.remeasure).result()
            for row in apart.submit(compare, model, options, args.at or [(0, 1)]).result():
                print(describe(row), flush=True)
                if args.json:
                    with args.json.open("a", encoding="utf-8") as file:
                        print(json.dumps(row), file=file)


if __name__ == "__main__":
    main()
