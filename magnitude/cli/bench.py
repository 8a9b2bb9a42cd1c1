"""magnitude bench"""

import json
from typing import TYPE_CHECKING, Annotated

from typer import Option

from magnitude.cli.engine_options import Model
from magnitude.cli.terminal import write, write_table
from magnitude.options import EngineOptions
from magnitude.report import size_text

if TYPE_CHECKING:
    from magnitude.bench import BenchResult


def bench(
    model: Model,
    options: EngineOptions,
    prompt: Annotated[
        int, Option(metavar="N", min=0, help="Tokens to prefill; 0 skips that test.")
    ] = 512,
    generate: Annotated[
        int, Option(metavar="N", min=0, help="Tokens to decode; 0 skips that test.")
    ] = 64,
    depth: Annotated[int, Option(metavar="N", min=0, help="Tokens to cache first.")] = 0,
    parallel: Annotated[int, Option(metavar="N", min=1, help="Sequences at once.")] = 1,
    repeat: Annotated[int, Option(metavar="N", min=1, help="Runs to take the median of.")] = 3,
    as_json: Annotated[bool, Option("--json", help="Print one JSON object.")] = False,
) -> None:
    """Measure prefill and decode speed on random tokens."""
    from magnitude.bench import run_benchmark
    from magnitude.engine.runner import Runner
    from magnitude.loading import load_model

    with Runner(load_model(model, options)) as runner:
        result = run_benchmark(
            runner, prompt=prompt, generate=generate, depth=depth, parallel=parallel, repeat=repeat
        )
    if as_json:
        write(json.dumps(result.as_json()) + "\n")
    else:
        write_table(_rows(result), align="<<")


def _rows(result: "BenchResult") -> list[tuple[str, str]]:
    settings = {**result.settings, "depth": result.depth, "parallel": result.parallel}
    rows = [
        ("model", result.model),
        ("settings", ", ".join(f"{name} {value}" for name, value in settings.items())),
    ]
    for test, rate, samples in (
        (f"prefill {result.prompt}", result.prefill_tok_s, result.prefill_samples),
        (f"decode {result.generate}", result.decode_tok_s, result.decode_samples),
    ):
        if rate is not None:
            rows.append((test, f"{rate:.1f} tok/s ({min(samples):.1f} to {max(samples):.1f})"))
    if result.bandwidth_share is not None and result.bandwidth_bytes_s is not None:
        available = size_text(result.bandwidth_bytes_s)
        rows.append(("bandwidth", f"{result.bandwidth_share:.0%} of {available}/s while decoding"))
    if result.expert_hit_rate is not None:
        rows.append(("experts", f"{result.expert_hit_rate:.0%} were in memory while decoding"))
    rows.append(("peak memory", size_text(result.peak_memory_bytes)))
    if result.peak_device_bytes is not None:
        rows.append(("peak GPU memory", size_text(result.peak_device_bytes)))
    return rows
