"""A model that is loaded on the CPU, which all its executors and trials share."""

from collections.abc import Mapping, Sequence

from attrs import Factory, frozen

from magnitude.api import Bytes, Floats, KVFormat, Tensor, digest, fusion

from .expert_cache import ExpertCache
from .isa import Isa
from .library import Argument, Libraries
from .parameters import TunedNode, Workload, signature
from .program import Launch, Program, ThreadPool


@frozen(eq=False)
class CpuModel:
    identity: str
    isa: Isa
    libraries: Libraries
    pool: ThreadPool
    block: Bytes
    packed: Mapping[Tensor, Bytes]
    """Matrices and tables, as parts of `block`."""
    floats: Mapping[Tensor, Floats]
    """All other weights, but for the experts in `expert_cache`."""
    expert_cache: ExpertCache | None = None
    stored: Mapping[Tensor, Mapping[str, Argument]] = Factory(dict)
    """For experts that are read as their file has them: the arguments that say where they are."""

    def offloads(self, node: fusion.Node) -> bool:
        return isinstance(node, fusion.Projection) and node.weights[0] in (self.expert_cache or ())

    def program(self, launches: Sequence[Launch]) -> Program:
        return Program(launches, self.libraries, self.pool)

    def tuning_key(self, node: TunedNode, workload: Workload, kv: KVFormat) -> str:
        cache_format = kv if isinstance(node, fusion.Attend) else None
        return digest(self.identity, self.pool.threads, workload, signature(node), cache_format)
