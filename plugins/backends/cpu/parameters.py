"""The tunable parameters of each kernel. The first value of each is its default."""

from collections.abc import Iterable, Sequence
from typing import Literal

from attrs import astuple

from magnitude.api import fusion

from .isa import AMX, Isa
from .layout import suits_amx

Workload = Literal["decode", "prefill"]
Space = dict[str, Sequence[int]]
TunedNode = fusion.Projection | fusion.Attend

PREFETCH_BYTES = 8192
"""A core's bandwidth times memory's latency, on a server. Too few cost far more than too many."""


def space(node: TunedNode, workload: Workload, isa: Isa) -> Space:
    if isinstance(node, fusion.Attend):
        return _attention(query_share(node), workload, isa)
    if workload == "decode":
        return {
            "prefetch": (PREFETCH_BYTES, 4096, 2048, 16384, 1024),
            "task_kib": (512, 128, 32),
            "near": (1, 0),
            "strips": (1, 2, 4),
        }
    if isa is AMX and all(map(suits_amx, node.weights)):
        return {"amx_kib": (768, 384, 1536), "strips": (2, 3, 1), "tokens": (8,)}
    roomy = isa.registers > 16
    return {
        "tokens": (8, 5, 6, 4) if roomy else (6, 4, 8),
        "strips": (2, 3, 4, 1) if roomy else (1, 2),
        "block_kib": (256, 128, 512),
    }


def workload_of(rows: int) -> Workload:
    """For a step of one span."""
    return "decode" if rows == 1 else "prefill"


def query_share(node: fusion.Attend) -> int:
    """Query heads for each cache head."""
    return node.queries.width // (node.op.cache.heads * node.op.cache.key_dim)


def _attention(share: int, workload: Workload, isa: Isa) -> Space:
    roomy = isa.registers > 16
    vectors = (4, 2) if roomy else (2, 4, 1)
    if workload == "prefill":
        return {"queries": (4, 6, 3, 2), "vectors": vectors, "task_queries": (64, 128, 32)}
    # Take a cache head's queries in equal sets, as large as the registers allow.
    fitting = [size for size in range(1, 7 if roomy else 5) if share % size == 0]
    return {
        "queries": _distinct([fitting[-1], min(share, 4), *reversed(fitting)]),
        "vectors": vectors,
        "prefetch": (2, 1, 3),
        "tasks_a_thread": (8, 4, 16),
    }


def signature(node: TunedNode) -> tuple[object, ...]:
    """Steps with the same signature share their tuning."""
    widths = tuple(value.width for value in node.reads + node.writes)
    if isinstance(node, fusion.Attend):
        return astuple(node.op.cache, recurse=False), widths
    weights = tuple((weight.format, weight.shape) for weight in node.weights)
    return weights, widths, tuple(bool(matmul.gate) for matmul in node.matmuls)


def _distinct(values: Iterable[int]) -> tuple[int, ...]:
    return tuple(dict.fromkeys(values))
