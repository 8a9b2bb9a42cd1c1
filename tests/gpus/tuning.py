"""Every value of every parameter must give the default's results, and a wrong default is found."""

from contextlib import closing

import numpy as np
import pytest
from attrs import evolve

from magnitude import api
from magnitude.kvcache.state import PageStore
from magnitude.loader.tuning.self_check import safe_choices
from magnitude.testing.cases.case import BYTE_OPERANDS, Data
from magnitude.utils import storage
from magnitude_plugins.backends.gpu import KernelLibrary
from tests.gpus.graphs import K8V4, attention_layer, delta_layer, expert_layer, matrix, small_model


def test_a_candidate_is_timed_and_checked_in_decoding_and_in_prefill(device):
    data = Data(64)
    rows = api.previous(api.linear(data.normal(256), matrix(data, "Q4_K", 64, 256)))
    with closing(device.load(api.Graph({"out": rows}, 64))) as weights:
        kernels = {kernel.workload: kernel for kernel in weights.tunables(K8V4, 1 << 20)}
        for kernel in kernels["decode"], kernels["prefill"]:
            last = {name: values[-1] for name, values in kernel.parameters.items()}
            with kernel.bench() as compile_trial:
                expected, trial = compile_trial(kernel.default).result(), compile_trial(last)
                assert expected.std() > 0 and trial.seconds() > 0
                error = np.abs(trial.result() - expected).max() / np.abs(expected).max()
                assert error <= kernel.tolerance


def test_a_candidate_that_writes_nothing_cannot_pass_on_an_earlier_result(device, monkeypatch):
    data = Data(64)
    rows = api.linear(data.normal(256), matrix(data, "Q4_K", 64, 256))
    with closing(device.load(api.Graph({"out": api.previous(rows)}, 64))) as weights:
        bench = type(weights).bench

        def idle_candidate(*given):
            real = bench(*given)
            calls = iter([real.with_choice(kernel.default), real.without])
            return evolve(real, with_choice=lambda _: next(calls))

        monkeypatch.setattr(type(weights), "bench", idle_candidate)
        kernel = next(k for k in weights.tunables(K8V4, 1 << 20) if k.workload == "decode")
        with kernel.bench() as compile_trial:
            right, idle = (compile_trial(kernel.default).result() for _ in range(2))
    assert np.abs(idle - right).max() > kernel.tolerance * np.abs(right).max()


@pytest.mark.full
def test_every_candidate_agrees_with_its_default(real_gpu, device):
    data = Data(500)
    x = data.normal(1024)
    x += attention_layer(data, x, 8, api.KVCache(2, 128, 128))
    x += expert_layer(data, x, 8, 2, 512)
    x += delta_layer(data, x, 2, 4, 128)
    graph = api.Graph({"logits": api.linear(x, matrix(data, "Q6_K", 500, 1024))}, 8192)
    with closing(device.load(graph)) as weights:
        kernels = weights.tunables(K8V4, 1 << 30)
        assert {kernel.workload for kernel in kernels} >= {"decode", "batch", "prefill"}
        for kernel in kernels:
            with kernel.bench() as compile_trial:
                expected = compile_trial(kernel.default).result()
                assert np.isfinite(expected).all() and expected.std() > 0, kernel.name
                for name, values in kernel.parameters.items():
                    for value in values[1:]:
                        trial = compile_trial({**kernel.default, name: value})
                        assert trial.seconds() > 0
                        error = np.abs(trial.result() - expected).max() / np.abs(expected).max()
                        assert error <= kernel.tolerance, (kernel.name, name, value)


