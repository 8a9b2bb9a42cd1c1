"""Projections: a stage that makes the operand, then a job for each product."""

from collections.abc import Collection, Hashable, Iterator

from magnitude.api import Choice, Value, fusion

from ..layout import TILE_COLUMNS, TILE_ROWS, strips, tile_of, tiles_across
from ..source import BLOCK, Code, KernelWriter, call, ceil_div, instance, member, round_up, struct
from ..weights import Tiles
from .fetching import fetching
from .folding import MOST_MIXING_WARPS, Folds, takes_as_operand
from .rows import norm, source_of
from .task import BATCH, PART, ROW, Buffer, Context, Input, Job, Space, Stage, Task

BUNDLE = 128
"""The most tokens of one expert that a block of a tiled product takes."""
_STAGES = 5
_STAGED_TOKEN_BYTES = 2 * TILE_COLUMNS + 64
_ROOM_FOR_STAGING = 160 << 10
"""With less shared memory, staged inputs leave room for fewer blocks than registers do."""


def projection(context: Context, step: fusion.Projection) -> Iterator[Task]:
    columns = step.weights[0].columns
    key = "operand", step.source, step.norm, columns
    if key not in context.made:
        context.made[key] = _operand_buffer(context, step.source.width, columns)
        yield from _prepare(context, step, columns, context.made[key])
    routes = None
    if step.indices and not context.streams:
        matrices = step.weights[0].shape[0]
        if ("order", step.indices, matrices) not in context.made:
            yield _route(context, step.indices, matrices)
        routes = [context.made[part, step.indices, matrices] for part in ("order", "bundles")]
    experts = context.graph.offloaded.get(step.weights[0])
    if experts and step.indices and experts not in context.written:
        yield from fetching(context, experts, step.indices)
    for product in step.products:
        lowered = _Product(context, step, product, context.made[key], routes or [])
        if lowered.folds.shares:
            context.postponed[lowered.folds.output] = lowered.job()
        else:
            yield lowered.job()


