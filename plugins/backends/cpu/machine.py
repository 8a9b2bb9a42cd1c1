"""What all of a model's plans and trials share."""

from collections.abc import Mapping, Sequence
from typing import Any

from attrs import frozen
from numpy.typing import NDArray

from magnitude.api import KVFormat, Tensor, digest, fusion

from .isa import Isa
from .library import Libraries
from .lowering import Lowering
from .pages import Pool
from .parameters import Workload, signature
from .program import Launch, Program, ThreadPool
from .workspace import Workspace


@frozen(eq=False)
class Machine:
    identity: str
    isa: Isa
    libraries: Libraries
    pool: ThreadPool
    weights: Mapping[Tensor, NDArray[Any]]

    def lowering(self, workspace: Workspace, pools: Sequence[Pool], kv: KVFormat) -> Lowering:
        return Lowering(self.weights, workspace, pools, kv, self.isa.lanes, self.pool.threads)

    def program(self, launches: Sequence[Launch]) -> Program:
        return Program(launches, self.libraries, self.pool)

    def tuning_key(
        self, step: fusion.Projection | fusion.Attend, workload: Workload, kv: KVFormat
    ) -> str:
        cache_format = kv if isinstance(step, fusion.Attend) else None
        return digest(self.identity, self.pool.threads, workload, signature(step), cache_format)
