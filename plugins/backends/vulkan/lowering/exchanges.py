"""The kernels before and after offloaded experts (kernels/exchange.glsl)."""

from ...gpu import HOST_INDICES, HOST_OUTPUT, HOST_ROWS, SENT_INDICES, SENT_SOURCE, Merge, Send
from ..source import Kernel
from .context import Context, VulkanGridOp


def _kernel(context: Context, slots: int, width: int) -> Kernel:
    kernel = Kernel("exchange", context.chip)
    kernel.define(SLOTS=slots, WIDTH=width, HOST_ROWS=HOST_ROWS, ROW_COUNT=context.row_count)
    return kernel


def send(context: Context, node: Send) -> VulkanGridOp:
    """Matmuls that need the experts read `experts`."""
    experts = node.experts
    kernel = _kernel(context, experts.indices.width, experts.source.width)
    kernel.define(EXPERTS=experts.count)
    kernel.point(INDICES=experts.indices, SOURCE=experts.source)
    kernel.point(SENT_INDICES=SENT_INDICES, SENT_SOURCE=SENT_SOURCE)
    launch = kernel.finish(lambda rows: rows)
    return VulkanGridOp(write=lambda _: launch, reads=node.reads, writes=[experts], exchange=node)


def merge(context: Context, node: Merge) -> VulkanGridOp:
    slots = node.experts.indices.width
    kernel = _kernel(context, slots, node.output.width // slots)
    kernel.point(HOST_INDICES=HOST_INDICES, HOST_OUTPUT=HOST_OUTPUT, OUTPUT=node.output)
    launch = kernel.finish(lambda rows: slots * rows if rows <= HOST_ROWS else 1)
    return VulkanGridOp(write=lambda _: launch, reads=node.reads, writes=node.reads, exchange=node)
