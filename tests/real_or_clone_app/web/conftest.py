import shutil
from types import SimpleNamespace

import httpx2
import pytest
from playwright.sync_api import expect, sync_playwright

from real_or_clone_app.web import API_KEY_VARIABLE, limits
from tests.support.fake_detector import TIMEOUT_S, FakeDetector
from tests.support.web_server import run_server, wait_until

PHONE_VIEWPORT = {"width": 360, "height": 740}
expect.set_options(timeout=1000 * TIMEOUT_S)


@pytest.fixture(scope="module")
def server():
    detector = FakeDetector()
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(limits, "MAX_CONCURRENCY", 2)
        monkeypatch.delenv(API_KEY_VARIABLE, raising=False)
        with run_server(detector) as url, httpx2.Client(base_url=url, timeout=TIMEOUT_S) as client:
            yield SimpleNamespace(detector=detector, client=client)


@pytest.fixture
def detector(server):
    server.detector.calls.clear()
    return server.detector


@pytest.fixture
def client(server):
    """On teardown, waits until no request is in progress."""
    yield server.client
    server.detector.resume()
    wait_until(lambda: server.client.get("/health").json()["requests"] == 0)


@pytest.fixture(scope="module")
def browser():
    microphone_flags = ["--use-fake-device-for-media-stream", "--use-fake-ui-for-media-stream"]
    executable = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=executable, args=microphone_flags)


@pytest.fixture
def page(browser, client):
    """The page on a phone. On teardown, asserts no script error, no overflow and no request to another host."""
    base_url = str(client.base_url)
    errors = []
    requested_urls = []
    with browser.new_context(viewport=PHONE_VIEWPORT, has_touch=True) as context:
        context.set_default_timeout(1000 * TIMEOUT_S)
        page = context.new_page()
        page.on("pageerror", lambda error: errors.append(error))
        page.on("console", lambda message: "Content Security Policy" in message.text and errors.append(message.text))
        page.on("request", lambda request: requested_urls.append(request.url))
        page.goto(base_url)
        yield page
        assert errors == []
        assert [url for url in requested_urls if not url.startswith((base_url, page.url, "blob:", "data:"))] == []
        assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")
