"""`magnitude bench`: times prefill and decode on random tokens, each on top of `depth` cached
ones, as llama-bench does."""

import random
import re
import statistics
import sys
import time
from collections.abc import Mapping, Sequence
from importlib.metadata import version
from pathlib import Path
from queue import SimpleQueue

import psutil
from attrs import frozen

from magnitude.engine.core import EngineCore, Stats
from magnitude.engine.jobs import GenerationJob, Prefix
from magnitude.engine.model import LoadedModel
from magnitude.engine.request import Delta, Request, SamplingParams
from magnitude.engine.stream import receive
from magnitude.errors import InsufficientMemoryError, MagnitudeError, OptionError
from magnitude.graph.state import Recurrent, Window
from magnitude.kvcache.state import sequence_bytes
from magnitude.utils.log import progress, size_text

WARM_UP_STEPS = 4


@frozen(kw_only=True)
class BenchResult:
    """Rates are medians of their samples, summed over parallel sequences; None if skipped."""

    version: str
    model: str
    settings: Mapping[str, str | int]
    prompt: int
    generate: int
    depth: int
    parallel: int
    repeat: int
    prefill_tok_s: float | None
    decode_tok_s: float | None
    prefill_samples: list[float]
    decode_samples: list[float]
    peak_memory_bytes: int
    """The peak of the whole process since it started, loading included."""
    peak_device_bytes: int | None
    """The peak on a GPU, apart from what its driver takes; None on a CPU."""
    bandwidth_bytes_s: float | None
    """The device's measured read bandwidth."""
    bandwidth_share: float | None
    """The weights and state that decoding read in a second, over that bandwidth."""
    expert_hit_rate: float | None
    """The share of offloaded experts that decoding found in memory."""


def run_benchmark(
    core: EngineCore,
    *,
    prompt: int = 512,
    generate: int = 64,
    depth: int = 0,
    parallel: int = 1,
    repeat: int = 3,
) -> BenchResult:
    """Measure an otherwise idle core. A `prompt` or `generate` of 0 skips that test."""
    _check_counts(0, prompt=prompt, generate=generate, depth=depth)
    _check_counts(1, parallel=parallel, repeat=repeat)
    if not (prompt or generate):
        raise OptionError("prompt and generate are both 0, which leaves nothing to measure")
    _check_fit(core, depth, max(prompt, generate), parallel)

    model = core.model
    prefill: list[float] = []
    decode: list[float] = []
    hit_rate = None
    sequences = _Sequences(core, parallel)
    try:
        sequences.deepen(depth)
        if prompt:
            sequences.time(min(prompt, model.executor.max_rows), 1)
            prefill = [parallel * prompt / sequences.time(prompt, 1) for _ in range(repeat)]
        if generate:
            sequences.time(1, min(generate, WARM_UP_STEPS))
            before = core.stats()
            decode = [parallel * generate / sequences.time(1, generate) for _ in range(repeat)]
            hit_rate = _hit_rate(before, core.stats())
    finally:
        sequences.release()

    peak = peak_memory_bytes()  # First, because measuring bandwidth takes a large buffer.
    decode_rate = bandwidth = share = None
    if decode:
        decode_rate = statistics.median(decode)
        bandwidth = model.measure_bandwidth()
        state = _state_bytes_read(model, depth + (generate + 1) / 2)
        step_bytes = model.active_weight_bytes + parallel * state
        share = step_bytes * (decode_rate / parallel) / bandwidth
    return BenchResult(
        version=version("magnitude-engine"),
        model=model.name,
        settings=dict(model.settings),
        prompt=prompt,
        generate=generate,
        depth=depth,
        parallel=parallel,
        repeat=repeat,
        prefill_tok_s=statistics.median(prefill) if prefill else None,
        decode_tok_s=decode_rate,
        prefill_samples=prefill,
        decode_samples=decode,
        peak_memory_bytes=peak,
        peak_device_bytes=model.executor.peak_device_bytes(),
        bandwidth_bytes_s=bandwidth,
        bandwidth_share=share,
        expert_hit_rate=hit_rate,
    )


def _hit_rate(before: Stats, after: Stats) -> float | None:
    needed = after.experts_needed - before.experts_needed
    return 1 - (after.experts_fetched - before.experts_fetched) / needed if needed else None


