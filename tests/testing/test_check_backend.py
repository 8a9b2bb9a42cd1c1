"""`check_backend` catches the reference backend with one part of its contract broken."""

import numpy as np
import pytest
from attrs import evolve

from magnitude.api import Backend
from magnitude.testing import ConformanceError, check_backend
from magnitude_plugins.backends.reference.device import ReferenceDevice

ATTENTION, RECURRENCE = "attention/grouped/f16", "recurrent/scan"


def broken(spoil):
    """`spoil` changes each executor."""

    class Device(ReferenceDevice):
        def load(self, graph):
            weights = super().load(graph)
            compile_rightly = weights.compile

            def executor(kv, choices):
                spoil(compiled := compile_rightly(kv, choices))
                return compiled

            weights.compile = executor
            return weights

    return Backend(name="broken", open=Device)


def running(spans=list, rows=np.array):
    def spoil(executor):
        run = executor.run
        executor.run = lambda given: {
            name: rows(value) for name, value in run(spans(given)).items()
        }

    return spoil


def pools(**attributes):
    return lambda executor: [vars(pool).update(attributes) for pool in executor.pools]


def each_span(change):
    return running(spans=lambda spans: [evolve(span, **change(span)) for span in spans])


FAULTS = {
    "imprecise": ("rms_norm", running(rows=lambda rows: rows * 1.001), "in one pass"),
    "NaN": ("rms_norm", running(rows=lambda rows: rows * np.nan), "error inf"),
    "every output": ("rms_norm", each_span(lambda s: {"outputs": len(s.tokens)}), "a step gave"),
    "no positions": ("rope", each_span(lambda s: {"start": 0}), "few outputs"),
    "sorted spans": ("rope", running(lambda s: sorted(s, key=lambda x: x.start)), "batched"),
    "no copying": (ATTENTION, pools(copy=lambda source, target: None), "after a fork"),
    "short reads": (ATTENTION, pools(read=lambda page: b""), "read 0 of"),
    "wrong footprint": (ATTENTION, pools(page_bytes=64), "footprint says"),
    "no rollback": (RECURRENCE, each_span(lambda s: {"speculative": 0}), "rolling back"),
}


@pytest.mark.parametrize("case", [ATTENTION, RECURRENCE])
def test_an_unbroken_backend_passes(case):
    assert check_backend(broken(running()), case) < 2e-3


@pytest.mark.parametrize("fault", FAULTS)
def test_broken_backends_fail(fault):
    case, spoil, cause = FAULTS[fault]
    with pytest.raises(ConformanceError, match=cause):
        check_backend(broken(spoil), case)


def test_an_unknown_case_is_refused():
    with pytest.raises(ValueError, match="no case is named 'attention'"):
        check_backend("reference", "attention")
