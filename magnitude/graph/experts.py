"""The stacks of matrices that a router chooses from, which need not all be in memory."""

from collections import Counter, defaultdict
from collections.abc import Sequence

from attrs import frozen

from magnitude.graph import ops
from magnitude.graph.value import Value
from magnitude.weights.tensor import Tensor


@frozen(eq=False)
class Experts:
    """One layer's experts. Expert i is matrix i of each tensor."""

    tensors: tuple[Tensor, ...]

    @property
    def count(self) -> int:
        return self.tensors[0].shape[0]


def offloadable(values: Sequence[Value], others: Sequence[Value] = ()) -> list[Experts]:
    """The experts of `values` that `others` do not use. Each layer's last matmul comes before the
    next layer's first, so all layers can share one overflow."""
    uses = Counter(tensor for value in (*values, *others) for tensor in value.op.tensors)
    routed: dict[Value, list[tuple[int, Tensor]]] = defaultdict(list)
    for place, value in enumerate(values):
        if isinstance(value.op, ops.Linear) and len(value.inputs) == 2:
            routed[value.inputs[1]].append((place, value.op.weight))
    found, end = [], -1
    for matmuls in routed.values():
        places, tensors = zip(*matmuls, strict=True)
        alike = all(uses[t] == 1 and t.shape[0] == tensors[0].shape[0] for t in tensors)
        if alike and places[0] > end:
            found.append(Experts(tensors))
            end = places[-1]
    return found
