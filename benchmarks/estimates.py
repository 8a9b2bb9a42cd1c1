"""Compares the estimates of `magnitude models` with measurements.

    python benchmarks/estimates.py "MODEL [OPTION]..."... [--together] [--alternate] [--json FILE]

A model's options are --backend, --devices, --memory, --threads, --context, --prompt N, and for each
case --at DEPTH[:AGENTS]. List cases in order of growing memory: a process's peak never falls.

Each model is described as `catalog add` would, then loaded in a process of its own, with a `k8v4`
cache and no drafter. A GPU's memory is what its driver gets back when that process ends.
"""

import argparse
import json
import shlex
import time
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor, wait
from multiprocessing import get_context
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
from attrs import asdict, evolve, frozen

from magnitude.bench.speed import run_benchmark
from magnitude.catalog.entry import CatalogEntry, Variant
from magnitude.catalog.graph_shape import shape_of
from magnitude.catalog.resolve import open_checkpoint
from magnitude.engine.core import EngineCore
from magnitude.engine.model import LoadedModel
from magnitude.errors import MagnitudeError
from magnitude.estimates.estimate import TOKENIZER_BYTES_A_TOKEN, Estimator
from magnitude.estimates.models import listed, profile_devices
from magnitude.estimates.results import Estimate
from magnitude.loader.catalog_entry import expert_bytes, spec_of
from magnitude.loader.load import load_model
from magnitude.loader.options import EngineOptions
from magnitude.loader.placement.devices import DeviceSet
from magnitude.loader.placement.speed.probe import MEASURING
from magnitude.loader.placement.speed.profile import DeviceProfile, forget_devices
from magnitude.utils.log import watching

GENERATE = 32
Row = dict[str, Any]


@frozen
class Trial:
    model: str
    options: EngineOptions
    prompt: int
    cases: Sequence[tuple[int, int]]
    """Depths, each with a number of agents."""


Devices = DeviceSet[DeviceProfile]
_held: tuple[Devices, LoadedModel]
"""In a trial's own process."""


def measure_devices(trial: Trial) -> None:
    budgets = profile_devices(trial.options).budgets
    for budget in budgets:
        budget.device.rates(measure=True)
    if trial.options.memory:
        budgets[0].device.fetch_seconds(measure=True)


def entry_of(model: str) -> CatalogEntry:
    """Its `sized` variant knows only the size of its weights, like most built-in entries."""
    spec = spec_of(open_checkpoint(model))
    graph, sensitive = spec.target, spec.architecture.sensitive_values
    size = sum(tensor.nbytes for tensor in graph.tensors)
    read = {"step_bytes": graph.active_weight_bytes, "expert_bytes": expert_bytes(graph)}
    variants = {
        "read": Variant(repo=model, weight_bytes=size, **read),
        "sized": Variant(repo=model, bytes=size),
    }
    return CatalogEntry(
        context=graph.context, sensitive_values=sensitive, shape=shape_of(graph), variants=variants
    )


def load(trial: Trial) -> None:
    global _held
    _held = profile_devices(trial.options), load_model(trial.model, trial.options)


def free_on_gpus(devices: Devices) -> int:
    backends = {budget.device.backend for budget in devices.budgets if not budget.on_host}
    return sum(each.available_bytes for backend in backends for each in backend.hardware())


def free_now(trial: Trial) -> int:
    return free_on_gpus(profile_devices(trial.options))


def measured(trial: Trial, core: EngineCore, devices: Devices, depth: int, agents: int) -> Row:
    free: list[int] = []

    def note(task: str, done: float, total: float) -> None:
        if done == total:  # The conversations are cached, and nothing is being timed.
            free.append(free_on_gpus(devices))

    prompt = trial.prompt if agents == 1 else 0
    sizes = {"prompt": prompt, "generate": GENERATE, "depth": depth, "parallel": agents}
    with watching(note):
        result = run_benchmark(core, **sizes)
    assert result.decode_tok_s
    found = {
        "decode": result.decode_tok_s / agents,
        "prefill": result.prefill_tok_s,
        "host_bytes": result.peak_memory_bytes * any(budget.on_host for budget in devices.budgets),
        "gpu_free": min([*free, free_on_gpus(devices)]),
    }
    if (executor := core.model.executor).expert_counts()[0] and not depth:
        before = executor.expert_counts()
        run_benchmark(core, **sizes | {"prompt": 0})
        needed, fetched = np.subtract(executor.expert_counts(), before).tolist()
        found["hit_rate"] = 1 - fetched / needed
    return {"depth": depth, "agents": agents, "prompt": prompt, "measured": found}


def alternated(trial: Trial, core: EngineCore, row: Row) -> None:
    """Measures the device anew, and times the model again after each round of that."""
    speeds = []

    def note(task: str, done: float, total: float) -> None:
        if task == MEASURING and done:
            sizes = {"generate": GENERATE, "depth": row["depth"], "parallel": row["agents"]}
            speeds.append(run_benchmark(core, prompt=0, repeat=1, **sizes).decode_tok_s or 0)

    forget_devices()
    with watching(note):
        measure_devices(trial)
    row["measured"] |= {"decode": median(speeds) / row["agents"], "samples": speeds}


