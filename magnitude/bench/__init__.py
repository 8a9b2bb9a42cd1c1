"""Speed and memory, measured as llama-bench does but through the scheduler and sampler."""

from magnitude.bench.benchmark import run_benchmark
from magnitude.bench.result import BenchResult

__all__ = ["BenchResult", "run_benchmark"]
