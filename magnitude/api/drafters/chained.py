"""Drafters that predict one token a pass from a hidden state: the target's, and then their own."""

from collections.abc import Callable

from magnitude.graph import ops
from magnitude.graph.graph import Graph
from magnitude.graph.primitives import Carry, apply, top_k
from magnitude.graph.value import Value
from magnitude.interfaces.drafter import Draft

PASSES = 7


def chained_draft(
    hidden: Value, predict: Callable[[Value], tuple[Value, Value]], advances: bool = True
) -> Draft:
    """`predict` builds one pass. It takes the hidden state that chose the pass's token, and gives
    the next such state and the logits.

    Its cache writes are repeated for each of the target's tokens, on the target's `hidden` of the
    token before. The first token has none, so attention must hide that entry with `first=1`.
    """
    carry = Carry(hidden.width)
    latest = carry.read()
    following, logits = predict(latest.reshape(*hidden.shape))
    twins = {latest: carry.swap(hidden)}
    steps = Graph({"logits": logits}, context=0).values
    writes = [value for value in steps if isinstance(value.op, ops.CacheWrite)]
    for value in Graph({}, context=0, writes=writes).values:
        if value not in twins:
            twins[value] = Value(value.op, tuple(twins[x] for x in value.inputs), value.shape)
    return Draft(
        context=[twins[value] for value in (latest, *writes)],
        tokens=top_k(logits, 1),
        scores=logits,
        confidence=1 / apply("exp", logits - logits.max()).sum(),
        carried=[carry.swap(following)],
        passes=PASSES,
        advances=advances,
    )
