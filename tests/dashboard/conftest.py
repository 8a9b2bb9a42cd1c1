from contextlib import ExitStack

import pytest
from playwright.sync_api import expect

from magnitude.loader.placement.speed.profile import DeviceProfile
from scripts.browser import NEEDED, chromium, find_chromium
from tests.catalog.computers import FETCH_SECONDS, RATES
from tests.catalog.conftest import listed  # noqa: F401
from tests.checkpoint.conftest import hub  # noqa: F401
from tests.server.conftest import serve  # noqa: F401
from tests.support.resources import missing_tool

API = "/_dashboard/api/"
PATIENCE_MS = 60_000


@pytest.fixture(autouse=True)
def measured(monkeypatch):
    """Timing this computer would take most of a minute."""
    monkeypatch.setattr(DeviceProfile, "rates", lambda self, measure: RATES)
    monkeypatch.setattr(DeviceProfile, "fetch_seconds", lambda self, measure: FETCH_SECONDS)
    monkeypatch.setattr(DeviceProfile, "bandwidth", lambda self, measure: RATES.bandwidth)


@pytest.fixture
def home(tmp_path, monkeypatch):
    """The user's catalogs, apart from the compiled kernels, which take long to make again."""
    monkeypatch.setattr("magnitude.catalog.lookup.user_folder", lambda: tmp_path)
    return tmp_path


# Not for the whole session: while Playwright runs, `asyncio.run` fails on this thread.
@pytest.fixture(scope="package")
def browser():
    if not find_chromium():
        missing_tool(NEEDED)
    expect.set_options(timeout=PATIENCE_MS)
    with chromium() as browser:
        yield browser


@pytest.fixture
def visit(browser, serve):  # noqa: F811
    """Opens a site's page. Afterwards, it must have raised no error, broken no rule of its
    policy, asked no other host, and put no key in an address."""
    faults = []

    def note_message(message):
        if message.type == "error" and not message.text.startswith("Failed to load resource"):
            faults.append(message.text)

    def open_page(site, view="", **options):
        def note_request(request):
            if not request.url.startswith(f"{site.server.url}/") or "secret" in request.url:
                faults.append(request.url)

        page = stack.enter_context(browser.new_context(**options)).new_page()
        page.set_default_timeout(PATIENCE_MS)
        page.on("pageerror", faults.append)
        page.on("console", note_message)
        page.on("request", note_request)
        page.goto(f"{site.server.url}/#{view}")
        return page

    with ExitStack() as stack:
        yield open_page
    assert not faults


def status_of(site):
    return site.http.get(f"{API}status").json()


def say(page, text):
    """Sends a message, and gives the reply's element."""
    expect(page.get_by_role("button", name="Send")).to_be_enabled()
    page.get_by_label("Message").fill(text)
    page.keyboard.press("Enter")
    return page.locator(".answer").last


def go_to(page, view):
    page.get_by_role("navigation").get_by_role("link", name=view).click()
