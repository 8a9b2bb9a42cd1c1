"""Writes the stages of one wave as a kernel, in which each chain has blocks of its own."""

from collections.abc import Callable, Hashable, Sequence

from magnitude.api import Tensor
from magnitude.api import gpu as planning

from .lowering.task import ROW, Context, Stage
from .source import Code, Kernel, Launch, call

_MOST_FLOATS = 8 << 10
"""Of shared memory. More would leave a core with few blocks."""
_NOWHERE = call("Address", 0)


def write_chains(
    context: Context, stages: Sequence[Stage], read_later: Callable[[Hashable], bool]
) -> Launch:
    kernel, body, blocks, floats = Kernel("rows", context.chip), [], 0, 1
    room = min(context.chip.shared_bytes // 4 - 64, _MOST_FLOATS)
    for chain in planning.chains_of(stages):
        # When decoding, a chain is spread thin, to end soonest.
        parts = planning.parts_of(chain, narrowest=128 if context.streams else 2048)
        lines, used = _chain(kernel, chain, parts, room, read_later)
        body += [
            f"  if (which < {blocks + parts}) {{",
            f"    const Part part = Part(which - {blocks}, {parts});",
            *(f"    {line};" for line in lines),
            "    return;",
            "  }",
        ]
        blocks, floats = blocks + parts, max(floats, used)
    kernel.define(ROOM=floats, UNIT_WORDS=max(stage.unit_words for stage in stages))
    main = [
        "void main() {",
        f"  const int row = BLOCK / {blocks}, which = BLOCK % {blocks};",
        f"  if (row >= {context.row_count}) return;",
        *body,
        "}",
    ]
    return kernel.finish(lambda rows: rows * blocks, sorted({s.header for s in stages}), main)


def _chain(
    kernel: Kernel,
    chain: Sequence[Stage],
    parts: int,
    room: int,
    read_later: Callable[[Hashable], bool],
) -> tuple[list[str], int]:
    """Its statements, and the floats of shared memory that they use. Scratch comes first."""
    scratch = max(stage.scratch for stage in chain)
    shared = planning.Ranges(room - scratch)
    last_use = {each.source: stage for stage in chain for each in stage.inputs}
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
    for stage in chain:
        places = [
            rows.get(each.source)
            or call("Row", Code("MEMORY"), in_memory(each.source, each.width), 0)
            for each in stage.inputs
        ]
        if lines:
            spilled = any(place in last_use and place not in held for place in rows)
            lines.append("buffer_barrier()" if spilled else "barrier()")
        if stage.output is not None:
            rows[stage.output] = place_output(stage.output, stage.width)
            places.insert(0, rows[stage.output])
        lines.append(stage.code(kernel, [*places, Code("0")] if stage.scratch else places))
        for source in (each.source for each in stage.inputs if last_use[each.source] is stage):
            rows.pop(source, None)
            if source in held:
                shared.give_back(held.pop(source))
    return lines, scratch + shared.peak
