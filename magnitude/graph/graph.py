"""A whole model: its values in the order they are computed."""

from collections import defaultdict
from collections.abc import Iterable, Mapping

from magnitude.graph import ops
from magnitude.graph.state import Retention, State
from magnitude.graph.value import Value
from magnitude.weights.tensor import Tensor


class Graph:
    def __init__(self, outputs: Mapping[str, Value], context: int) -> None:
        """`outputs` of a language model include `logits`; `context` is the longest it allows."""
        self.context = context
        outputs = {name: value.stored for name, value in outputs.items()}
        self.values, self.outputs = _select_early(_ancestors(outputs.values()), outputs)

    @property
    def tensors(self) -> list[Tensor]:
        return list(dict.fromkeys(t for value in self.values for t in value.op.tensors))

    @property
    def state_groups(self) -> dict[Retention, list[State]]:
        """The states that share each kind of page, in the order of `Plan.pools`."""
        groups: dict[Retention, list[State]] = defaultdict(list)
        for value in self.values:
            if state := value.op.written_state:
                groups[state.retention].append(state)
        return dict(groups)

    @property
    def token_limit(self) -> int:
        """Token ids must be below this."""
        by_token = [value.op for value in self.values if not value.inputs]
        return min(op.table.rows for op in by_token if isinstance(op, ops.Embed))

    @property
    def active_weight_bytes(self) -> int:
        """What one decode step reads. A table that is only looked up adds next to nothing."""
        read: dict[Tensor, int] = {}
        for op in (value.op for value in self.values):
            if isinstance(op, ops.Linear) and op.stacked:
                read[op.weight] = op.weight.nbytes // op.weight.shape[0] * op.slots
            elif not isinstance(op, ops.Embed):
                read |= {tensor: tensor.nbytes for tensor in op.tensors}
        return sum(read.values())


def consumers(values: Iterable[Value]) -> dict[Value, list[Value]]:
    users: dict[Value, list[Value]] = defaultdict(list)
    for value in values:
        for source in value.inputs:
            users[source].append(value)
    return users


def _ancestors(outputs: Iterable[Value]) -> list[Value]:
    found, pending = set(), list(outputs)
    while pending:
        value = pending.pop()
        if value not in found:
            found.add(value)
            pending += value.inputs
    return sorted(found, key=lambda value: value.serial)


def _select_early(
    values: list[Value], outputs: Mapping[str, Value]
) -> tuple[list[Value], dict[str, Value]]:
    """Drop unwanted rows as early as possible: after the last op that mixes tokens."""
    users = consumers(values)
    late: set[Value] = set()
    for value in reversed(values):
        if value.op.rowwise and all(user in late for user in users[value]):
            late.add(value)
    ordered: list[Value] = []
    selected: dict[Value, Value] = {}
    for value in values:
        if value in late:
            inputs = tuple(selected[source] for source in value.inputs)
            selected[value] = Value(value.op, inputs, value.shape, selected=True)
        else:
            ordered.append(value)
            if value in outputs.values() or any(user in late for user in users[value]):
                selected[value] = Value(ops.Select(), (value,), value.shape, selected=True)
        if value in selected:
            ordered.append(selected[value])
    return ordered, {name: selected[value] for name, value in outputs.items()}
