"""Where a launch finds its operands."""

from collections.abc import Sequence

from attrs import frozen

from magnitude.api import KVFormat, State

from ..library import Argument
from ..model import CpuModel
from ..pages import Pool
from ..workspace import Workspace

ACTIVATIONS = (None, "silu", "gelu_tanh", "sigmoid")
"""The activations, in the order of kernels/vector.h."""


@frozen(eq=False)
class Context:
    model: CpuModel
    workspace: Workspace
    pools: Sequence[Pool]
    kv: KVFormat

    def locate(self, state: State) -> dict[str, Argument]:
        group = next(index for index, pool in enumerate(self.pools) if state in pool.offsets)
        return {"group": group, "offset": self.pools[group].offsets[state]}