def compare(trial: Trial, alternate: bool) -> list[Row]:
    (devices, loaded), entry = _held, entry_of(trial.model)
    facts = {"model": loaded.name, "settings": dict(loaded.settings), "entry": asdict(entry)}
    if any(budget.on_host for budget in devices.budgets) and not loaded.tokenizer:
        facts["absent_bytes"] = TOKENIZER_BYTES_A_TOKEN * loaded.vocabulary
    # Measuring bandwidth takes a buffer, which would count in the next depth's peak.
    with EngineCore(evolve(loaded, measure_bandwidth=lambda: 1.0)) as core:
        rows = [measured(trial, core, devices, *case) | facts for case in trial.cases]
        for row in rows:
            if alternate:
                alternated(trial, core, row)
                fresh = zip(devices.budgets, profile_devices(trial.options).budgets, strict=True)
                devices = evolve(
                    devices, budgets=[evolve(b, device=new.device) for b, new in fresh]
                )
            row["estimated"] = estimated(trial, devices, entry, row)
            row["rates"] = [
                asdict(rates) for b in devices.budgets if (rates := b.device.rates(False))
            ]
    return rows


def estimated(trial: Trial, devices: Devices, entry: CatalogEntry, row: Row) -> Row:
    def at(tokens: int, name: str = "read") -> Estimate:
        estimator = Estimator(devices, trial.options, row["agents"], measure=False)
        variant = entry.variants[name]
        return estimator.complete(listed(trial.model, entry, variant, tokens), entry, variant)

    depth, prompt = row["depth"], row["prompt"]
    decoding = at(depth + GENERATE // 2)
    memory = at(depth + max(prompt, GENERATE)).memory_bytes
    return {
        "memory": memory and memory - row.get("absent_bytes", 0),
        "decode": decoding.decode_tok_s,
        "decode_from_size": at(depth + GENERATE // 2, "sized").decode_tok_s,
        "prefill": at(depth + prompt // 2 + 1).prefill_tok_s,
        "hit_rate": decoding.hit_rate,
        "layers": decoding.layers,
    }


def describe(row: Row) -> str:
    guesses, found = row["estimated"], row["measured"]
    found = found | {"decode_from_size": found["decode"]}
    pairs = [
        f"{name} {guesses[name]:.4g} / {found[name]:.4g} ({guesses[name] / found[name] - 1:+.0%})"
        for name in ("memory", "decode", "decode_from_size", "prefill", "hit_rate")
        if guesses[name] and found.get(name)
    ]
    where = f"{row['model']} on {row['settings']['device']} at {row['depth']} x {row['agents']}"
    return f"{where}: {', '.join(pairs)}"


def trial_of(text: str) -> Trial:
    def case(text: str) -> tuple[int, int]:
        depth, _, agents = text.partition(":")
        return int(depth), int(agents or 1)

    parser = argparse.ArgumentParser("a model")
    parser.add_argument("model")
    parser.add_argument("--at", type=case, action="append")
    parser.add_argument("--prompt", type=int, default=512)
    for name in ("backend", "devices", "memory", "threads", "context"):
        kind = int if name in ("threads", "context") else str
        parser.add_argument(f"--{name}", type=kind, default=argparse.SUPPRESS)
    given = vars(parser.parse_args(shlex.split(text)))
    model, prompt, cases = given.pop("model"), given.pop("prompt"), given.pop("at") or [(0, 1)]
    given.setdefault("context", max(depth for depth, _ in cases) + max(prompt, GENERATE))
    return Trial(model, EngineOptions(kv="k8v4", draft="none", **given), prompt, cases)


def process() -> ProcessPoolExecutor:
    return ProcessPoolExecutor(1, get_context("spawn"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("trials", nargs="+", type=trial_of, metavar='"MODEL [OPTION]..."')
    parser.add_argument("--together", action="store_true", help="load all, then time each in turn")
    parser.add_argument("--alternate", action="store_true", help="for a computer that drifts")
    parser.add_argument("--json", type=Path, metavar="FILE", help="append a line for each result")
    args = parser.parse_args()
    print("Estimated / measured (error)")
    for group in [args.trials] if args.together else [[trial] for trial in args.trials]:
        with process() as measuring:
            for trial in group:
                measuring.submit(measure_devices, trial).result()
        workers = [process() for _ in group]
        loads = [worker.submit(load, trial) for worker, trial in zip(workers, group, strict=True)]
        wait(loads)
        for worker, trial, loading in zip(workers, group, loads, strict=True):
            with worker:
                try:
                    loading.result()
                    rows = worker.submit(compare, trial, args.alternate).result()
                except MagnitudeError as error:
                    print(f"{trial.model} failed: {error}", flush=True)
                    continue
            time.sleep(0.2)  # The driver frees memory a moment after a process ends.
            free = free_now(trial)
            for row in rows:
                found = row["measured"]
                found["memory"] = found["host_bytes"] + free - found["gpu_free"]
                print(describe(row), flush=True)
                if args.json:
                    with args.json.open("a", encoding="utf-8") as file:
                        print(json.dumps(row), file=file)


if __name__ == "__main__":
    main()