def _operand_buffer(context: Context, width: int, columns: int) -> Buffer:
    return context.buffer(width // columns * round_up(columns, TILE_COLUMNS) * 2)


def _prepare(
    context: Context, step: fusion.Projection, columns: int, operand: Buffer
) -> Iterator[Stage]:
    width, source = step.source.width, source_of(step.source)
    if step.norm:
        source = Input(normed := context.buffer(4 * width), width)
        yield norm(step.norm, step.source, normed)
    function = instance("prepare", width // columns, columns, context.streams)
    yield Stage(
        code=lambda kernel, places, _: call(function, PART, kernel.address(operand), ROW, *places),
        inputs=[source],
        far_writes=[operand],
        segments=width // (columns if columns % TILE_COLUMNS else TILE_COLUMNS),
    )


def _bundles(rows: int, slots: int, matrices: int) -> int:
    return rows * slots // BUNDLE + min(matrices, rows * slots)


def _route(context: Context, indices: Value, matrices: int) -> Job:
    capacity = _bundles(context.mode.rows, indices.width, matrices)
    order = context.made["order", indices, matrices] = context.buffer(4 * indices.width)
    bundles = context.made["bundles", indices, matrices] = Buffer(16 * capacity)

    def write(kernel: KernelWriter, choice: Choice, unsettled: Collection[Hashable]) -> None:
        kernel.threads = 1024
        vectors = Code(f"batch.rows * {indices.width:d}")
        places = map(kernel.address, (indices, order, bundles))
        code = call(instance("route", matrices, BUNDLE), vectors, capacity, *places)
        kernel.job("route", lambda _: 1, code, shared_bytes=12 * matrices)

    return Job(kind="sort_by_expert", write=write, reads=[indices], writes=[order, bundles])


class _Product:
    def __init__(
        self,
        context: Context,
        step: fusion.Projection,
        product: fusion.Product,
        operand: Buffer,
        routes: list[Buffer],
    ) -> None:
        self._context, self._indices, self._routes = context, step.indices, routes
        self._product, self._operand = product, operand
        up, gate = product.linear, product.gate[0] if product.gate else None
        self._up, self._gate, self._slots = up, gate, up.slots
        self._matrices = up.weight.shape[0] if up.stacked else 1
        self._strips, self._tiles = strips(up.weight), tiles_across(up.weight)
        self._registers = sum(tile_of(op.weight.format).registers for op in (up, gate) if op)
        self._rows = Code("batch.outputs" if product.output.selected else "batch.rows")
        self._fetched = context.graph.offloaded.get(up.weight)
        self.folds = Folds(context, step, product, operand)
        self._output: Value | None = self.folds.output
        self._output_operand: Buffer | None = None
        self._next_columns = up.weight.shape[-2]
        self._feed_next_product()
        self._shape = struct(
            "Product",
            up=tile_of(up.weight.format).code,
            gate=tile_of((gate or up).weight.format).code,
            activation=member("Function", product.gate[1] if product.gate else "none"),
            rows=up.weight.shape[-2],
            columns=up.weight.columns,
            matrices=self._matrices,
            slots=up.slots,
            routed=step.indices is not None,
            input_each=step.source.width > up.weight.columns,
            fetched=self._fetched is not None,
            next_columns=self._next_columns,
        )

    def job(self) -> Job:
        streams, folds = self._context.streams, self.folds
        extras = [self._indices, folds.input_squares, *folds.reads] if streams else self._routes
        streamed = "mixed" if folds.shares else "streamed"
        return Job(
            kind=streamed if streams else "experts" if self._indices else "tiled",
            write=self._stream if streams else self._tile,
            reads=[*filter(None, [self._operand, self._product.residual, self._fetched, *extras])],
            writes=[*filter(None, [self._output, self._output_operand, folds.output_squares])],
            space=self._streaming_space() if streams else self._tiling_space(),
            shares_kernel=not folds.shares,
            carries_stages=streams,
            blocks=self._slots * ceil_div(self._strips * min(self._tiles, 8), 8),
            one_wave={"depth": (2, 1), "resident": (16, 24)} if streams else {},
            label=f"{self._up.weight.format.name} {'x'.join(map(str, self._up.weight.shape))}",
        )

    def _feed_next_product(self) -> None:
        """Write the operand of the next product directly. Only decoding, where each kernel counts,
        also cuts it anew and pads it."""
        context, output, rows = self._context, self.folds.output, self._next_columns
        readers, whole_tiles = context.readers[output], rows % TILE_COLUMNS == 0
        cuts = [rows] if whole_tiles else []
        if context.streams:
            cuts += [r.weights[0].columns for r in readers if isinstance(r, fusion.Projection)]
        for columns in cuts:
            if direct := [r for r in readers if takes_as_operand(r, output, columns, None)]:
                self._next_columns = columns
                self._output_operand = _operand_buffer(context, output.width, columns)
                context.made["operand", output, None, columns] = self._output_operand
                if len(direct) == len(readers) and output not in context.kept:
                    self._output = None
                return
        if whole_tiles and output.width == rows:
            self._output_operand = self.folds.begin_norm()

    def _operands(self, kernel: KernelWriter) -> Code:
        up, gate = self._up, self._gate
        return struct(
            instance("Operands", self._shape),
            up=kernel.address(Tiles(up.weight)),
            gate=kernel.address(gate and Tiles(gate.weight)),
            up_bias=kernel.address(up.bias),
            gate_bias=kernel.address(gate and gate.bias),
            input=kernel.address(self._operand),
            residual=kernel.address(self._product.residual),
            output=kernel.address(self._output),
            output_operand=kernel.address(self._output_operand),
        )

    def _streaming_space(self) -> Space:
        """A block that mixes has `split` warps for each slot."""
        splits = [n for n in (2, 1, 4) if n * self._slots <= MOST_MIXING_WARPS]
        roomy = self._context.chip.shared_bytes >= _ROOM_FOR_STAGING
        return {
            "bypass": (0, 1),
            "staged": (1, 0) if roomy and self._context.mode.eights == 1 else (0, 1),
            **({"split": splits} if self.folds.shares else {"warps": (8, 4), "split": (8, 4, 2)}),
            "depth": (1, 2),
            "resident": (24, 16, 20, 32),
        }

    def _stream(
        self, kernel: KernelWriter, choice: Choice, unsettled: Collection[Hashable]
    ) -> None:
        """`resident` warps are to fit on a multiprocessor, if the tiles leave registers for it."""
        context, folds = self._context, self.folds
        eights = 1 if self._indices else context.mode.eights
        split = min(choice["split"], choice.get("warps", 8), 1 << (self._tiles - 1).bit_length())
        warps = split * self._slots if folds.shares else choice["warps"]
        own_strips, slots = (1, 1) if folds.shares else (warps // split, self._slots)
        other_registers = (24 if self._gate else 16) + 16 * eights
        resident = min(choice["resident"], 2048 // round_up(self._registers + other_registers, 8))
        together = max(resident // warps, 1)
        room = min(2048 // (together * warps), 255) - other_registers
        depth = max(min(choice["depth"], room // self._registers), 1)
        refills = self._tiles > split * depth
        staged = bool(choice["staged"]) and refills and eights <= 2 and not self._indices
        first = kernel.empty
        kernel.threads = 32 * warps
        kernel.blocks_together = together if first else min(kernel.blocks_together, together)
        streaming = struct(
            "Streaming",
            split=split,
            depth=depth,
            eights=eights,
            bypass=bool(choice["bypass"]),
            staged=staged,
            early_indices=not self._fetched and self._indices not in unsettled,
        )
        function = instance("stream_matmul", self._shape, streaming, folds.shape)
        operands = self._operands(kernel), kernel.address(self._indices)
        code = call(function, BLOCK, BATCH, self._rows, *operands, *folds.arguments(kernel))
        across, tokens = ceil_div(self._strips, own_strips), 1 if self._indices else 8 * eights
        parts = 4 * (2 if self._gate else 1) * tokens * TILE_ROWS
        each_warp = max(parts, (tokens if staged else 1) * _STAGED_TOKEN_BYTES)
        kernel.job(
            "stream_matmul",
            lambda rows: across * slots * ceil_div(rows, tokens),
            code,
            shared_bytes=warps * each_warp + folds.shared_bytes(tokens, own_strips),
        )

    def _tiling_space(self) -> Space:
        wide = {"wide": (1, 0)} if self._context.chip.has_wide_products else {}
        if not self._indices:
            return {"warps": (8, 4), "strips": (2, 1), "tokens": (128, 64), **wide}
        roomy = self._context.chip.shared_bytes >= _ROOM_FOR_STAGING
        tokens = (96, 64, 128) if roomy else (64, 96)
        warps = (8, 4) if roomy and not self._gate else (4, 8)
        return {"warps": warps, "strips": (2, 1), "tokens": tokens, **wide}

    def _tile(self, kernel: KernelWriter, choice: Choice, unsettled: Collection[Hashable]) -> None:
        warps, slots, matrices = choice["warps"], self._slots, self._matrices
        heavy = self._registers > (72 if self._gate else 36)
        tokens = 64 if heavy and self._gate else choice["tokens"]
        # With no loop over tiles, ptxas runs out of registers and serializes wide products.
        crowded = heavy or (self._tiles == 1 and tokens == 128)
        own = 1 if crowded or self._gate or self._strips <= warps else choice["strips"]
        kernel.threads = 32 * warps
        tiling = struct("Tiling", tokens=tokens, strips=own, wide=bool(choice.get("wide")))
        routes = [kernel.address(route) for route in self._routes] or [None, None]
        function = instance("tiled_matmul", self._shape, tiling)
        across, routed = ceil_div(self._strips, warps * own), self._indices is not None
        kernel.job(
            "tiled_matmul",
            lambda rows: (
                across
                * (_bundles(rows, slots, matrices) if routed else slots * ceil_div(rows, tokens))
            ),
            call(function, BLOCK, self._rows, self._operands(kernel), *routes),
            shared_bytes=tokens * (_STAGES * 128 + 4),
        )