@pytest.mark.full
def test_an_executor_changes_kernels_and_keeps_its_pages_through_trials(device, monkeypatch):
    data = Data(64)
    x = data.normal(256)
    x += attention_layer(data, x, 4, api.KVCache(1, 64, 64))
    handle_of = KernelLibrary.__getitem__

    def run(executor, span):
        """The result, and the kernels that were recorded for it."""
        used = set()
        with monkeypatch.context() as patch:
            patch.setattr(KernelLibrary, "__getitem__", lambda *a: used.add(a[1]) or handle_of(*a))
            return executor.run([span])["out"].copy(), used

    with closing(device.load(api.Graph({"out": x}, 256))) as weights:
        kernels = [k for k in weights.tunables(K8V4, 1 << 20) if k.workload == "decode"]
        last = {k.key: {name: v[-1] for name, v in k.parameters.items()} for k in kernels}
        with closing(weights.compile(K8V4, {})) as executor:
            state, (pool,) = PageStore(executor.pools, 2**30).sequence(), executor.pools
            executor.run([state.extend([1, 2, 3], 0)])
            (before, defaults), page = run(executor, span := state.extend([4])), pool.read(0)
            with kernels[0].bench() as compile_trial:
                compile_trial(last[kernels[0].key]).seconds()
            kernels[0].release()
            assert pool.read(0) == page
            executor.retune(last)
            after, tuned = run(executor, span)
        assert tuned != defaults and all(tuned >= set(k.compile(last[k.key])) for k in kernels)
    assert np.abs(after - before).max() < 0.02 * np.abs(before).max()


@pytest.fixture
def checking(monkeypatch, tmp_path):
    monkeypatch.setenv("MAGNITUDE_SELF_CHECK", "1")
    monkeypatch.setattr(storage, "cache_path", lambda _, name: tmp_path / name)


@pytest.mark.full
def test_the_self_check_passes_right_kernels(device, checking):
    with closing(device.load(small_model())) as weights:
        assert safe_choices(weights, K8V4) == {}


@pytest.mark.full
def test_the_self_check_and_trials_work_with_offloaded_experts(device, checking):
    if not device.capabilities.expert_offloading:
        pytest.skip("the backend does not offload experts")
    data = Data(64)
    graph = api.Graph({"out": api.previous(expert_layer(data, data.normal(256), 8, 2, 256))}, 256)
    with closing(device.load_offloaded(graph.with_offloading(), 3)) as weights:
        assert safe_choices(weights, K8V4) == {}
        with closing(weights.compile(K8V4, {})) as executor:
            span = api.Span([1, 2, 3], 0, 3, [])
            before = executor.run([span])["out"].copy()
            for kernel in weights.tunables(K8V4, 1 << 20):
                if kernel.workload == "decode":
                    with kernel.bench() as compile_trial:
                        trial = compile_trial(kernel.default)
                        assert trial.seconds() > 0 and trial.result().std() > 0, kernel.name
            after = executor.run([span])["out"]
            # Experts that were evicted meanwhile may be computed elsewhere, and rounded otherwise.
            assert np.linalg.norm(after - before) < BYTE_OPERANDS * np.linalg.norm(before)


@pytest.mark.full
@pytest.mark.parametrize("rows", [1, 2048])
def test_the_self_check_replaces_a_default_that_skips_blocks(device, checking, monkeypatch, rows):
    """The faulty matmul's result may reach memory only through the next one."""
    data = Data(64 + rows)
    x = data.normal(256)
    gate, up = (api.linear(x, matrix(data, "Q4_K", 1024, 256)) for _ in range(2))
    out = api.linear(api.apply("silu", gate) * up, matrix(data, "Q4_K", 64, 1024))
    graph = api.Graph({"out": api.previous(out)}, 256)
    with closing(device.load(graph)) as weights:
        programs = device.programs(graph, K8V4)
        faulty = next(iter(weights.tunable_kernels(programs.body(min(rows, programs.max_rows)))))
        handle = weights.model.library[faulty.source]
        with closing(weights.compile(K8V4, {})) as executor:
            kind = type(executor)

        def spoiled(call):
            if isinstance(call, tuple):
                return (*call[:2], call[2] // 2, call[3]) if call[0] is handle else call
            half = call.blocks[: len(call.blocks) // 2]
            return evolve(call, blocks=half) if call.pipeline is handle else call

        calls = kind.calls
        monkeypatch.setattr(kind, "calls", lambda *given: [*map(spoiled, calls(*given))])
        ((key, choice),) = safe_choices(weights, K8V4).items()
        assert key == weights.key_of(faulty.text)
        assert faulty.source not in faulty.sources_for(choice)
