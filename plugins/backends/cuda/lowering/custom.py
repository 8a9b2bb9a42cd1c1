"""Custom ops that run as their Triton kernels.

Such a kernel does not wait for the one before it, so it gets no programmatic dependent launch, and
starts once that one has ended. Nor does it let the next one start before its own end.
"""

from collections.abc import Collection, Hashable

from magnitude.api import Choice, fusion

from ..source import KernelWriter, Launch
from .context import FEW_ROWS, Context, CudaGridOp


def launch(context: Context, node: fusion.Custom) -> CudaGridOp:
    op = context.triton_ops[node.output]
    size = "decode" if context.rows <= FEW_ROWS else "batch"

    def write(kernel: KernelWriter, choice: Choice, unsettled: Collection[Hashable]) -> None:
        source = op.source(choice, size if context.uses_gemv else "prefill")
        kernel.whole = Launch(source, (*node.operands, node.output), sections=())

    return CudaGridOp(
        kind="triton",
        write=write,
        reads=node.reads,
        writes=node.writes,
        space=node.offer.kernel.parameters,
        label="(Triton)",
    )
