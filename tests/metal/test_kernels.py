"""A custom kernel runs only if it compiles and matches its twin; and each can be tuned."""

from contextlib import closing

import mlx.core as mx
import numpy as np
import pytest

from magnitude import api
from magnitude_plugins.backends.metal import attention, entries, matmuls, tuning, weights
from magnitude_plugins.backends.metal.device import MetalDevice
from magnitude_plugins.backends.metal.runtime import Runtime
from tests.support.graphs import new_store, random_matrix, relative_error, run_chunks

K8V4 = api.KVFormat("k8v4", 8, 4)


def graph():
    x = api.embed(random_matrix("Q4_K", 20, 256))
    mixed = api.attention(x, api.cache_write(x[:128], x[128:], api.KVCache(1, 128, 128)), 0.01)
    return api.Graph({"logits": api.linear(mixed, random_matrix("Q4_K", 20, 256, seed=1))}, 64)


def logits(device):
    with closing(device.load(graph())) as loaded, closing(loaded.compile(K8V4, {})) as executor:
        return run_chunks(executor, range(4), sizes=[1])["logits"]


@pytest.mark.parametrize(
    ("name", "right", "wrong", "said"),
    [
        ("matvec", "float sum = sums", "sum = sums", "does not run"),
        ("matvec", "if (HAS_OFFSET)", "if (false)", "differs"),
        pytest.param("expand", "column % 32", "i", "differs", marks=pytest.mark.full),
        pytest.param(
            "encode", "value_scale >> 16", "key_scale >> 16", "differs", marks=pytest.mark.full
        ),
        pytest.param("attend", "begin + place", "place", "differs", marks=pytest.mark.full),
        pytest.param("attend", "number % 64", "number % 32", "differs", marks=pytest.mark.full),
        pytest.param("attend", "*= kept", "*= 1.0f", "differs", marks=pytest.mark.full),
    ],
)
def test_a_faulty_kernel_gives_way_to_its_twin(name, right, wrong, said, build, notices):
    def faulty(source, **options):
        if options["name"].startswith(name):
            assert right in source
            source = source.replace(right, wrong)
            options["name"] += f"_{api.digest(wrong)[:8]}"
        return build(source=source, **options)

    expected = logits(MetalDevice(Runtime(None, compiles=False), 1))
    assert relative_error(logits(MetalDevice(Runtime(faulty, compiles=False), 1)), expected) < 1e-4
    (notice,) = notices
    assert f"kernel {name} {said}" in notice
    assert said == "differs" or "error:" in notice


def test_decoding_expands_neither_cache_nor_weights(kernel_device, monkeypatch):
    def refuse(*arguments):
        raise AssertionError("expanded")

    with (
        closing(kernel_device.load(graph())) as loaded,
        closing(loaded.compile(K8V4, {})) as executor,
    ):
        state = new_store(executor).sequence()
        executor.run([state.extend([1])])  # which checks the kernels against their twins
        monkeypatch.setattr(entries.Entry, "decoded", refuse)
        monkeypatch.setattr(weights.Matrix, "scales_and_biases", refuse)
        assert np.isfinite(executor.run([state.extend([2])])["logits"]).all()


@pytest.mark.parametrize("window", [None, 100])
@pytest.mark.parametrize("fault", [None, "is missing", "ignores the window"])
def test_mlxs_fused_attention_is_checked_too(fault, window, notices, monkeypatch):
    unforced, forced = mx.fast.scaled_dot_product_attention, []

    def fused(*arrays, force_fused, window_size, **options):
        forced.append(force_fused)
        if fault == "is missing":
            raise ValueError("no fused kernel is available")
        return unforced(*arrays, window_size=-1 if fault else window_size, **options)

    def mixed():
        x = api.embed(random_matrix("F32", 50, 512))
        cache = api.KVCache(1, 256, 256, api.Window(window) if window else api.Paged())
        y = api.attention(x, api.cache_write(x[:256], x[256:], cache), 1.0)
        with (
            closing(device.load(api.Graph({"y": y}, 512))) as loaded,
            closing(loaded.compile(api.KVFormat("f16", 16, 16), {})) as executor,
        ):
            state = new_store(executor).sequence()
            return executor.run([state.extend([n % 50 for n in range(170)], 64)])["y"]

    def plain_encode(runtime, entry, keys, values):
        return entry.encoded(keys, values)

    device = MetalDevice(runtime := Runtime(mx.fast.metal_kernel, compiles=False), 1)
    monkeypatch.setattr("magnitude_plugins.backends.metal.step.encode", plain_encode)
    with monkeypatch.context() as patch:
        patch.setattr(attention, "_FUSED_SIZES", ())
        expected = mixed()
    monkeypatch.setattr(mx.fast, "scaled_dot_product_attention", fused)
    runtime.has_gpu = True
    assert relative_error(mixed(), expected) < 2**-8  # An M5 rounds to TF32.
    assert forced and all(forced)
    assert ["scaled_dot_product_attention" in each for each in notices] == [True] * bool(fault)


