"""Projections: a row op that makes the operand, then a grid op for each matmul."""

from collections.abc import Collection, Hashable, Iterator
from functools import partial

from magnitude.api import Choice, Value, ceil_div, fusion, round_up

from ...gpu import Buffer, RowOperand, Space, input_of
from ..layout import TILE_COLUMNS, TILE_ROWS, int8_shared_bytes, strips, tile_of, tiles_across
from ..source import BLOCK, BLOCKS, Code, KernelWriter, call, instance, member, struct
from ..weights import Tiles
from .context import BATCH, PART, ROW, Context, CudaGridOp, CudaRowOp, KernelOp
from .gemv import ROOM_FOR_STAGING, Gemv, GemvOp
from .gemv_fusion import GemvFusion, takes_as_operand
from .rows import norm

BUNDLE = 128
"""The most tokens of one expert that a block of a GEMM takes."""
_STAGES = 5


def projection(context: Context, node: fusion.Projection) -> Iterator[KernelOp]:
    columns = node.weights[0].columns
    key = "operand", node.source, node.norm, columns
    if key not in context.made:
        context.made[key] = _operand_buffer(context, node.source.width, columns)
        yield from _prepare(context, node, columns, context.made[key])
    routes = None
    if node.indices and not context.uses_gemv:
        matrices = node.weights[0].shape[0]
        if ("order", node.indices, matrices) not in context.made:
            yield _route(context, node.indices, matrices)
        routes = [context.made[part, node.indices, matrices] for part in ("order", "bundles")]
    for matmul in node.matmuls:
        lowered = _Matmul(context, node, matmul, context.made[key], routes or [])
        if lowered.fused.routing_weights:
            context.postponed[lowered.fused.output] = lowered.grid_op()
        else:
            yield lowered.grid_op()


