"""Where a step of the vulkan backend spends its time, wave by wave, by the GPU's own clock.

    python benchmarks/vulkan_waves.py MODEL decode:65536 prefill:0 [--tune SECONDS]

Each is WORK:DEPTH. The cache is made by copying pages, so a deep one takes no time to fill.
"""

import argparse
from collections import defaultdict

from magnitude.engine.state import PageStore
from magnitude.loading import load_model, tune_model
from magnitude.options import EngineOptions
from magnitude.plan import PageTable, Span
from magnitude_plugins.backends.vulkan.plan import VulkanPlan
from magnitude_plugins.backends.vulkan.recording import record, seconds

REPEATS = 5


def deep_span(plan: VulkanPlan, depth: int, count: int) -> Span:
    """The pages of one real step, repeated."""
    state = PageStore(plan.pools, 2**62).sequence()
    real = state.extend([7 * i % 1000 for i in range(plan.max_rows)], 0)
    plan.run([real])
    tables = []
    for pool, table in zip(plan.pools, real.tables, strict=True):
        own = len(table.pages)
        pages = (depth + count) // getattr(pool.retention, "page_tokens", 2**62) + 1
        for page in range(own, pages):
            pool.commit(page)
            pool.copy(page % own, page)
        tables.append(PageTable(range(pages)))
    return Span([13 * i % 1000 for i in range(count)], depth, 1, tables)


def profile(plan: VulkanPlan, span: Span) -> None:
    gpu, rows = plan._gpu, len(span.tokens)
    parts = (plan._programs.body(rows), rows), (plan._programs.tail(1), 1)
    gpu.submit(plan.describe(parts[0][0], [span], None))
    waves = [
        (wave, plan.calls(program, [wave], count, span.start + rows))
        for program, count in parts
        for wave in plan._waves[program]
    ]
    whole = record(gpu, [call for _, calls in waves for call in calls])
    fastest = min(seconds(gpu, whole) for _ in range(REPEATS))
    with gpu.once() as commands:
        for index, (_, calls) in enumerate(waves):
            commands.stamp(index)
            for call in calls:
                commands.dispatch(call.pipeline, call.addresses, call.blocks)
            commands.kernel_barrier()
        commands.stamp(len(waves))
    times = defaultdict(list)
    for (wave, calls), time in zip(waves, gpu.stamped_seconds(len(waves) + 1), strict=True):
        names = (
            f"{(each.job and each.job.label) or each.launch.source.name} [{len(call.blocks)}]"
            for each, call in zip(wave, calls, strict=True)
        )
        times[" + ".join(names)].append(time)
    stamped = sum(map(sum, times.values()))
    print(f"{len(waves)} waves in {fastest * 1e3:.2f} ms, or {stamped * 1e3:.2f} with stamps")
    for name, each in sorted(times.items(), key=lambda item: -sum(item[1])):
        print(
            f"{sum(each) * 1e6:8.0f} us {len(each):3} x {sum(each) / len(each) * 1e6:7.1f} {name}"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model")
    parser.add_argument("measurements", nargs="+", metavar="WORK:DEPTH")
    parser.add_argument("--tune", type=float, metavar="SECONDS", help="first, showing the choices")
    args = parser.parse_args()
    options = EngineOptions(backend="vulkan", draft="none")
    for tuned in tune_model(args.model, options, args.tune).kernels if args.tune else ():
        times = f"{tuned.default_seconds * 1e6:.0f} -> {tuned.tuned_seconds * 1e6:.0f} us"
        print(tuned.name, times, dict(tuned.choice), f"of {tuned.tried}")
    plan = load_model(args.model, options, tune=False).plan
    for measurement in args.measurements:
        work, depth = measurement.split(":")
        print(measurement, end=": ")
        profile(plan, deep_span(plan, int(depth), plan.max_rows if work == "prefill" else 1))


if __name__ == "__main__":
    main()
