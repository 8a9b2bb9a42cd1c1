import gc
import os
import random
from pathlib import Path
from types import SimpleNamespace

import pytest
from hypothesis import settings

# Tests of tuning and of the self-check ask for them themselves.
os.environ.setdefault("MAGNITUDE_TUNE_SECONDS", "0")
os.environ.setdefault("MAGNITUDE_SELF_CHECK", "0")

pytest.register_assert_rewrite("tests.gpus")

settings.register_profile("quick", derandomize=True, deadline=None, database=None, max_examples=60)
settings.load_profile("quick")


def pytest_addoption(parser):
    parser.addoption("--full", action="store_true", help="run the full matrix")
    parser.addoption(
        "--backend",
        action="append",
        metavar="NAME",
        help="check architectures on this backend; repeatable (default: reference and cpu)",
    )


def pytest_configure(config):
    config.addinivalue_line("markers", "full_if_native: needs --full, except on reference")


def pytest_generate_tests(metafunc):
    """A test that takes `backend` runs on each `--backend`; `native` leaves out `reference`."""
    backends = list(dict.fromkeys(metafunc.config.getoption("--backend") or ["reference", "cpu"]))
    for name, values in [("backend", backends), ("native", [b for b in backends if _native(b)])]:
        if name in metafunc.fixturenames and name not in _parametrized(metafunc.definition):
            metafunc.parametrize(name, values)


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """With torch, transformers and every test in memory, each full pass of the garbage collector
    would take a second, and all of them a sixth of the run."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


def pytest_collection_modifyitems(config, items):
    if not config.getoption("--full"):
        config.hook.pytest_deselected(items=[item for item in items if _needs_full(item)])
        items[:] = [item for item in items if not _needs_full(item)]


def _native(backend):
    return backend != "reference"


def _parametrized(test):
    for mark in test.iter_markers("parametrize"):
        names = mark.args[0]
        yield from names.replace(",", " ").split() if isinstance(names, str) else names


def _needs_full(item):
    if item.get_closest_marker("full"):
        return True
    return item.get_closest_marker("full_if_native") and _native(
        item.callspec.params.get("backend")
    )


def _fresh_home(tmp_path_factory):
    """The processes of a parallel run compile each kernel once between them."""
    home = tmp_path_factory.mktemp("home")
    if "PYTEST_XDIST_WORKER" in os.environ and os.name == "posix":
        for name in ("cpu-kernels-v1", "vulkan-kernels-v1", "emulated-kernels", "zig"):
            (shared := tmp_path_factory.getbasetemp().parent / name).mkdir(exist_ok=True)
            (home / name).symlink_to(shared)
    return home


@pytest.fixture(scope="session", autouse=True)
def magnitude_home(tmp_path_factory):
    """Keep tests out of the user's folder. MAGNITUDE_TEST_HOME keeps kernels between runs."""
    home = os.environ.get("MAGNITUDE_TEST_HOME") or _fresh_home(tmp_path_factory)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MAGNITUDE_HOME", str(home))
        for variable in ("OLLAMA_MODELS", "LLAMA_CACHE"):
            patch.setenv(variable, str(tmp_path_factory.mktemp("empty")))
        yield home


@pytest.fixture(autouse=True)
def repeatable(request, magnitude_home):
    """A test's unseeded requests draw the same tokens in every run, and its drafts do not depend
    on the costs that earlier tests timed."""
    for costs in Path(magnitude_home).glob("tuning/drafts-*.json"):
        costs.unlink(missing_ok=True)
    seeds = SimpleNamespace(randbits=random.Random(request.node.nodeid).getrandbits)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("magnitude.engine.sampler.secrets", seeds)
        yield
