"""The tunable parameters of each kernel. The first value of each is its default."""

from collections.abc import Iterable, Sequence
from typing import Literal

from attrs import astuple

from magnitude.api import fusion

from .isa import Isa

Workload = Literal["decode", "prefill"]
Space = dict[str, Sequence[int]]
MAX_TILE_TOKENS = 12


def space(step: fusion.Projection | fusion.Attend, workload: Workload, isa: Isa) -> Space:
    if isinstance(step, fusion.Attend):
        cache = step.op.cache
        return _attention(step.queries.width // (cache.heads * cache.key_dim), workload, isa)
    if workload == "decode":
        return {
            "strips": (1, 2, 4),
            "prefetch": (1024, 2048, 4096),
            "task_kib": (128, 32, 512),
        }
    roomy = isa.registers > 16
    return {
        "tokens": (6, 4, 8, MAX_TILE_TOKENS) if roomy else (6, 4, 8),
        "strips": (2, 3, 4, 1) if roomy else (1, 2),
        "block_kib": (256, 128, 512),
    }


def _attention(share: int, workload: Workload, isa: Isa) -> Space:
    roomy = isa.registers > 16
    vectors = (4, 2) if roomy else (2, 4, 1)
    if workload == "prefill":
        return {"queries": (4, 6, 3, 2), "vectors": vectors, "rows": (16, 32, 8)}
    # Take a cache head's queries in equal sets, as large as the registers allow.
    fitting = [size for size in range(1, 7 if roomy else 5) if share % size == 0]
    return {
        "queries": _distinct([fitting[-1], min(share, 4), *reversed(fitting)]),
        "vectors": vectors,
        "prefetch": (1, 2),
        "tasks_a_thread": (8, 4, 16),
    }


def signature(step: fusion.Projection | fusion.Attend) -> tuple[object, ...]:
    """Steps with the same signature share their tuning."""
    if isinstance(step, fusion.Attend):
        return step.queries.width, astuple(step.op.cache, recurse=False)
    weights = tuple((weight.format, weight.shape) for weight in step.weights)
    return weights, tuple((bool(p.gate), bool(p.residual)) for p in step.products)


def _distinct(values: Iterable[int]) -> tuple[int, ...]:
    return tuple(dict.fromkeys(values))
