"""The ops with recurrent state."""

from collections.abc import Collection, Hashable, Iterator
from math import gcd

from magnitude.api import Choice, Value, ceil_div, ops, round_up

from ...gpu import MAX_SPANS, Buffer
from ..source import BLOCK, Code, KernelWriter, call, instance, member, struct
from .context import BATCH, FEW_ROWS, LIGHT, Context, CudaGridOp

_CHUNK = 16
_START = "let_next_start()"


def recurrence(
    context: Context, value: Value, op: ops.Convolution | ops.Scan | ops.GatedDelta
) -> Iterator[CudaGridOp]:
    if isinstance(op, ops.Convolution):
        yield _convolution(context, value, op)
    elif isinstance(op, ops.Scan):
        yield _scan(context, value, op)
    else:
        yield from _delta(context, value, op)


def _convolution(context: Context, value: Value, op: ops.Convolution) -> CudaGridOp:
    output, activation = value, "none"
    match context.only_reader(value):
        case Value(op=ops.Unary(name)) as activated:
            output, activation = activated, name
            context.absorbed.add(activated)
    together = 1 if context.uses_gemv else 16
    function = instance(
        "convolution", value.width, op.taps.rows, member("Function", activation), together
    )

    def write(kernel: KernelWriter, choice: Choice, unsettled: Collection[Hashable]) -> None:
        places = map(kernel.address, (op.taps, value.inputs[0], output))
        across = ceil_div(value.width, kernel.threads)
        code = call(function, BLOCK, BATCH, context.pages(kernel, op.state), *places)
        kernel.section("recurrences", lambda rows: across * ceil_div(rows, together), _START, code)

    return CudaGridOp(
        kind=LIGHT, write=write, reads=value.inputs, writes=[output], shares_kernel=True
    )


def _scan(context: Context, value: Value, op: ops.Scan) -> CudaGridOp:
    function = instance("scan", value.width, op.kind == "max", op.before)

    def write(kernel: KernelWriter, choice: Choice, unsettled: Collection[Hashable]) -> None:
        places = map(kernel.address, (*value.inputs, value))
        across = ceil_div(value.width, kernel.threads)
        code = call(function, BLOCK, BATCH, context.pages(kernel, op.state), *places)
        kernel.section("recurrences", lambda rows: across * min(rows, MAX_SPANS), _START, code)

    # Scans that share a state must keep their order, so each writes a marker that the next reads.
    earlier = context.made.get(("scanned", op.state))
    scanned = context.made["scanned", op.state] = Buffer(0)
    reads = [*value.inputs, *filter(None, [earlier])]
    return CudaGridOp(
        kind=LIGHT, write=write, reads=reads, writes=[value, scanned], shares_kernel=True
    )


def _delta(context: Context, value: Value, op: ops.GatedDelta) -> Iterator[CudaGridOp]:
    shape = struct(
        "Delta",
        key_heads=op.key_heads,
        value_heads=op.value_heads,
        key_dim=op.key_dim,
        value_dim=op.value_dim,
        tiled=op.tiled,
        additive=op.additive,
    )
    chunked = not (context.uses_gemv or op.key_dim % 16 or op.value_dim % 16 or op.key_dim > 128)
    if chunked:
        yield from _chunked_delta(context, value, op, shape)

    def write(kernel: KernelWriter, choice: Choice, unsettled: Collection[Hashable]) -> None:
        kernel.threads = 32 * choice["warps"]
        values, staged = 4 * choice["warps"] * choice["columns"], 8 if context.uses_gemv else _CHUNK
        function = instance("gated_delta", shape, choice["columns"], staged, chunked)
        places = map(kernel.address, (*value.inputs, value))
        kernel.section(
            "delta",
            lambda rows: op.value_heads * ceil_div(op.value_dim, values) * min(rows, MAX_SPANS),
            call(function, BLOCK, BATCH, context.pages(kernel, op.state), *places),
            shared_bytes=4 * staged * (2 * round_up(op.key_dim, 32) + values + 4),
        )

    # A draft's tokens come one after another, so more threads share the state.
    verifies = context.chip.streams and context.rows == FEW_ROWS
    yield CudaGridOp(
        kind="mamba2" if op.additive else "delta_rule",
        write=write,
        reads=value.inputs,
        writes=[value],
        space=(
            {"warps": (8, 4, 2), "columns": (1, 2, 4)}
            if verifies
            else {"warps": (4, 8, 2), "columns": (2, 1, 4)}
        ),
        label=f"{op.value_heads}x{op.key_dim}x{op.value_dim}",
    )


def _chunked_delta(
    context: Context, value: Value, op: ops.GatedDelta, shape: Code
) -> Iterator[CudaGridOp]:
    """Both ops run before the grid op that finishes the output, since grid ops keep their order."""

    def split_bytes(columns: int) -> int:
        return 2 * _CHUNK * (2 * columns + 16)

    keys_bytes, gates_bytes = 2 * split_bytes(op.key_dim), 2 * split_bytes(_CHUNK) + 8 * _CHUNK
    chunks = ceil_div(context.rows, _CHUNK)
    prepared = (
        Buffer(chunks * op.key_heads * keys_bytes),
        Buffer(chunks * op.value_heads * gates_bytes),
    )

    def prepare(kernel: KernelWriter, choice: Choice, unsettled: Collection[Hashable]) -> None:
        places = map(kernel.address, (*value.inputs, *prepared))
        kernel.threads = _CHUNK**2
        kernel.section(
            "chunked_delta",
            lambda rows: ceil_div(rows, _CHUNK) * op.key_heads,
            call(instance("prepare_chunk", shape), BLOCK, BATCH, *places),
            shared_bytes=4 * _CHUNK * (2 * (op.key_dim + 4) + 2 + _CHUNK),
        )

    def walk(kernel: KernelWriter, choice: Choice, unsettled: Collection[Hashable]) -> None:
        places = map(kernel.address, (value.inputs[0], *prepared, value))
        values = gcd(op.value_dim, 64)
        kernel.threads = 2 * values
        pages = context.pages(kernel, op.state)
        kernel.section(
            "chunked_delta",
            lambda _: op.value_heads * op.value_dim // values * MAX_SPANS,
            call(instance("chunked_delta", shape), BLOCK, BATCH, pages, *places),
            shared_bytes=3 * (keys_bytes + gates_bytes + 4 * _CHUNK * (values + 4)),
        )

    yield CudaGridOp(kind="prepare_chunks", write=prepare, reads=value.inputs, writes=prepared)
    yield CudaGridOp(kind="walk_chunks", write=walk, reads=prepared, writes=[])
