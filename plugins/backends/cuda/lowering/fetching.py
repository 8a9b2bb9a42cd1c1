"""The two kernels between a layer's routing and its offloaded experts (kernels/fetch.cuh)."""

from collections.abc import Collection, Hashable, Iterator

from magnitude.api import Choice, Experts, Value

from ..source import BLOCK, Code, KernelWriter, call, instance
from ..weights import Tiles
from .context import Context, CudaGridOp


def fetching(context: Context, experts: Experts, indices: Value) -> Iterator[CudaGridOp]:
    """Matmuls that need the experts read `experts`."""
    rows, assigned = "batch.outputs" if indices.selected else "batch.rows", (experts, "assigned")
    blocks = 2 * context.chip.multiprocessors

    def assign(kernel: KernelWriter, choice: Choice, unsettled: Collection[Hashable]) -> None:
        choices = Code(f"{rows} * {indices.width:d}")
        places = map(kernel.address, (indices, experts))
        code = call(instance("assign", experts.count), choices, *places)
        kernel.section("fetch", lambda _: 1, code, shared_bytes=12 * experts.count + 16)

    def fetch(kernel: KernelWriter, choice: Choice, unsettled: Collection[Hashable]) -> None:
        places = map(kernel.address, (experts, *map(Tiles, experts.tensors)))
        code = call(instance("fetch", experts.count), BLOCK, blocks, *places)
        kernel.section("fetch", lambda _: blocks, code)

    yield CudaGridOp(
        kind="assign_slots", write=assign, reads=[indices], writes=[assigned], alone=True
    )
    yield CudaGridOp(
        kind="fetch_experts", write=fetch, reads=[assigned], writes=[experts], alone=True
    )
