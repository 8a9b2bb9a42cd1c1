"""Times a model's first layers on `cuda` both ways: as a CUDA graph, and as one persistent kernel.

    python -m benchmarks.persistent_kernel MODEL

Both run the same generated code, up to the first attention, so the model should start with
recurrent layers, as Qwen3.5 does. In the persistent kernel, two blocks on each multiprocessor take
the kernels' blocks in turn, and counters replace dependent launch. So a block still asks for its
weights before it waits.
"""

import argparse
import re
from collections.abc import Sequence
from functools import partial
from itertools import accumulate, takewhile

import numpy as np
from attrs import evolve

from benchmarks.gpu_profile import deep_span
from magnitude.interfaces.tuner import Choice
from magnitude.loader.load import load_model
from magnitude.loader.options import EngineOptions
from magnitude_plugins.backends.cuda.driver import Call
from magnitude_plugins.backends.cuda.executor import CudaExecutor
from magnitude_plugins.backends.cuda.program import Kernel, Program
from magnitude_plugins.backends.cuda.source import Launch, Source
from magnitude_plugins.backends.gpu import default_choice

THREADS, PASSES, RUNS = 256, 8, 15
PRELUDE = """
#include "ptx.cuh"
struct Counted { const u32 *counter; u32 blocks; };
__shared__ Counted awaited;
INLINE void wait_for(Counted kernel) {
  for (u32 done = 0; threadIdx.x % 32 == 0 && done < kernel.blocks;)
    asm volatile("ld.acquire.gpu.u32 %0, [%1];" : "=r"(done) : "l"(kernel.counter) : "memory");
  __syncwarp();
}
#define wait_for_previous() wait_for(awaited)
#define let_next_start() void()
"""
LOOP = """
struct Phase { u64 source, blocks, at, needs_earlier; };
struct Plan { u32 *counters; u64 passes; Phase phases[PHASES]; u64 words[WORDS]; };
KERNEL(THREADS, 2) persistent(const __grid_constant__ Plan plan) {
  const auto counted = [&](int n) {
    return n < 0 ? Counted{} : Counted{plan.counters + 32 * n, u32(plan.phases[n % PHASES].blocks)};
  };
  for (u32 n = 0, index = blockIdx.x; n < plan.passes * PHASES; index -= counted(n++).blocks) {
    const Phase &phase = plan.phases[n % PHASES];
    for (; index < phase.blocks; index += gridDim.x) {
      if (threadIdx.x == 0) awaited = counted(int(n) - 1);
      if (phase.needs_earlier) wait_for(counted(int(n) - 2));
      __syncthreads();
      switch (phase.source) { CASES }
      __syncthreads();
      if (threadIdx.x == 0)
        asm volatile("red.release.gpu.add.u32 [%0], 1;" ::"l"(counted(n).counter) : "memory");
    }
  }
}
"""


def uniform(program: Program, kernel: Kernel, settings: Choice) -> Launch:
    """The kernel with blocks of THREADS threads."""
    mixes = "warps" not in kernel.space
    own = {**settings, "warps": THREADS // 32, **({"split": 1} if mixes else {})}
    launch = program.write(kernel, {**default_choice(kernel.space), **own})
    text = re.sub(r"THREADS = \d+", f"THREADS = {THREADS}", launch.source.text)
    return evolve(launch, source=evolve(launch.source, text=text, threads=THREADS))


def persistent(calls: Sequence[Call]) -> tuple[Source, list[int]]:
    """One kernel for all the calls, and the words of its `Plan` from `phases` on."""
    sources = list(dict.fromkeys(source for _, source, _, _ in calls))
    includes = {line for s in sources for line in s.text.splitlines() if line.startswith("#")}
    lines = [f"constexpr int THREADS = {THREADS};", PRELUDE, *sorted(includes)]
    cases = []
    for number, source in enumerate(sources):
        body = source.text[source.text.index("struct Arguments") :].replace("blockIdx.x", "index")
        body = re.sub(r"KERNEL.*", "INLINE void run(u32 index, const Arguments &arguments) {", body)
        lines.append(f"namespace n{number} {{ {body} }}")
        arguments = f"*(const n{number}::Arguments *)(plan.words + phase.at)"
        cases.append(f"case {number}: n{number}::run(index, {arguments}); break;")
    *starts, total = accumulate((len(words) for *_, words in calls), initial=0)
    lines += [f"constexpr int PHASES = {len(calls)}, WORDS = {total};"]
    lines += [LOOP.replace("CASES", " ".join(cases))]
    plan = []
    for (_, source, blocks, _), start in zip(calls, starts, strict=True):
        assert isinstance(blocks, int)
        plan += [sources.index(source), blocks, start, int(source.name == "mixing_gemv")]
    plan += [word for *_, words in calls for word in words]
    shared_bytes = max(source.shared_bytes for source in sources)
    return Source("persistent", "\n".join(lines), THREADS, shared_bytes, pdl=True), plan


def compare(executor: CudaExecutor, settings: Choice) -> None:
    gpu, library, program = executor._gpu, executor._library, executor._programs.body(1)
    kernels = [*takewhile(lambda k: "queries" not in program.write(k).source.text, program.kernels)]
    launches = [uniform(program, kernel, settings) for kernel in kernels]
    library.load((each.source for each in launches), executor._model.threads, quiet=True)
    calls = executor.calls(program, launches, 1)
    source, plan = persistent(calls)
    zeros = np.zeros(32 * PASSES * len(calls), np.uint32)
    counters = gpu.allocate(zeros.nbytes)
    whole = library[source], source, 2 * gpu.chip.multiprocessors, [counters, PASSES, *plan]
    usual = executor.calls(program, executor.launches[program][: len(calls)], 1)
    ways = {"graph, as usual": PASSES * usual, "graph": PASSES * calls, "persistent": [whole]}
    last = next(p for p in kernels[-1].ops[0].writes if p in launches[-1].addresses)
    results = {}
    for name, each in ways.items():
        graph, times = gpu.record(each), []
        for _ in range(RUNS):
            gpu.upload(counters, zeros)
            times.append(gpu.seconds(partial(gpu.replay, graph)) / PASSES)
        results[name] = np.empty(256, np.float32)
        gpu.download(results[name], executor.address_of(program, last))
        gpu.synchronize()
        print(f"{settings} {name}: {np.median(times) * 1e6:.1f} us for {len(calls)} kernels")
    expected = results["graph"]
    difference = np.linalg.norm(results["persistent"] - expected) / np.linalg.norm(expected)
    print(f"{settings}: the results differ by {difference:.1e}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model")
    options = EngineOptions(backend="cuda", draft="none", kv="k8v4")
    executor = load_model(parser.parse_args().model, options, tune=False).executor
    assert isinstance(executor, CudaExecutor)
    span = deep_span(executor, 0, 1)
    executor.upload_batch(executor.write_batch(executor._programs.body(1), [span]))
    for settings in {}, {"streaming": 1}:
        compare(executor, settings)


if __name__ == "__main__":
    main()
