"""Writes the row ops of one wave as a kernel, in which each chain has blocks of its own."""

from collections.abc import Callable, Hashable, Sequence

from magnitude.api import Tensor

from ..gpu import Ranges, chains_of, parts_of
from .lowering.context import ROW, Context, VulkanRowOp
from .source import Code, Kernel, Launch, call

_MOST_FLOATS = 8 << 10
"""The most shared memory that a chain takes. More would leave a core with few blocks."""
_MOST_UNROLLED = 8 << 10
"""A compiler that unrolls the walks over more values keeps too many of them in registers."""
_NOWHERE = call("Address", 0)


def write_chains(
    context: Context, row_ops: Sequence[VulkanRowOp], read_later: Callable[[Hashable], bool]
) -> Launch:
    kernel, body, blocks, floats = Kernel("rows", context.chip), [], 0, 1
    room = min(context.chip.shared_bytes // 4 - 64, _MOST_FLOATS)
    for chain in chains_of(row_ops):
        # When decoding, a chain is spread thin, to end soonest.
        parts = parts_of(chain, narrowest=128 if context.uses_gemv else 2048)
        lines, used = _chain(kernel, chain, parts, room, read_later)
        body += [
            f"  if (which < {blocks + parts}) {{",
            f"    const Part part = Part(which - {blocks}, {parts});",
            *(f"    {line};" for line in lines),
            "    return;",
            "  }",
        ]
        widest = max(row_op.width for row_op in chain) // parts
        if widest > _MOST_UNROLLED and not context.chip.ample_registers:
            kernel.define(ROLLED=1)
        blocks, floats = blocks + parts, max(floats, used)
    kernel.define(ROOM=floats, UNIT_WORDS=max(row_op.unit_words for row_op in row_ops))
    main = [
        "void main() {",
        f"  const int row = BLOCK / {blocks}, which = BLOCK % {blocks};",
        f"  if (row >= {context.row_count}) return;",
        *body,
        "}",
    ]
    return kernel.finish(lambda rows: rows * blocks, sorted({s.header for s in row_ops}), main)


def _chain(
    kernel: Kernel,
    chain: Sequence[VulkanRowOp],
    parts: int,
    room: int,
    read_later: Callable[[Hashable], bool],
) -> tuple[list[str], int]:
    """The chain's statements, and its floats of shared memory, in which scratch comes first."""
    scratch = max(row_op.scratch for row_op in chain)
    shared = Ranges(room - scratch)
    last_use = {each.source: row_op for row_op in chain for each in row_op.inputs}
    held: dict[Hashable, int] = {}
    rows: dict[Hashable, Code] = {}

    def in_memory(place: Hashable, width: int) -> Code:
        address = kernel.address(place)
        return address if isinstance(place, Tensor) else call("advanced", address, ROW, 4 * width)

    def place_output(output: Hashable, width: int) -> Code:
        if output not in last_use:
            return call("Row", Code("MEMORY"), in_memory(output, width), 0)
        if (offset := shared.take(width // parts)) is None:
            return call("Row", Code("SPILLED"), in_memory(output, width), 0)
        held[output] = offset
        at = Code(f"{scratch + offset} - part.index * {width // parts}")
        if read_later(output):
            return call("Row", Code("SHARED | MEMORY"), in_memory(output, width), at)
        return call("Row", Code("SHARED"), _NOWHERE, at)

    lines: list[str] = []
    for row_op in chain:
        places = [
            rows.get(each.source)
            or call("Row", Code("MEMORY"), in_memory(each.source, each.width), 0)
            for each in row_op.inputs
        ]
        if lines:
            spilled = any(place in last_use and place not in held for place in rows)
            lines.append("buffer_barrier()" if spilled else "barrier()")
        if row_op.output is not None:
            rows[row_op.output] = place_output(row_op.output, row_op.width)
            places.insert(0, rows[row_op.output])
        lines.append(row_op.code(kernel, [*places, Code("0")] if row_op.scratch else places))
        for source in (each.source for each in row_op.inputs if last_use[each.source] is row_op):
            rows.pop(source, None)
            if source in held:
                shared.give_back(held.pop(source))
    return lines, scratch + shared.peak
