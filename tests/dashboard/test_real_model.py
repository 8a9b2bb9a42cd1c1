"""From an empty server to a chat with real weights, which a mock of the hub hands over."""

import re

import pytest
from playwright.sync_api import expect

from magnitude.loader.options import EngineOptions
from magnitude.server.models.library import ModelLibrary
from tests.dashboard.conftest import box, go_to, say, status_of
from tests.support.resources import SMOL, hub_folder

FIRST_LOAD_MS = 600_000
"""It may have to compile kernels."""
PREAMBLE = "I am learning some geography, so please answer in one short sentence. " * 2
"""A prompt under 64 tokens would not be cached."""


@pytest.fixture(scope="module")
def weights():
    return hub_folder()


@pytest.mark.full
def test_download_then_chat(weights, hub, serve, visit):
    hub.others[SMOL] = weights
    site = serve(ModelLibrary.open([], EngineOptions(backend="cpu")))
    page = visit(site)
    page.get_by_role("link", name="Choose a model").click()
    row = page.locator("#catalog").get_by_role("row", name="smollm2-135m:bf16")
    row.get_by_role("button", name="Download 269 MB").press("Enter")
    expect(row.get_by_role("progressbar")).to_be_visible()
    expect(row.get_by_role("button", name="Chat")).to_be_focused()
    expect(row.get_by_role("progressbar")).to_have_count(0, timeout=FIRST_LOAD_MS)
    fetched = sum(stop - start for name, start, stop in hub.ranges if name == "model.safetensors")
    assert fetched >= (weights / "model.safetensors").stat().st_size and status_of(site)["loaded"]
    page.keyboard.press("Enter")

    expect(box(page)).to_be_focused()
    for country, city in [("France", "Paris"), ("Italy", "Rome")]:
        reply = say(page, f"{PREAMBLE}What is the capital of {country}?")
        expect(reply).to_contain_text(city)
        expect(reply).to_contain_text("prompt tokens cached")
    cached, prompt = map(int, re.search(r"(\d+) of (\d+) prompt", reply.inner_text()).groups())
    assert prompt > cached > 64

    go_to(page, "Overview")
    latest = page.get_by_role("table", name="Conversations").get_by_role("row").nth(1)
    expect(latest.locator("[data-title=Cached] .small")).to_have_text(str(cached))
    expect(latest.locator("[data-title=Speed]")).to_contain_text("tok/s")
