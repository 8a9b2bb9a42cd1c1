"""The conformance cases, on the device as it is and as a lesser one."""

import re

import pytest
from attrs import evolve

from magnitude.testing import backend_cases, check_backend, schedules
from magnitude.testing.schedules import Feed
from magnitude_plugins.backends.vulkan.device import VulkanDevice
from tests.vulkan.conftest import backend_of

pytest.importorskip("torch")


def cases(quick, among=".*"):
    return [
        case if re.fullmatch(quick, case) else pytest.param(case, marks=pytest.mark.full)
        for case in backend_cases()
        if re.fullmatch(among, case)
    ]


def at_every_size(run):
    first, second = run.store.sequence(), run.store.sequence()
    run.step(Feed(first, 3, tentative=2, wrong=1), Feed(second, 1))
    first.keep(2)
    run.step(Feed(first, 130, outputs=4, tentative=2), Feed(second, 3))
    run.step(Feed(second, 9), Feed(first, 2))
    run.step(Feed(first, 1))


@pytest.fixture
def briefly(adapter, monkeypatch):
    if adapter.kind == "cpu":
        monkeypatch.setattr(schedules, "SCHEDULES", {"at every size": at_every_size})


@pytest.mark.parametrize("case", cases(r"linear/Q6_K|attention/log_total/k8v4"))
def test_case(case, device, request):
    if not request.config.getoption("--full"):
        request.getfixturevalue("briefly")
    check_backend(backend_of(device), case)


@pytest.mark.parametrize(
    "case",
    cases(
        "",
        r"linear/(Q4_K|BF16)|experts/(codes|tuned)|recurrent/gated_delta"
        r"|attention/(grouped|wide_heads|latent|sparse)/k8v4",
    ),
)
def test_with_the_least_that_vulkan_allows(case, device, adapter, briefly):
    least = {"shared_bytes": 32 << 10, "most_threads": 256, "half_arithmetic": False}
    chip = evolve(adapter.chip, matrices=None, discrete=False, **least)
    check_backend(backend_of(VulkanDevice(adapter, 2, chip)), case)