def test_both_ways_to_attend_to_a_prompt_can_be_tuned(monkeypatch):
    monkeypatch.setattr(tuning, "DEPTH", 256)
    x = api.embed(random_matrix("F32", 8, 512))
    y = api.attention(x, api.cache_write(x[:256], x[256:], api.KVCache(1, 256, 256)))
    device = MetalDevice(Runtime(mx.fast.metal_kernel, compiles=False), 1)
    with closing(device.load(api.Graph({"y": y}, 64))) as loaded:
        (kernel,) = (k for k in loaded.tunables(K8V4, 2**24) if k.workload == "prefill")
        with kernel.bench() as compile_trial:
            trials = [compile_trial({"fused": value}) for value in kernel.parameters["fused"]]
            assert all(trial.seconds() > 0 for trial in trials)
            assert 0 < relative_error(*(trial.result() for trial in trials)) < kernel.tolerance


@pytest.mark.full
def test_every_value_of_every_parameter_gives_the_same_result(kernel_device, monkeypatch):
    monkeypatch.setattr(tuning, "DEPTH", 512)
    with closing(kernel_device.load(graph())) as loaded:
        kernels = loaded.tunables(K8V4, 2**24)
        assert [kernel.name.split()[1] for kernel in kernels] == ["matmul", "attention"]
        for kernel in kernels:
            with kernel.bench() as compile_trial:
                results = []
                for name, values in kernel.parameters.items():
                    for value in values:
                        trial = compile_trial({**kernel.default, name: value})
                        assert trial.seconds() > 0
                        results.append(trial.result())
            assert relative_error(np.array(results), np.tile(results[0], (len(results), 1))) < 1e-5


def test_a_choice_reaches_the_step(device, monkeypatch):
    x = api.linear(api.embed(random_matrix("F32", 20, 64)), random_matrix("Q8_0", 20, 64))
    used, original = [], matmuls._through_floats
    monkeypatch.setattr(matmuls, "_through_floats", lambda *a: used.append(1) or original(*a))
    with closing(device.load(api.Graph({"y": api.scan("linear", 0, x)}, 64))) as loaded:
        (kernel,) = (k for k in loaded.tunables(K8V4, 2**24) if k.workload == "prefill")
        for expand in (0, 1):
            with closing(loaded.compile(K8V4, {kernel.key: {"expand": expand}})) as executor:
                run_chunks(executor, range(20))
            assert len(used) == expand


def test_mlx_accepts_every_launch_within_a_traced_step(monkeypatch):
    """Even without Metal, MLX checks and records a kernel's launch when it exports a function."""
    runtime = Runtime(mx.fast.metal_kernel, compiles=False)
    monkeypatch.setattr(runtime, "trusts", lambda *arguments: True)
    entry, seen = entries.entry_of(api.KVCache(1, 128, 128), K8V4), []
    weight = random_matrix("Q6_K", 20, 256)
    layout = weights.layout_of(weight.format, 256)
    matrix = weights.sample_matrix(layout, 256, 1, 20)
    sight, _ = attention.sample_sight(entry, 1, 2, 1, 2, False)

    def step(token):
        x = weights.rows_of(runtime, matrix, token).reshape(1, 2, 128)
        mixed, _ = attention.attend_stored(runtime, sight, x, 1.0, 128, {})
        words = entries.encode(runtime, entry, x[0], x[0])
        return words, matmuls.matmul(runtime, matrix, mixed.reshape(1, -1), None, {})

    mx.export_function(seen.append, step, mx.array([3], mx.uint32))
    assert sum(each.get("name") == "CustomKernel" for each in seen) == 5
