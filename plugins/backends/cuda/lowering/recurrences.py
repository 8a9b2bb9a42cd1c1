"""The ops with recurrent state."""

from collections.abc import Collection, Hashable

from magnitude.api import Choice, Value, fusion, ops

from ..division import MAX_SPANS
from ..source import BLOCK, KernelWriter, call, ceil_div, instance, member, round_up, struct
from .task import BATCH, LIGHT, Context, Job

_START = "let_next_start()"


def recurrence(
    context: Context, value: Value, op: ops.Convolution | ops.Scan | ops.GatedDelta
) -> Job:
    if isinstance(op, ops.Convolution):
        return _convolution(context, value, op)
    return _scan(context, value, op) if isinstance(op, ops.Scan) else _delta(context, value, op)


def _convolution(context: Context, value: Value, op: ops.Convolution) -> Job:
    output, activation = value, "none"
    match context.readers[value]:
        case [fusion.Single(Value(op=ops.Unary(name)) as activated)] if value not in context.kept:
            output, activation = activated, name
            context.absorbed.add(activated)
    together = 1 if context.streams else 16
    function = instance(
        "convolution", value.width, op.taps.rows, member("Function", activation), together
    )

    def write(kernel: KernelWriter, choice: Choice, unsettled: Collection[Hashable]) -> None:
        places = map(kernel.address, (op.taps, value.inputs[0], output))
        across = ceil_div(value.width, kernel.threads)
        code = call(function, BLOCK, BATCH, context.pages(kernel, op.state), *places)
        kernel.job("recurrences", lambda rows: across * ceil_div(rows, together), _START, code)

    return Job(kind=LIGHT, write=write, reads=value.inputs, writes=[output], shares_kernel=True)


def _scan(context: Context, value: Value, op: ops.Scan) -> Job:
    function = instance("scan", value.width, op.kind == "max", op.before)

    def write(kernel: KernelWriter, choice: Choice, unsettled: Collection[Hashable]) -> None:
        places = map(kernel.address, (*value.inputs, value))
        across = ceil_div(value.width, kernel.threads)
        code = call(function, BLOCK, BATCH, context.pages(kernel, op.state), *places)
        kernel.job("recurrences", lambda rows: across * min(rows, MAX_SPANS), _START, code)

    return Job(kind=LIGHT, write=write, reads=value.inputs, writes=[value], shares_kernel=True)


def _delta(context: Context, value: Value, op: ops.GatedDelta) -> Job:
    def write(kernel: KernelWriter, choice: Choice, unsettled: Collection[Hashable]) -> None:
        kernel.threads = 32 * choice["warps"]
        values, chunk = 4 * choice["warps"] * choice["columns"], 8 if context.streams else 32
        shape = struct(
            "Delta",
            key_heads=op.key_heads,
            value_heads=op.value_heads,
            key_dim=op.key_dim,
            value_dim=op.value_dim,
            tiled=op.tiled,
            columns=choice["columns"],
            chunk=chunk,
        )
        places = map(kernel.address, (*value.inputs, value))
        pages = context.pages(kernel, op.state)
        kernel.job(
            "delta",
            lambda rows: op.value_heads * ceil_div(op.value_dim, values) * min(rows, MAX_SPANS),
            call(instance("gated_delta", shape), BLOCK, BATCH, pages, *places),
            shared_bytes=4 * chunk * (2 * round_up(op.key_dim, 32) + values + 4),
        )

    return Job(
        kind="delta_rule",
        write=write,
        reads=value.inputs,
        writes=[value],
        space={"warps": (4, 8, 2), "columns": (2, 1, 4)},
        label=f"{op.value_heads}x{op.key_dim}x{op.value_dim}",
    )
