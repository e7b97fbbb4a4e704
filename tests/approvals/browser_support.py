"""Fixtures and helpers for the tests that drive the approvals page in a browser."""

import contextlib
import os
import shutil

import pytest
from playwright.async_api import async_playwright, expect
from starlette.applications import Starlette
from starlette.routing import Mount

from session_handlers import Inbox
from session_handlers.approvals.web import ApprovalsPage

from .support import serve_app

DESKTOP = {"viewport": {"width": 960, "height": 1000}}
PHONE = {"viewport": {"width": 360, "height": 740}, "is_mobile": True, "has_touch": True}
on_both_devices = pytest.mark.parametrize("device", [DESKTOP, PHONE], ids=["desktop", "phone"])

# The first three start extra renderers for each window. The option replaces Playwright's list, which has the rest.
DISABLED_FEATURES = (
    "WebUIOmniboxPopup,WebUIOmniboxAimPopup,SpareRendererForSitePerProcess,AimEnabled,"
    "AvoidCorsURLLoaderRestartOnRedirect,AvoidUnnecessaryBeforeUnloadCheckSync,DestroyProfileOnBrowserClose,"
    "HttpsFirstBalancedModeAutoEnable,HttpsUpgrades,MediaRouter,NetworkTimeServiceQuerying,"
    "OptimizationHints,PaintHolding"
)
CHROMIUM_ARGUMENTS = [
    f"--disable-features={DISABLED_FEATURES}",
    "--disable-gpu",
    "--disable-quic",
    "--no-proxy-server",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]
# Shortens the poll interval (1,000 ms). The input delay (700 ms) ends at once, or never if a test sets
# `isInputDelayHeld`, so that no test races it.
TIMERS_SCRIPT = """{
  const original = setTimeout;
  window.setTimeout = (callback, delay, ...rest) => {
    if (delay !== 700) return original(callback, delay === 1000 ? 150 : delay, ...rest);
    if (!window.isInputDelayHeld) queueMicrotask(callback);
    return 0;
  };
}"""
TIMEOUT_MS = 60_000
expect.set_options(timeout=TIMEOUT_MS)


def require_dependency(path, name):
    """Return `path`. If it is None, skip the test, or fail it in CI."""
    if not path:
        end_test = pytest.fail if os.environ.get("SESSION_ROUTER_REQUIRE_BROWSERS") == "1" else pytest.skip
        end_test(f"{name} is not installed. See CONTRIBUTING.md.")
    return path


def find_program(name):
    return require_dependency(shutil.which(name), name)


@pytest.fixture(scope="module")
def anyio_backend():
    return "asyncio"


@pytest.fixture(scope="module")
async def browser(anyio_backend):
    chromium = shutil.which("chromium-browser") or find_program("chromium")
    async with async_playwright() as playwright:
        browser = await playwright.chromium.launch(executable_path=chromium, args=CHROMIUM_ARGUMENTS)
        yield browser
        await browser.close()


@pytest.fixture
def device():
    return DESKTOP


@contextlib.asynccontextmanager
async def open_page(browser, device, url, password="sesame", user_name="ana"):
    credentials = {"username": user_name, "password": password}
    async with await browser.new_context(http_credentials=credentials, **device) as context:
        context.set_default_timeout(TIMEOUT_MS)
        await context.add_init_script(TIMERS_SCRIPT)
        page = await context.new_page()
        script_errors = []
        page.on("pageerror", lambda error: script_errors.append(error))
        await page.goto(url)
        yield page
        assert not script_errors


@pytest.fixture
def page_options():
    return {"passwords": {"ana": "sesame", "bo": "sesame"}}


@pytest.fixture
def page_url(approval_harness, page_options):
    app = Starlette(routes=[Mount("/approvals", ApprovalsPage(Inbox(approval_harness.location), **page_options))])
    with serve_app(app) as base_url:
        yield f"{base_url}/approvals"


@pytest.fixture
async def page(browser, device, page_url):
    async with open_page(browser, device, page_url) as page:
        yield page


def get_button(page, name):
    return page.get_by_role("button", name=name, exact=True)


def get_status(page):
    return page.locator("article").get_by_role("status")


async def open_request(page, request):
    await page.locator(f".row[value='{request.id}']").click()
    await expect(page.locator("article .content")).to_be_focused()


async def press_tab_until_focused(page, locator):
    for _ in range(30):
        if await locator.evaluate("element => element === document.activeElement"):
            return
        await page.keyboard.press("Tab")
    pytest.fail("Tab does not reach the element.")
