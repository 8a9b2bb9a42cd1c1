"""A whole model: its values in the order they are computed."""

from collections import defaultdict
from collections.abc import Iterable, Mapping

from magnitude.graph import ops
from magnitude.graph.ops import Value
from magnitude.graph.state import Retention, State
from magnitude.weights.tensor import Tensor


class Graph:
    def __init__(self, outputs: Mapping[str, Value], context: int) -> None:
        """`outputs` of a language model include `logits`; `context` is the longest it allows."""
        self.context = context
        self.values, self.outputs = _select_early(_ancestors(outputs.values()), outputs)

    @property
    def tensors(self) -> list[Tensor]:
        return list(dict.fromkeys(t for value in self.values for t in value.op.tensors))

    @property
    def state_groups(self) -> dict[Retention, list[State]]:
        """The states that share each kind of page, in the order of `Plan.pools`."""
        groups: dict[Retention, list[State]] = defaultdict(list)
        for value in self.values:
            if isinstance(value.op, ops.CacheWrite):
                groups[value.op.cache.retention].append(value.op.cache)
        return dict(groups)

    @property
    def token_limit(self) -> int:
        """Token ids must be below this."""
        return min(v.op.table.rows for v in self.values if isinstance(v.op, ops.Embed))

    @property
    def active_weight_bytes(self) -> int:
        """What one decode step reads. A table that is only looked up adds next to nothing."""
        read = {t for v in self.values if not isinstance(v.op, ops.Embed) for t in v.op.tensors}
        return sum(tensor.nbytes for tensor in read)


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
            selected[value] = Value(value.op, inputs, value.width, selected=True)
        else:
            ordered.append(value)
            if value in outputs.values() or any(user in late for user in users[value]):
                selected[value] = Value(ops.Select(), (value,), value.width, selected=True)
        if value in selected:
            ordered.append(selected[value])
    return ordered, {name: selected[value] for name, value in outputs.items()}
