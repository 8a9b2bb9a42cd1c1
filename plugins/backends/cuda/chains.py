"""Writes the stages of one kernel as chains (kernels/stages.cuh), each with blocks of its own."""

from collections.abc import Callable, Collection, Hashable, Sequence

from magnitude.api import Tensor
from magnitude.api import gpu as planning

from .lowering.task import LIGHT, PART, ROW, Input, Stage
from .source import Code, KernelWriter, call, instance, round_up

_SHARED_FLOATS = 24 << 10
_LARGEST_FETCH = 8 << 10


def write_chain(
    kernel: KernelWriter,
    chain: Sequence[Stage],
    rows: str,
    decoding: bool,
    read_elsewhere: Callable[[Hashable], bool],
) -> None:
    """When `decoding`, a chain is spread thin and fetches its constants early, to end soonest."""
    outputs = {stage.output for stage in chain}
    inputs = [each for stage in chain for each in stage.inputs]
    parts = planning.parts_of(chain, narrowest=128 if decoding else 2048)
    last_use = {each.source: stage for stage in chain for each in stage.inputs}
    shared = planning.Ranges(_SHARED_FLOATS)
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
    for index, stage in enumerate(chain):
        found = Code(f"found{index}")
        if stage.early:
            early.append(f"const auto {found} = {stage.early(kernel)}")
        places = [
            held[each.source][1] if each.source in held else in_memory(each.source, each.width)
            for each in stage.inputs
        ]
        scratch = shared.take(stage.scratch, always=True) if stage.scratch else None
        if scratch is not None:
            places.append(call("Part<1>{0}.room<1>", scratch))
        if (output := stage.output) is not None:
            kept = hold(output, stage.width) if output in last_use else None
            written = in_memory(output, stage.width) if read_elsewhere(output) or not kept else None
            out = instance("Out", kept is not None, written is not None)
            places.insert(0, Code(f"{out}{{{kept or 'nullptr'}, {written or 'nullptr'}}}"))
        body += ["__syncthreads()"] if index else []
        body.append(stage.code(kernel, places, found))
        for each in stage.inputs:
            if last_use[each.source] is stage and each.source in held:
                shared.give_back(held.pop(each.source)[0])
        if scratch is not None:
            shared.give_back(scratch)

    kernel.job(
        " ".join({"stages", *(stage.header for stage in chain)}),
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
    inputs: Sequence[Input], outputs: Collection[Hashable], parts: int, constants: bool
) -> list[Input]:
    """The inputs from outside the chain that are worth copying into shared memory."""
    outside: dict[Hashable, Input] = {}
    for each in inputs:
        wanted = constants or not isinstance(each.source, Tensor)
        if wanted and each.source not in outputs and outside.get(each.source, each).aligned:
            outside[each.source] = each
    return [
        each
        for each in outside.values()
        if (each.width // parts if each.aligned else each.width * min(parts, 8)) <= _LARGEST_FETCH
    ]
