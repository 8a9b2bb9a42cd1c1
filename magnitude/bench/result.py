"""What a benchmark found."""

from collections.abc import Mapping
from typing import Any

from attrs import asdict, frozen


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
    """Of the whole process since it started, loading included."""
    peak_device_bytes: int | None
    """The same on a GPU, apart from what its driver takes; None on a CPU."""
    bandwidth_bytes_s: float | None
    """The device's measured read bandwidth."""
    bandwidth_share: float | None
    """The weights and state that decoding read in a second, over that bandwidth."""
    expert_hit_rate: float | None
    """The share of streamed experts that decoding found in memory."""

    def as_json(self) -> dict[str, Any]:
        return asdict(self)
