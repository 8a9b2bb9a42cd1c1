"""Row selection, fusion and buffer sharing keep the meaning of any graph.

Graphs are run on formulas instead of numbers, so any change of meaning is a different formula.
"""

from collections import Counter

from hypothesis import given, settings
from hypothesis import strategies as st

from magnitude.api import (
    Graph,
    KVCache,
    Rotary,
    apply,
    attention,
    cache_write,
    embed,
    fusion,
    gated_mlp,
    linear,
    ops,
    rms_norm,
    rope,
    scan,
    share_buffers,
)
from tests.support.graphs import random_constant

WIDTH = 8
ROTARY = Rotary(WIDTH, (1.0, 0.5), False, 1.0)


def project(x):
    return linear(x, random_constant(WIDTH, WIDTH))


def norm(x, size=WIDTH):
    return rms_norm(x, random_constant(size), 1e-5)


def attend(queries, keys, values):
    return attention(queries, cache_write(keys, values, KVCache(1, WIDTH, WIDTH))).reshape(-1)


MOVES = [
    lambda x, y: project(x),
    lambda x, y: project(x) + y,
    lambda x, y: apply("silu", project(x)) * project(x),
    lambda x, y: apply("silu", project(x)) * y,
    lambda x, y: apply("exp", project(x)) * project(x),
    lambda x, y: apply("silu", x),
    lambda x, y: norm(x),
    lambda x, y: norm(x, WIDTH // 2),
    lambda x, y: project(norm(x)),
    lambda x, y: x + y,
    lambda x, y: x * y,
    lambda x, y: project(x) + 2,
    lambda x, y: rope(x, ROTARY),
    lambda x, y: attend(x, y, x),
    lambda x, y: attend(rope(x, ROTARY), rope(y, ROTARY), y),
    lambda x, y: scan("linear", x, y),
]


@st.composite
def outputs(draw):
    values = [embed(random_constant(4, WIDTH))]
    for move in draw(st.lists(st.sampled_from(MOVES), min_size=2, max_size=12)):
        recent = st.sampled_from(values[:-5:-1])
        values.append(move(draw(recent), draw(recent)))
    others = draw(st.lists(st.sampled_from(values), max_size=3))
    return {f"output {index}": value for index, value in enumerate([values[-1], *others])}


class Formulas:
    """Numbers each distinct formula."""

    def __init__(self):
        self._numbers = {}

    def __call__(self, op, *operands):
        if isinstance(op, ops.Select):
            return operands[0]
        if isinstance(op, ops.Binary | ops.Unary):
            op = op.function
        elif isinstance(op, ops.Rope):
            op = op.rotary
        elif isinstance(op, ops.CacheWrite):
            op = op.cache
        operands = tuple(sorted(operands)) if op in ("add", "multiply") else operands
        return self._numbers.setdefault((op, operands), len(self._numbers))

    def of(self, value, known):
        if value not in known:
            known[value] = self(value.op, *(self.of(source, known) for source in value.inputs))
        return known[value]


def run_steps(steps, owners, formula):
    """The buffers at the end. Every result overwrites its buffer as soon as it is computed."""
    buffers, caches = {}, {}

    def read(value, op=None):
        if value not in owners:
            return formula(value.op)  # a constant that primitives read in place
        return formula(op, buffers[owners[value]]) if op else buffers[owners[value]]

    for step in steps:
        if isinstance(step, fusion.Projection):
            for matmul in step.matmuls:
                result = formula(matmul.linear, read(step.source, step.norm))
                if matmul.gate:
                    gate, function = matmul.gate
                    activated = formula(function, formula(gate, read(step.source, step.norm)))
                    result = formula("multiply", activated, result)
                if matmul.residual:
                    result = formula("add", result, read(matmul.residual))
                buffers[owners[matmul.output]] = result
        elif isinstance(step, fusion.Store):
            caches[step.cache] = formula(
                step.cache, read(step.keys, step.rotary), read(step.values)
            )
        elif isinstance(step, fusion.Attend):
            result = formula(step.op, read(step.queries, step.rotary), caches[step.op.cache])
            buffers[owners[step.output]] = result
        else:
            buffers[owners[step.value]] = formula(step.value.op, *map(read, step.value.inputs))
    return buffers


@given(outputs())
@settings(max_examples=400)
def test_fused_steps_on_shared_buffers_compute_what_was_written(written):
    graph, formula = Graph(written, 64), Formulas()
    steps = fusion.fuse(graph)
    owners = share_buffers(steps, graph.outputs.values())
    buffers = run_steps(steps, owners, formula)
    for name, value in written.items():
        assert buffers[owners[graph.outputs[name]]] == formula.of(value.stored, {})
    for step in steps:
        targets = {owners[value] for value in step.writes}
        assert len(targets) == len(step.writes)
        assert targets.isdisjoint(owners[value] for value in step.reads)
    assert all((v.width, v.selected) == (o.width, o.selected) for v, o in owners.items())


@given(outputs())
def test_only_ops_that_treat_rows_apart_run_on_selected_rows(written):
    graph = Graph(written, 64)
    assert all(value.selected for value in graph.outputs.values())
    for place, value in enumerate(graph.values):
        assert set(value.inputs) <= set(graph.values[:place])
        if isinstance(value.op, ops.Select):
            assert value.selected and not value.inputs[0].selected
        else:
            assert all(source.selected == value.selected for source in value.inputs)
            assert value.op.rowwise or not value.selected


def decoder(layers):
    x = embed(random_constant(4, WIDTH))
    for _ in range(layers):
        normed = norm(x)
        queries, keys, values = project(normed), project(normed), project(normed)
        x = x + project(attend(rope(queries, ROTARY), rope(keys, ROTARY), values))
        x = x + gated_mlp(norm(x), *(random_constant(WIDTH, WIDTH) for _ in range(3)), "silu")
    return Graph({"logits": project(norm(x))}, 64)


def test_a_decoder_layer_takes_six_steps_and_no_buffers_of_its_own():
    def measure(graph):
        steps = fusion.fuse(graph)
        buffers = set(share_buffers(steps, graph.outputs.values()).values())
        return Counter(type(step).__name__ for step in steps), len(buffers)

    (fewer, few_buffers), (more, more_buffers) = measure(decoder(3)), measure(decoder(4))
    assert more - fewer == {"Projection": 4, "Store": 1, "Attend": 1}
    assert more_buffers == few_buffers


def test_everything_after_the_last_attention_runs_only_on_the_output_rows():
    steps = [step for step in fusion.fuse(decoder(2)) if isinstance(step, fusion.Projection)]
    assert [step.source.selected for step in steps] == [False] * 5 + [True] * 4
