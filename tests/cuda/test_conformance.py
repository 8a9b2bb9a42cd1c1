"""The conformance cases. The emulator is slow, so it runs a few, under the schedules that between
them use every size of kernel."""

import re

import pytest

from magnitude.testing import backend_cases, check_backend, schedules

pytest.importorskip("torch")

QUICK = re.compile(r"linear/Q6_K|attention/log_total/k8v4")
WITH_GEMMS = re.compile("projection/mlp|experts")
EMULATED = re.compile(
    r"primitive/.*|rms_norm|rope|recurrent/.*|top_entries|projection/(odd_floats|fused_codes)"
    r"|top_blocks(/sizes|/k8v4)?"
    r"|draft/walk/f16|experts/tuned|linear/(Q[2-6]_K|Q8_0|IQ4_NL|Q1_0)|stacked/Q4_0"
    r"|attention/((odd_heads|wide_heads|log_total|latent|sparse|sparse_grouped)/k8v4|(odd_heads|bidirectional)/f16)"
)


@pytest.mark.parametrize(
    "case",
    [c if QUICK.fullmatch(c) else pytest.param(c, marks=pytest.mark.full) for c in backend_cases()],
)
def test_case(case, cuda, gpu, each_matmul, monkeypatch):
    if gpu.name == "emulated GPU":
        if not EMULATED.fullmatch(case):
            pytest.skip("needs a GPU, and --backend cuda")
        monkeypatch.setattr(schedules, "SCHEDULES", {"at every size": at_every_size})
    for _ in each_matmul() if WITH_GEMMS.match(case) else [None]:
        check_backend(cuda, case)


def at_every_size(run):
    first, second = run.store.sequence(), run.store.sequence()
    run.step(schedules.Feed(first, 5, speculative=3, wrong=2), schedules.Feed(second, 1))
    first.keep(3)
    run.step(schedules.Feed(first, 130, outputs=4, speculative=2), schedules.Feed(second, 3))
    run.step(schedules.Feed(first, 1), schedules.Feed(second, 34, outputs=2))
    first.release()
    second.release()
