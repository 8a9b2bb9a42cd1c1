"""What `magnitude hardware` and `magnitude models` find. The fields are their `--json`."""

from collections.abc import Sequence

from attrs import frozen


@frozen(kw_only=True)
class PhysicalDevice:
    name: str
    kind: str
    """`cpu`, `integrated` or `discrete`. The first two share the computer's memory."""
    backends: Sequence[str]
    """Those that see it, the preferred one first."""
    used: bool
    """Whether models run on it."""
    total_bytes: int
    usable_bytes: int
    """What a model may take now."""
    bandwidth_bytes_s: float | None
    """Measured. None if no backend opens it."""
    note: str | None = None
    """Why it cannot be used."""


@frozen(kw_only=True)
class Estimate:
    """One variant of a model. A figure is None if the catalog lacks the facts for it."""

    model: str
    """`id:variant`, as commands take it."""
    name: str
    license: str | None
    checked: bool
    """Whether its entry was ever compared with the hub."""
    score: float | None
    """The original model's, on `Assessment.benchmark`."""
    downloaded: bool
    download_bytes: int | None
    context: int
    """The depth that the figures are for."""
    fits: bool | None = None
    drafter: str | None = None
    """`fits`, `too large` or `unknown size`. None if it has none."""
    memory_bytes: int | None = None
    longest_context: int | None = None
    """For each agent. 0 if not even the weights fit."""
    decode_tok_s: float | None = None
    """For each agent while all decode, without drafting. None if it does not fit."""
    prefill_tok_s: float | None = None


@frozen(kw_only=True)
class Assessment:
    device: str
    backend: str
    usable_bytes: int
    context: int
    agents: int
    benchmark: str | None
    models: Sequence[Estimate]
    recommended: str | None
    """An `Estimate.model`. None if nothing fits."""
    reason: str
    """A sentence that explains the recommendation, or its absence."""
