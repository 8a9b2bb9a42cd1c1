import os

import pytest
from hypothesis import settings

# Tests of tuning ask for it themselves.
os.environ.setdefault("MAGNITUDE_TUNE_SECONDS", "0")

settings.register_profile("quick", derandomize=True, deadline=None, database=None, max_examples=60)
settings.load_profile("quick")


def pytest_addoption(parser):
    parser.addoption("--full", action="store_true", help="run the full matrix")


def pytest_collection_modifyitems(config, items):
    if not config.getoption("--full"):
        left_out = [item for item in items if item.get_closest_marker("full")]
        config.hook.pytest_deselected(items=left_out)
        items[:] = [item for item in items if not item.get_closest_marker("full")]


@pytest.fixture(scope="session", autouse=True)
def magnitude_home(tmp_path_factory):
    """Keep tests out of the user's folder. MAGNITUDE_TEST_HOME keeps kernels between runs."""
    home = os.environ.get("MAGNITUDE_TEST_HOME") or tmp_path_factory.mktemp("home")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MAGNITUDE_HOME", str(home))
        yield home
