from urllib.parse import urlsplit

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.web.chromium import find_chromium

TIMEOUT_MS = 120_000


@pytest.fixture(scope="module")  # not longer: Playwright's event loop would stop asyncio.run
def browser():
    expect.set_options(timeout=TIMEOUT_MS)
    with sync_playwright() as playwright:
        path = find_chromium(playwright)
        assert path, "there is no Chromium; run `make browser`"
        yield playwright.chromium.launch(executable_path=path, args=["--disable-gpu"])


@pytest.fixture
def visit(browser):
    """Open a page. A test fails if its pages log an error, call another host or store anything."""
    pages, complaints = [], []

    def open_page(url, *, outages=False, **options):
        page = browser.new_page(**{"reduced_motion": "reduce"} | options)
        page.set_default_timeout(TIMEOUT_MS)
        page.complaints = complaints

        def check_host(request):
            if urlsplit(request.url).netloc != urlsplit(url).netloc:
                complaints.append(f"request to {request.url}")

        def check_log(message):
            # Chromium itself logs each request that fails.
            if not (outages and message.text.startswith(("Failed to load", "WebSocket conn"))):
                complaints.append(message.text)

        page.on("request", check_host)
        page.on("websocket", check_host)
        page.on("console", check_log)
        page.on("pageerror", lambda error: complaints.append(str(error)))
        pages.append(page)
        page.goto(url)
        return page

    yield open_page
    for page in pages:
        stored = page.evaluate(
            """async () => localStorage.length + sessionStorage.length + document.cookie.length
                + (await indexedDB.databases()).length + (await caches.keys()).length"""
        )
        page.context.close()
        assert not stored
    assert not complaints
