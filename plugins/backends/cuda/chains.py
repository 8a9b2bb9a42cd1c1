"""Writes the row ops of one kernel as chains (kernels/row_ops.cuh), each with blocks of its own."""

from collections.abc import Callable, Collection, Hashable, Sequence

from magnitude.api import Tensor, round_up

from ..gpu import Ranges, RowOperand, parts_of
from .lowering.context import LIGHT, PART, ROW, CudaRowOp
from .source import Code, KernelWriter, call, instance

_SHARED_FLOATS = 24 << 10
_LARGEST_FETCH = 8 << 10


def write_chain(
    kernel: KernelWriter,
    chain: Sequence[CudaRowOp],
    rows: str,
    decoding: bool,
    read_elsewhere: Callable[[Hashable], bool],
) -> None:
    """When `decoding`, a chain is spread thin and fetches its constants early, to end soonest."""
    outputs = {row_op.output for row_op in chain}
    inputs = [each for row_op in chain for each in row_op.inputs]
    parts = parts_of(chain, narrowest=128 if decoding else 2048)
    last_use = {each.source: row_op for row_op in chain for each in row_op.inputs}
    shared = Ranges(_SHARED_FLOATS)
    held: dict[Hashable, tuple[int, Code]] = {}

    def hold(source: Hashable, width: int, whole: bool = False) -> Code | None:
        offset = shared.take(round_up(width if whole else width // parts, 4))
        if offset is None:
            return None
        held[source] = offset, call(f"{_part(whole)}.{instance('room', width)}", offset)
        return held[source][1]

    def in_memory(source: Hashable, width: int) -> Code:
        row = 0 if isinstance(source, Tensor) else ROW
        return call(instance("row_of", width), kernel.address(source), row)

    early: list[str] = []
    fetches: list[str] = []
    for each in _fetched(inputs, outputs, parts, decoding):
        if room := hold(each.source, each.width, whole=not each.aligned):
            fetch = instance("fetch", each.width)
            code = call(fetch, _part(not each.aligned), room, in_memory(each.source, each.width))
            (early if isinstance(each.source, Tensor) else fetches).append(code)

    body: list[str] = []
    for index, row_op in enumerate(chain):
        found = Code(f"found{index}")
        if row_op.early:
            early.append(f"const auto {found} = {row_op.early(kernel)}")
        places = [
            held[each.source][1] if each.source in held else in_memory(each.source, each.width)
            for each in row_op.inputs
        ]
        scratch = shared.take(row_op.scratch, always=True) if row_op.scratch else None
        if scratch is not None:
            places.append(call("Part<1>{0}.room<1>", scratch))
        if (output := row_op.output) is not None:
            kept = hold(output, row_op.width) if output in last_use else None
            written = (
                in_memory(output, row_op.width) if read_elsewhere(output) or not kept else None
            )
            out = instance("Out", kept is not None, written is not None)
            places.insert(0, Code(f"{out}{{{kept or 'nullptr'}, {written or 'nullptr'}}}"))
        body += ["__syncthreads()"] if index else []
        body.append(row_op.code(kernel, places, found))
        for each in row_op.inputs:
            if last_use[each.source] is row_op and each.source in held:
                shared.give_back(held.pop(each.source)[0])
        if scratch is not None:
            shared.give_back(scratch)

    kernel.section(
        " ".join({"row_ops", *(row_op.header for row_op in chain)}),
        lambda count: count * parts,
        f"const int row = block / {parts}",
        f"const Part<{parts}> part{{block % {parts}}}",
        "let_next_start()",
        f"if (row >= {rows}) return wait_for_previous()",
        *early,
        "wait_for_previous()",
        *fetches,
        "finish_fetches()",
        *body,
        shared_bytes=4 * shared.peak,
        first=kernel.name != LIGHT,
    )


def _part(whole: bool) -> Code:
    return Code("Part<1>{0}") if whole else PART


def _fetched(
    inputs: Sequence[RowOperand], outputs: Collection[Hashable], parts: int, constants: bool
) -> list[RowOperand]:
    """The inputs from outside the chain that are worth copying into shared memory."""
    outside: dict[Hashable, RowOperand] = {}
    for each in inputs:
        wanted = constants or not isinstance(each.source, Tensor)
        if wanted and each.source not in outputs and outside.get(each.source, each).aligned:
            outside[each.source] = each
    return [
        each
        for each in outside.values()
        if (each.width // parts if each.aligned else each.width * min(parts, 8)) <= _LARGEST_FETCH
    ]
