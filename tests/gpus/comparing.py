"""Runs a graph on a device and on `reference`, in the small steps of decoding."""

from contextlib import closing

from magnitude import api
from magnitude.interfaces.registry import installed
from magnitude.testing.comparison import row_errors
from magnitude.testing.schedules import Feed, Feeder

LENGTH = 32


def decoding_steps(run):
    first, second = run.store.sequence(), run.store.sequence()
    run.step(Feed(first, 5, speculative=3, wrong=2), Feed(second, 1))
    first.keep(3)
    run.step(Feed(first, 1))
    run.step(Feed(second, 2, speculative=1), Feed(first, 6))
    run.step(Feed(first, 11, outputs=1), Feed(second, 1))
    run.step(Feed(second, 2))


def beside_reference(device, data, outputs, steps=decoding_steps, choose=None):
    """Both results. `choose` gives a parameter's value from its candidates."""
    graph, results = api.Graph(outputs, data.length), []
    for each, kv in ((device, "f16"), (installed().backends["reference"].open(None), "f32")):
        format = next(format for format in each.kv_formats if format.name == kv)
        with closing(each.load(graph)) as weights:
            kernels = weights.tunables(format, 2**28) if choose else ()
            choices = {k.key: {n: choose(v) for n, v in k.parameters.items()} for k in kernels}
            with closing(weights.compile(format, choices)) as executor:
                steps(run := Feeder(executor, data.tokens))
                results.append(run.outputs)
    return results


def assert_rows_agree(got, expected, limit):
    for name, rows in expected.items():
        assert row_errors(got[name], rows).max() < limit, name
