"""Writes the row ops of one kernel as chains (kernels/row_ops.cuh), each with blocks of its own."""

from collections.abc import Callable, Hashable, Iterator, Sequence

from magnitude.api import Tensor, round_up

from ..gpu import Ranges
from .division import Division, divide
from .lowering.context import FEW_ROWS, LIGHT, PART, ROW, Context, CudaRowOp
from .source import Code, KernelWriter, call, instance

_SHARED_FLOATS = 24 << 10
_LARGEST_FETCH = 8 << 10


def write_chain(
    kernel: KernelWriter,
    chain: Sequence[CudaRowOp],
    context: Context,
    read_elsewhere: Callable[[Hashable], bool],
) -> None:
    """In decoding, a chain is spread thin and fetches its constants early, to end soonest."""
    narrowest = 128 if context.rows <= FEW_ROWS else 512 if context.uses_gemv else 2048
    division = divide(chain, context.rows, narrowest)
    parts = division.parts
    last_use = {each.source: row_op for row_op in chain for each in row_op.inputs}
    shared = Ranges(_SHARED_FLOATS)
    held: dict[Hashable, tuple[int, Code]] = {}

    def hold(source: Hashable, width: int, whole: bool) -> Code | None:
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
    for source, width, whole in _fetched(chain, division, constants=context.uses_gemv):
        if room := hold(source, width, whole):
            code = call(instance("fetch", width), _part(whole), room, in_memory(source, width))
            (early if isinstance(source, Tensor) else fetches).append(code)

    body: list[str] = []
    for index, row_op in enumerate(chain):
        found, whole = Code(f"found{index}"), row_op in division.whole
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
            kept = hold(output, row_op.width, whole) if output in last_use else None
            written = (
                in_memory(output, row_op.width) if read_elsewhere(output) or not kept else None
            )
            out = instance("Out", kept is not None, written is not None)
            places.insert(0, Code(f"{out}{{{kept or 'nullptr'}, {written or 'nullptr'}}}"))
        body += ["__syncthreads()"] if index else []
        code = row_op.code(kernel, places, found)
        body.append(f"{{ const Part<1> {PART}{{0}}; {code}; }}" if whole else code)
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
        f"if (row >= {context.row_count}) return wait_for_previous()",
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
    chain: Sequence[CudaRowOp], division: Division, constants: bool
) -> Iterator[tuple[Hashable, int, bool]]:
    """The inputs from outside the chain that are worth copying into shared memory, each with its
    width and whether a block needs all of it."""
    outputs, parts = {row_op.output for row_op in chain}, division.parts
    uses = [(each, division.needs_all(op, each)) for op in chain for each in op.inputs]
    wholes = {each.source for each, whole in uses if whole}
    for source, width in {each.source: each.width for each, _ in uses}.items():
        constant, whole = isinstance(source, Tensor), source in wholes
        # A constant is copied while the block waits anyway. Other copies hold up all its parts.
        copied = width // parts if not whole else width if constant else width * min(parts, 8)
        if source not in outputs and (constants or not constant) and copied <= _LARGEST_FETCH:
            yield source, width, whole
