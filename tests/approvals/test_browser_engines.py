"""The page's core flow in Firefox and WebKit, through WebDriver."""

# ruff: noqa: F401, F811  (imported fixtures)
import contextlib
import gc
import os
import subprocess
from pathlib import Path

import anyio
import pytest
from selenium import webdriver
from selenium.common import NoSuchElementException, StaleElementReferenceException
from selenium.webdriver import Keys
from selenium.webdriver.common.by import By
from selenium.webdriver.support.wait import WebDriverWait

from .browser_support import anyio_backend, find_program, page_url, require_dependency
from .team_support import TEAM, attach_team_router, request_refund, wait_for_result_text

pytestmark = [
    pytest.mark.anyio,
    pytest.mark.slow,
    # Both warnings come from Selenium's own code.
    pytest.mark.filterwarnings("ignore:setting remote_server_addr", "ignore:Implicitly cleaning up <HTTPError"),
]


@contextlib.contextmanager
def start_firefox(environment):
    options = webdriver.FirefoxOptions()
    options.binary_location = find_program("firefox-esr")
    options.add_argument("-headless")
    options.set_preference("network.dns.disabled", True)
    options.set_preference("network.proxy.type", 0)
    with webdriver.Firefox(options, webdriver.FirefoxService(find_program("geckodriver"), env=environment)) as driver:
        yield driver


@contextlib.contextmanager
def start_webkit(environment):
    driver_path = find_program("WebKitWebDriver")
    options = webdriver.WebKitGTKOptions()
    browser_path = next(Path("/usr/lib").glob("*/webkit2gtk-*/MiniBrowser"), None)
    options.binary_location = str(require_dependency(browser_path, "WebKit's MiniBrowser"))
    options.add_argument("--automation")
    command = [find_program("Xvfb"), "-displayfd", "1", "-screen", "0", "1280x1024x24"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True) as display:
        try:
            environment = environment | {"DISPLAY": f":{display.stdout.readline().strip()}"}
            with webdriver.WebKitGTK(options, webdriver.WebKitGTKService(driver_path, env=environment)) as driver:
                yield driver
        finally:
            display.terminate()


@pytest.fixture(params=[start_firefox, start_webkit], ids=["firefox", "webkit"])
def driver(request, tmp_path):
    with request.param({"PATH": os.environ["PATH"], "HOME": str(tmp_path)}) as driver:
        yield driver
    gc.collect()  # collects Selenium's unclosed responses while the warning filter applies


@pytest.fixture
def page_options():
    return {"authenticate": lambda request: "ana"}


def change_and_allow_refund(driver, url):
    wait = WebDriverWait(driver, 60, 0.05, (NoSuchElementException, StaleElementReferenceException))

    def find_element(selector):
        return wait.until(lambda _: driver.find_element(By.CSS_SELECTOR, selector))

    driver.get(url)
    find_element("[type=search]").send_keys("a1")
    find_element(".row").click()
    find_element(".form input").send_keys(Keys.END, Keys.BACKSPACE)
    driver.refresh()
    assert find_element(".form input").get_property("value") == "500"
    find_element(".form input").click()  # gives the window the focus, which restarts the input delay
    find_element("[value=allow][aria-disabled=false]").send_keys(Keys.ENTER)
    wait.until(lambda _: "5000 → 500" in find_element(".change").text)
    wait.until(lambda _: find_element(".status").text == "pending (1 of 2 approvals: ana)")


async def test_refund_is_changed_and_allowed(approval_harness, page_url, driver):
    async with attach_team_router(approval_harness, **TEAM):
        call, request = await request_refund(approval_harness)
        await anyio.to_thread.run_sync(change_and_allow_refund, driver, page_url)
        await approval_harness.inbox.allow(request.id, by="bo")
        assert "Refunded 500" in await wait_for_result_text(approval_harness, call)
