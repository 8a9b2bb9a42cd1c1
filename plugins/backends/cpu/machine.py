"""What all of a model's executors and trials share."""

from collections.abc import Mapping, Sequence

from attrs import frozen

from magnitude.api import Bytes, Floats, KVFormat, Tensor, digest, fusion

from .isa import Isa
from .library import Libraries
from .parameters import TunedStep, Workload, signature
from .program import Launch, Program, ThreadPool
from .streaming import Stream


@frozen(eq=False)
class Machine:
    identity: str
    isa: Isa
    libraries: Libraries
    pool: ThreadPool
    block: Bytes
    packed: Mapping[Tensor, Bytes]
    """Matrices and tables, as parts of `block`."""
    floats: Mapping[Tensor, Floats]
    """All other weights, but for the experts in `stream`."""
    stream: Stream | None = None

    def streams(self, step: fusion.Step) -> bool:
        return isinstance(step, fusion.Projection) and step.weights[0] in (self.stream or ())

    def program(self, launches: Sequence[Launch]) -> Program:
        return Program(launches, self.libraries, self.pool)

    def tuning_key(self, step: TunedStep, workload: Workload, kv: KVFormat) -> str:
        cache_format = kv if isinstance(step, fusion.Attend) else None
        return digest(self.identity, self.pool.threads, workload, signature(step), cache_format)
