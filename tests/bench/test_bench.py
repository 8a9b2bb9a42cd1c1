import json
import subprocess
import sys
from types import SimpleNamespace

import pytest
from attrs import asdict

from magnitude.bench import speed
from magnitude.bench.speed import run_benchmark
from magnitude.engine.core import EngineCore
from magnitude.errors import InsufficientMemoryError, OptionError
from tests.support.fake_model import ALL_RETENTIONS, fake_model


def bench(model, **options):
    with EngineCore(model) as core:
        result = run_benchmark(core, **options)
        core.logits([1])  # Releases are queued; this waits for them.
    model.executor.steps.pop()
    assert model.executor.committed_bytes == 0
    return result


def shapes(model):
    return [[(span.start, len(span.tokens)) for span in spans] for spans in model.executor.steps]


def test_depth_is_computed_once_and_both_tests_start_from_it():
    model = fake_model(retentions=ALL_RETENTIONS)
    bench(model, prompt=40, generate=6, depth=70, repeat=2)
    depth = [(0, 32), (32, 32), (64, 6)]
    prefill = [(70, 32), (102, 8)]
    decode = [(position, 1) for position in range(70, 76)]
    expected = depth + prefill[:1] + prefill * 2 + decode[:4] + decode * 2
    assert shapes(model) == [[span] for span in expected]


def test_parallel_sequences_decode_together_on_their_own_pages():
    model = fake_model()
    result = bench(model, prompt=0, generate=5, depth=130, parallel=3, repeat=1)
    assert shapes(model)[-5:] == [[(position, 1)] * 3 for position in range(130, 135)]
    assert len({page for span in model.executor.steps[-1] for page in span.tables[0].pages}) == 9
    assert (result.prefill_tok_s, result.prefill_samples) == (None, [])


def test_rates_and_bandwidth_share_on_a_clock_of_one_second_a_step(monkeypatch):
    model = fake_model(retentions=ALL_RETENTIONS)
    clock = SimpleNamespace(perf_counter=lambda: float(len(model.executor.steps)))
    monkeypatch.setattr(speed, "time", clock)
    result = bench(model, prompt=32, generate=15, depth=120, parallel=2)
    report = json.loads(json.dumps(asdict(result)))
    assert (report["prefill_tok_s"], report["decode_tok_s"]) == (32, 2)
    assert (report["prefill_samples"], report["decode_samples"]) == ([32] * 3, [2] * 3)
    # The mean step sees 128 tokens: two pages, one page, a window of 70 and a recurrent page.
    state = 2 * 1000 + 1100 + 1200 * 70 / 64 + 1300
    assert report["bandwidth_share"] == pytest.approx((10**6 + 2 * state) / 1e10)
    assert report["settings"]["backend"] == "fake"


def test_the_whole_context_can_be_measured():
    result = bench(fake_model(context=128, state_budget=2000), prompt=64, generate=64, depth=64)
    assert len(result.prefill_samples) == len(result.decode_samples) == 3


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"depth": 513}, OptionError, "context of 1024"),
        ({"parallel": 9}, OptionError, "at most 8"),
        ({"parallel": 2}, InsufficientMemoryError, "need 16 kB"),
        ({"prompt": 0, "generate": 0}, OptionError, "nothing to measure"),
        ({"depth": -1}, OptionError, "depth must be"),
        ({"repeat": 0}, OptionError, "repeat must be"),
    ],
)
def test_what_cannot_be_measured_is_refused_before_any_work(options, error, message):
    model = fake_model(state_budget=10_000)
    with EngineCore(model) as core, pytest.raises(error, match=message):
        run_benchmark(core, **options)
    assert model.executor.steps == []


def test_peak_memory_is_a_peak_and_not_the_parents():
    size = 200_000_000
    code = (
        "from magnitude.bench.speed import peak_memory_bytes as peak\n"
        f"before = peak(); len(b'x' * {size}); print(before, peak())"
    )
    parent_holds = b"x" * size
    output = subprocess.run([sys.executable, "-c", code], capture_output=True, check=True).stdout
    before, after = map(int, output.split())
    assert before < len(parent_holds) < after < 2 * size


def test_a_device_with_its_own_memory_reports_its_peak():
    on_cpu, on_gpu = fake_model(), fake_model()
    on_gpu.executor.peak_device_bytes = lambda: 12345
    peaks = [bench(each, prompt=2, generate=0).peak_device_bytes for each in (on_cpu, on_gpu)]
    assert peaks == [None, 12345]