def _operand_buffer(context: Context, width: int, columns: int) -> Buffer:
    return context.buffer(width // columns * round_up(columns, TILE_COLUMNS) * 2)


def _prepare(
    context: Context, node: fusion.Projection, columns: int, operand: Buffer
) -> Iterator[CudaRowOp]:
    width, source = node.source.width, input_of(node.source)
    if node.norm:
        source = RowOperand(normed := context.buffer(4 * width), width)
        yield norm(node.norm, node.source, normed)
    whole_tiles = columns if columns % TILE_COLUMNS else TILE_COLUMNS
    function = instance("prepare", width // columns, columns, context.uses_gemv)
    yield CudaRowOp(
        code=lambda kernel, places, _: call(function, PART, kernel.address(operand), ROW, *places),
        inputs=[source],
        far_writes=[operand],
        segments=width if context.uses_gemv else width // whole_tiles,
    )


def _bundles(rows: int, slots: int, matrices: int) -> int:
    return rows * slots // BUNDLE + min(matrices, rows * slots)


def _route(context: Context, indices: Value, matrices: int) -> CudaGridOp:
    capacity = _bundles(context.rows, indices.width, matrices)
    order = context.made["order", indices, matrices] = context.buffer(4 * indices.width)
    bundles = context.made["bundles", indices, matrices] = Buffer(16 * capacity)

    def write(kernel: KernelWriter, choice: Choice, unsettled: Collection[Hashable]) -> None:
        kernel.threads = 1024
        vectors = Code(f"batch.rows * {indices.width:d}")
        places = map(kernel.address, (indices, order, bundles))
        code = call(instance("route", matrices, BUNDLE), vectors, capacity, *places)
        kernel.section("route", lambda _: 1, code, shared_bytes=12 * matrices)

    return CudaGridOp(kind="sort_by_expert", write=write, reads=[indices], writes=[order, bundles])


class _Matmul:
    def __init__(
        self,
        context: Context,
        node: fusion.Projection,
        matmul: fusion.FusedMatmul,
        operand: Buffer,
        routes: list[Buffer],
    ) -> None:
        self._context, self._indices, self._routes = context, node.indices, routes
        self._matmul, self._operand = matmul, operand
        up, gate = matmul.linear, matmul.gate[0] if matmul.gate else None
        self._up, self._gate, self._slots = up, gate, up.slots
        self._matrices = up.weight.shape[0] if up.stacked else 1
        self._strips, self._tiles = strips(up.weight), tiles_across(up.weight)
        self._formats = [tile_of(op.weight.format) for op in (up, gate) if op]
        self._registers = sum(tile.registers for tile in self._formats)
        self._offers_int8 = not (context.uses_gemv or context.chip.has_wgmma) and all(
            tile.group for tile in self._formats
        )
        self._rows = Code("batch.outputs" if matmul.output.selected else "batch.rows")
        self._fetched = context.offloaded.get(up.weight)
        self.fused = GemvFusion(context, node, matmul, operand)
        self._gemv = Gemv(
            context=context,
            fused=self.fused,
            formats=self._formats,
            strips=self._strips,
            tiles=self._tiles,
            slots=up.slots,
            routed=node.indices is not None,
        )
        self._output: Value | None = self.fused.output
        self._output_operand: Buffer | None = None
        self._next_columns = up.weight.shape[-2]
        self._merged = self._fetched is not None and self._fetched.output is matmul.output
        if not self._merged:
            self._feed_next_matmul()
        self._shape = struct(
            "Matmul",
            up=tile_of(up.weight.format).code,
            gate=tile_of((gate or up).weight.format).code,
            activation=member("Function", matmul.gate[1] if matmul.gate else "none"),
            rows=up.weight.shape[-2],
            columns=up.weight.columns,
            matrices=self._matrices,
            slots=up.slots,
            routed=node.indices is not None,
            input_each=node.source.width > up.weight.columns,
            fetched=self._fetched is not None,
            next_columns=self._next_columns,
        )

    def grid_op(self) -> CudaGridOp:
        uses_gemv, fused = self._context.uses_gemv, self.fused
        extras = [self._indices, fused.input_squares, *fused.reads] if uses_gemv else self._routes
        hits = (self._fetched, self._output) if self._merged else None
        gemv_kind = "mixing_gemv" if fused.routing_weights else "gemv"
        op = partial(GemvOp, gemv=self._gemv) if uses_gemv else CudaGridOp
        return op(
            kind=gemv_kind if uses_gemv else "grouped_gemm" if self._indices else "gemm",
            write=self._write_gemv if uses_gemv else self._write_gemm,
            reads=[*filter(None, [self._operand, self._matmul.residual, self._fetched, *extras])],
            writes=[
                *filter(None, [self._output, self._output_operand, fused.output_squares, hits])
            ],
            space={} if uses_gemv else self._gemm_space(),
            shares_kernel=not fused.routing_weights,
            carries_row_ops=uses_gemv,
            int8_operand=self._operand if self._offers_int8 else None,
            label=f"{self._up.weight.format.name} {'x'.join(map(str, self._up.weight.shape))}",
        )

    def _feed_next_matmul(self) -> None:
        """Write the operand of the next matmul directly. Only decoding, where each kernel counts,
        also cuts it anew and pads it."""
        context, output, rows = self._context, self.fused.output, self._next_columns
        readers, whole_tiles = context.readers[output], rows % TILE_COLUMNS == 0
        cuts = [rows] if whole_tiles else []
        if context.uses_gemv:
            cuts += [r.weights[0].columns for r in readers if isinstance(r, fusion.Projection)]
        for columns in cuts:
            if direct := [r for r in readers if takes_as_operand(r, output, columns, None)]:
                self._next_columns = columns
                self._output_operand = _operand_buffer(context, output.width, columns)
                context.made["operand", output, None, columns] = self._output_operand
                if len(direct) == len(readers) and output not in context.kept:
                    self._output = None
                return
        if rows % TILE_ROWS == 0 and output.width == rows:
            self._output_operand = self.fused.begin_norm()

    def _operands(self, kernel: KernelWriter) -> Code:
        up, gate = self._up, self._gate
        return struct(
            instance("Operands", self._shape),
            up=kernel.address(Tiles(up.weight)),
            gate=kernel.address(gate and Tiles(gate.weight)),
            up_bias=kernel.address(up.bias),
            gate_bias=kernel.address(gate and gate.bias),
            input=kernel.address(self._operand),
            residual=kernel.address(self._matmul.residual),
            output=kernel.address(self._output),
            output_operand=kernel.address(self._output_operand),
        )

    def _write_gemv(
        self, kernel: KernelWriter, choice: Choice, unsettled: Collection[Hashable]
    ) -> None:
        section = self._gemv.section(kernel, choice, early_indices=self._indices not in unsettled)
        operands = self._operands(kernel), kernel.address(self._indices)
        arguments = BLOCK, BLOCKS, BATCH, self._rows, *operands, *self.fused.arguments(kernel)
        code = call(
            instance(section.name, self._shape, section.config, self.fused.shape), *arguments
        )
        kernel.section(section.name, section.blocks, code, shared_bytes=section.shared_bytes)

    def _gemm_space(self) -> Space:
        chip = self._context.chip
        int8 = {"int8": (1, 0) if chip.prefers_int8 else (0, 1)} if self._offers_int8 else {}
        wgmma = {"wgmma": (1, 0)} if chip.has_wgmma else {}
        if not self._indices:
            return {**int8, "warps": (8, 4), "strips": (2, 1), "tokens": (128, 64), **wgmma}
        roomy = chip.shared_bytes >= ROOM_FOR_STAGING
        tokens = (96, 64, 128) if roomy else (64, 96)
        warps = (8, 4) if roomy and not self._gate else (4, 8)
        return {**int8, "warps": warps, "strips": (2, 1), "tokens": tokens, **wgmma}

    def _write_gemm(
        self, kernel: KernelWriter, choice: Choice, unsettled: Collection[Hashable]
    ) -> None:
        warps, slots, matrices = choice["warps"], self._slots, self._matrices
        int8 = self._offers_int8 and bool(choice["int8"])
        heavy = not int8 and self._registers > (72 if self._gate else 36)
        tokens = 64 if heavy and self._gate else choice["tokens"]
        # With no loop over tiles, ptxas runs out of registers and serializes wgmma instructions.
        crowded = heavy or (not int8 and self._tiles == 1 and tokens == 128)
        own = 1 if crowded or self._gate or self._strips <= warps else choice["strips"]
        kernel.threads = 32 * warps
        shared_bytes = tokens * (_STAGES * 128 + 4)
        if int8:
            needed = partial(int8_shared_bytes, self._formats, warps * own * len(self._formats))
            while (shared_bytes := needed(tokens)) > self._context.chip.shared_bytes:
                tokens -= 32
        wgmma = bool(choice.get("wgmma"))
        config = struct("GemmConfig", tokens=tokens, strips=own, wgmma=wgmma, int8=int8)
        routes = [kernel.address(route) for route in self._routes] or [None, None]
        function = instance("gemm_block", self._shape, config)
        across, routed = ceil_div(self._strips, warps * own), self._indices is not None
        kernel.section(
            "gemm",
            lambda rows: (
                across
                * (_bundles(rows, slots, matrices) if routed else slots * ceil_div(rows, tokens))
            ),
            call(function, BLOCK, self._rows, self._operands(kernel), *routes),
            shared_bytes=shared_bytes,
        )
