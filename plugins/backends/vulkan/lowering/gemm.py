"""GEMM: matmuls for many tokens (kernels/gemm.glsl), and sorting those tokens by expert."""

from collections.abc import Hashable, Iterator

from magnitude.api import Choice, Tensor, Value, bucket, ceil_div, fusion, ops

from ...gpu import Buffer
from ..chip import Chip
from ..layout import UNIT, layout_of
from ..source import Kernel, Launch
from ..weights import Strips
from .context import Context, VulkanGridOp


def label_of(weight: Tensor) -> str:
    return f"{weight.format.name} {'x'.join(map(str, weight.shape))}"


def gemm(
    context: Context,
    node: fusion.Projection,
    op: ops.Linear,
    operand: Buffer,
    vector_cells: int,
    output: Hashable,
) -> Iterator[VulkanGridOp]:
    chip, weight, slots = context.chip, op.weight, op.slots
    height, columns = weight.shape[-2:]
    matrices = weight.rows // height
    # A block computes a whole bundle, so that is about the tokens that one matrix gets.
    each = bucket(ceil_div(context.rows * slots, matrices))
    bundle = min(max(each, 16), 64 if chip.matrices else 32)
    experts = context.offloaded.get(weight)
    routes: dict[str, Hashable] = {}
    if node.indices:
        if ("ORDER", node.indices, matrices) not in context.made:
            yield _route(context, node.indices, matrices, bundle)
        routes = {name: context.made[name, node.indices, matrices] for name in ("ORDER", "BUNDLES")}

    def write(choice: Choice) -> Launch:
        tokens = bundle if routes else choice["tokens"]
        rows = min(choice["rows"], max(bucket(height), 32))
        step_units = 1 if ceil_div(columns, UNIT) % 2 else choice["step"]
        kernel, rows = _gemm_kernel(
            chip.tuned(choice), choice["threads"], tokens, rows, step_units, bool(choice["ahead"])
        )
        kernel.point(WEIGHTS=Strips(weight), OPERAND=operand, OUTPUT=output, **routes)
        kernel.define(
            LAYOUT=layout_of(weight).code,
            OFFLOADED=1 if experts else None,
            UNIT_WORDS=layout_of(weight).unit_words,
            COLUMNS=columns,
            HEIGHT=height,
            SLOTS=slots,
            VECTORS=node.source.width // columns,
            VECTOR_CELLS=vector_cells,
            ROW_COUNT=context.row_count,
        )
        across = ceil_div(height, rows)
        if routes:
            return kernel.finish(lambda count: across * _bundles(count * slots, matrices, bundle))
        return kernel.finish(lambda count: across * slots * ceil_div(count, tokens))

    sizes = (128, 64, 256) if chip.matrices else (64, 128, 32)
    ahead = (1, 0) if chip.ample_registers else (0, 1)
    # Taller tiles read each vector less often, but leave fewer blocks.
    tall = _most_sums(chip) > 64 and context.rows * slots * height >= 256 * 128 * chip.cores
    yield VulkanGridOp(
        write=write,
        reads=[operand, *routes.values(), *filter(None, [experts])],
        writes=[output],
        label=label_of(weight),
        work=lambda count, _: 2 * count * slots * height * columns,
        space={
            "threads": (256, 128) if chip.matrices else (128, 256),
            "rows": (256, 128, 64) if tall else sizes,
            **({} if routes else {"tokens": sizes}),
            "step": (2, 1),
            "ahead": ahead if chip.matrices else (0,),
            **chip.subgroup_space,
        },
        witness=slots * height,
    )


def _most_sums(chip: Chip) -> int:
    """How many a thread has registers for."""
    return 128 if chip.matrices and chip.ample_registers else 64


def _gemm_kernel(
    chip: Chip, threads: int, tokens: int, rows: int, step: int, ahead: bool
) -> tuple[Kernel, int]:
    """The nearest that fits in registers and shared memory, and the rows that it came to."""
    (m, n, k), room = chip.fragment, (chip.shared_bytes - 8 * tokens) // 16
    threads = min(threads, chip.most_threads)
    while rows * tokens > threads * _most_sums(chip) or (rows + tokens) * 5 > room:
        rows //= 2
    step = step if (rows + tokens) * (4 * step + 1) <= room else 1
    teams = min(threads // chip.team, (tokens // m) * (rows // n))
    across = 1
    while teams // across > tokens // m or (
        2 * across <= min(teams, rows // n) and rows // across > tokens * across // teams
    ):
        across *= 2
    kernel = Kernel("gemm", chip, teams * chip.team)
    kernel.specialize(TOKENS=tokens, ROWS=rows, STEP=step, TEAMS_ACROSS=across)
    kernel.specialize(FRAGMENTS_AHEAD=int(ahead and 16 * step == k))
    kernel.specialize(ROOM=max((rows + tokens) * (4 * step + 1), teams * m * n // 4))
    return kernel, rows


def _bundles(vectors: int, matrices: int, bundle: int) -> int:
    return vectors // bundle + min(matrices, vectors)


def _route(context: Context, indices: Value, matrices: int, bundle: int) -> VulkanGridOp:
    capacity = _bundles(context.rows * indices.width, matrices, bundle)
    order = context.made["ORDER", indices, matrices] = context.floats(indices.width)
    bundles = context.made["BUNDLES", indices, matrices] = Buffer(16 * capacity)
    kernel = Kernel("route", context.chip, 256)
    kernel.point(INDICES=indices, ORDER=order, BUNDLES=bundles)
    kernel.define(MATRICES=matrices, SLOTS=indices.width, BUNDLE=bundle, CAPACITY=capacity)
    kernel.define(ROW_COUNT=context.row_count)
    return VulkanGridOp(
        write=lambda _: kernel.finish(lambda _: 1), reads=[indices], writes=[order, bundles]
    )