class _Sequences:
    """Parallel sequences, each with its own cached prefix that every run starts from."""

    def __init__(self, core: EngineCore, count: int) -> None:
        self._core = core
        self._prefixes: list[Prefix | None] = [None] * count
        self._random = random.Random(0)

    def deepen(self, depth: int) -> None:
        if not depth:
            return
        rows = self._core.model.executor.max_rows
        chunks = [min(rows, depth - start) for start in range(0, depth, rows)]
        with progress(f"Caching {depth} tokens", depth * len(self._prefixes)) as advance:
            for index in range(len(self._prefixes)):
                for chunk in chunks:
                    shorter = self._prefixes[index]
                    _, (job,) = self._run([shorter], chunk, 1, keep_prefix=True)
                    self._prefixes[index] = job.prefix
                    if shorter:
                        self._core.release(shorter)
                    advance(chunk)

    def time(self, new_tokens: int, steps: int) -> float:
        """Seconds for all sequences to read `new_tokens` and sample `steps` tokens."""
        preemptions = self._core.preemptions
        seconds, _ = self._run(self._prefixes, new_tokens, steps)
        if self._core.preemptions != preemptions:
            raise InsufficientMemoryError("memory ran out: lower depth or parallel")
        return seconds

    def release(self) -> None:
        for prefix in filter(None, self._prefixes):
            self._core.release(prefix)

    def _run(
        self,
        origins: Sequence[Prefix | None],
        new_tokens: int,
        steps: int,
        keep_prefix: bool = False,
    ) -> tuple[float, list[GenerationJob]]:
        model = self._core.model
        ended: SimpleQueue[float | MagnitudeError] = SimpleQueue()

        def listen(event: Delta | MagnitudeError) -> None:
            if isinstance(event, MagnitudeError):
                ended.put(event)
            elif event.finish_reason:
                ended.put(time.perf_counter())

        jobs = []
        for origin in origins:
            new = self._random.choices(range(model.vocabulary), k=new_tokens)
            request = Request(
                prompt=[*origin.tokens, *new] if origin else new,
                sampling=SamplingParams(temperature=0),
                ignore_eos=True,
            )
            jobs.append(
                GenerationJob(
                    *(model, request, listen, steps),
                    isolated=True,
                    origin=origin,
                    keep_prefix=keep_prefix,
                )
            )
        try:
            started = time.perf_counter()
            self._core.start(jobs)
            return max(receive(ended) for _ in jobs) - started, jobs
        finally:
            for job in jobs:
                job.cancel()


def _check_counts(low: int, **counts: int) -> None:
    for name, count in counts.items():
        if isinstance(count, bool) or not isinstance(count, int) or count < low:
            raise OptionError(f"{name} must be a whole number of at least {low}, not {count!r}")


def _check_fit(core: EngineCore, depth: int, added: int, parallel: int) -> None:
    model = core.model
    executor = model.executor
    if depth + added > model.context:
        raise OptionError(
            f"a depth of {depth} and {added} more tokens do not fit the context of {model.context}"
        )
    most = min(executor.max_rows, executor.max_outputs, core.max_requests)
    if parallel > most:
        raise OptionError(f"parallel is {parallel}, but at most {most} sequences run in one step")
    groups = [(pool.retention, pool.page_bytes) for pool in executor.pools]
    needed = parallel * (
        sequence_bytes(groups, depth, executor.max_rows)
        + sequence_bytes(groups, depth + added, executor.max_rows, shared=depth)
    )
    if needed > model.state_budget:
        raise InsufficientMemoryError(
            f"{parallel} x {depth + added} tokens need {size_text(needed)} of cache, but "
            f"{size_text(model.state_budget)} is available: lower depth or parallel"
        )


def _state_bytes_read(model: LoadedModel, tokens: float) -> float:
    """The cache bytes read by one decode step of a sequence with this many tokens."""
    total = 0.0
    for pool in model.executor.pools:
        retention = pool.retention
        if isinstance(retention, Recurrent):
            total += pool.page_bytes
        else:
            visible = min(tokens, retention.tokens) if isinstance(retention, Window) else tokens
            total += pool.page_bytes * visible / retention.page_tokens
    return total


def peak_memory_bytes() -> int:
    """The most physical memory that this process has held, mapped files included."""
    if sys.platform == "win32":
        return int(psutil.Process().memory_info().peak_wset)
    else:
        import resource

        # Linux carries ru_maxrss across exec, so it may be the peak of whatever started us.
        status = Path("/proc/self/status")
        if status.exists() and (match := re.search(rb"VmHWM:\s*(\d+) kB", status.read_bytes())):
            return int(match[1]) * 1024
        unit = 1 if sys.platform == "darwin" else 1024
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit
