import gc

import pytest

from tests.chat.families import chat_of


@pytest.fixture(scope="package", autouse=True)
def end_the_templates_processes():
    yield
    chat_of.cache_clear()
    gc.collect()
