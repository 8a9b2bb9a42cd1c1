"""The system's Chromium, driven by Playwright. Playwright's own builds are not downloaded."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager

from playwright.sync_api import Browser, sync_playwright

_PROGRAMS = ("chromium", "chromium-browser", "google-chrome")
NEEDED = "Chromium on PATH, or its path in CHROMIUM"


def find_chromium() -> str | None:
    return os.environ.get("CHROMIUM") or next(filter(None, map(shutil.which, _PROGRAMS)), None)


@contextmanager
def chromium() -> Iterator[Browser]:
    # No name but this computer's resolves, so the browser reaches nothing else.
    isolated = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1, EXCLUDE localhost"
    with sync_playwright() as playwright:
        options = ["--disable-gpu", "--disable-quic", "--no-proxy-server", isolated]
        with playwright.chromium.launch(executable_path=find_chromium(), args=options) as browser:
            yield browser
