"""On Linux, `device` runs the twins and `kernel_device` the kernels, emulated. On a Mac both are
the GPU."""

import pytest

from magnitude.api import Backend
from magnitude.testing import schedules
from magnitude.testing.schedules import Feed
from tests.core.conftest import notices  # noqa: F401
from tests.support.resources import require_emulator

mx = pytest.importorskip("mlx.core")

from magnitude_plugins.backends.metal.device import MetalDevice  # noqa: E402
from magnitude_plugins.backends.metal.runtime import Runtime, shared_runtime  # noqa: E402
from tests.metal import emulator  # noqa: E402


def backend_of(device):
    return Backend(name="metal", open=lambda threads: device)


@pytest.fixture
def device():
    return MetalDevice(shared_runtime(), 1)


@pytest.fixture
def build():
    if mx.metal.is_available():
        return mx.fast.metal_kernel
    require_emulator()
    return emulator.emulated_kernel


@pytest.fixture
def kernel_device(build, notices):  # noqa: F811
    yield MetalDevice(Runtime(build, compiles=mx.metal.is_available()), 1)
    assert not notices, "a twin ran in place of its kernel"


def at_every_size(run):
    first, second = run.store.sequence(), run.store.sequence()
    run.step(Feed(first, 5, speculative=3, wrong=2), Feed(second, 1))
    first.keep(3)
    run.step(Feed(first, 130, outputs=4, speculative=2), Feed(second, 3))
    run.step(Feed(second, 34, outputs=2), Feed(first, 1))
    for _ in range(3):  # a step is compiled when its shape comes again
        run.step(Feed(first, 2, speculative=1), Feed(second, 1))
    run.step(Feed(first, 1))
    first.release()
    second.release()


@pytest.fixture
def briefly(monkeypatch):
    monkeypatch.setattr(schedules, "SCHEDULES", {"at every size": at_every_size})
