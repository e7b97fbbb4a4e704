"""The page in headless Chromium: forms, quorums, questions, listings and accessibility."""

# ruff: noqa: F401, F811  (imported fixtures)
import contextlib
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import anyio
import pytest
from anyio.streams.buffered import BufferedByteReceiveStream
from playwright.async_api import expect

from session_handlers import Inbox
from session_handlers.approvals import Questions
from session_handlers.approvals.web import ApprovalsPage

from ..session.support import build_custom_call
from .browser_support import (
    DESKTOP,
    PHONE,
    anyio_backend,
    browser,
    device,
    get_button,
    get_status,
    open_page,
    open_request,
    page,
    page_options,
    page_url,
    press_tab_until_focused,
    require_dependency,
)
from .support import POLL_INTERVAL, serve_app, wait_for_result
from .team_support import TEAM, attach_team_router, request_refund, wait_for_result_text

pytestmark = [pytest.mark.anyio, pytest.mark.slow]

AXE_PATH = Path(sys.prefix, "axe/node_modules/axe-core/axe.min.js")
BIG_INTEGER = 2**53 + 1
FULL_READ_COUNT_SCRIPT = 'performance.getEntriesByType("resource").filter(({ name }) => /cursor=&/.test(name)).length'


async def test_two_people_change_and_allow_a_refund_by_keyboard(approval_harness, browser, page, page_url):
    async with (
        attach_team_router(approval_harness, **TEAM),
        open_page(browser, DESKTOP, page_url, user_name="bo") as second_page,
    ):
        call, _ = await request_refund(approval_harness)
        await expect(second_page.get_by_label("cents")).to_have_value("5000")
        await press_tab_until_focused(page, page.locator(".row"))
        await page.keyboard.press("Enter")
        await press_tab_until_focused(page, page.get_by_label("cents"))
        await page.keyboard.type("-1")
        await press_tab_until_focused(page, get_button(page, "Allow with changes"))
        await expect(get_button(page, "Allow with changes")).to_be_enabled()
        await page.keyboard.press("Enter")
        await expect(get_status(page)).to_contain_text(re.compile("Your answer was not recorded.*cents"))

        await page.get_by_label("cents").fill(str(BIG_INTEGER))
        await page.get_by_label("Reason for denying").press_sequentially("Draft")
        await page.reload()
        await expect(page.get_by_label("cents")).to_have_value(str(BIG_INTEGER))
        await expect(page.get_by_label("Reason for denying")).to_have_value("Draft")
        await expect(get_button(page, "Allow with changes")).to_be_enabled()
        await get_button(page, "Allow with changes").press("Space")
        await expect(get_status(page)).to_have_text("pending (1 of 2 approvals: ana)")
        await expect(get_button(page, "Allow once")).to_be_focused()
        await expect(get_button(page, "Allow once")).to_be_disabled()
        await page.keyboard.press("Escape")
        await expect(page.locator(".row")).to_be_focused()

        await expect(get_status(second_page)).to_contain_text(f"The input was changed: cents 5000 → {BIG_INTEGER}.")
        await expect(second_page.get_by_label("cents")).to_have_value("5000")
        await expect(get_button(second_page, "Allow once")).to_be_disabled()
        await get_button(second_page, "Review change").press("Enter")
        await expect(second_page.get_by_label("cents")).to_have_value(str(BIG_INTEGER))
        await second_page.reload()
        await expect(get_status(second_page)).to_contain_text("The input was changed: cents 5000")
        await get_button(second_page, "Allow once").click()
        assert f"Refunded {BIG_INTEGER}" in await wait_for_result_text(approval_harness, call)
        await expect(get_status(page)).to_have_text("allowed by ana, bo with changed input")


async def test_request_is_read_only_for_a_user_who_is_not_an_approver(approval_harness, page):
    async with attach_team_router(approval_harness, approvers=["bo"]):
        await approval_harness.create_request(build_custom_call("refund", input={"order": "A\u202e1", "cents": 5}))
        await expect(page.locator(".form .escape")).to_have_text("⟨U+202E⟩")
        await expect(get_status(page)).to_have_text("You are not one of this request's approvers.")
        await expect(page.get_by_label("cents")).not_to_be_editable()
        await page.get_by_label("Filter by status").select_option(label="Needs my answer")
        await expect(page.get_by_text("No requests match.")).to_be_visible()


async def test_free_text_answer_survives_a_reload(approval_harness, page):
    router = Questions(Inbox(approval_harness.location, poll=POLL_INTERVAL))
    async with approval_harness.attach_router(router):
        call, _ = await approval_harness.create_request(build_custom_call("ask_user", input={"question": "Where?"}))
        await page.get_by_label("Your answer").press_sequentially("In Zürich")
        await page.reload()
        await get_button(page, "Send answer").click()
        assert "In Zürich" in await wait_for_result_text(approval_harness, call)


async def test_search_filters_history_and_grants(approval_harness, page):
    rows = page.locator(".row")
    async with approval_harness.attach_router():
        await approval_harness.create_request(build_custom_call("refund", "ask"))
        for index in range(120):
            approval_harness.emit_call(command=f"make {'all ' * 100}target-{index:03}")
        await wait_for_result(lambda: has_pending_count(approval_harness.inbox, 121))
        await expect(page).to_have_title("(121) Approvals")
        await expect(rows).to_have_count(100)
        await get_button(page, "Show more").press("Enter")
        await expect(rows.nth(100)).to_be_focused()
        await page.keyboard.press("ArrowDown")
        await expect(rows.nth(101)).to_be_focused()

        await page.get_by_label("Filter by tool").select_option("bash")
        await expect(rows.first).to_contain_text("make")
        await page.get_by_role("searchbox").press_sequentially("TARGET-117 make")
        await page.reload()
        await expect(rows).to_have_count(1)
        await open_request(page, (await approval_harness.inbox.pending(search="target-117"))[0])
        await get_button(page, "Allow for session").click()
        await expect(get_status(page)).to_have_text("allowed by ana for the rest of the session")

        await page.get_by_role("searchbox").clear()
        await page.get_by_role("tab", name="Grants").click()
        await rows.click()
        await get_button(page, "Revoke grant").click()
        await expect(get_status(page)).to_contain_text("revoked by ana")
        assert await approval_harness.inbox.list_grants() == []
        await page.get_by_role("tab", name="History").click()
        await expect(rows).to_contain_text(["allowed by ana"])
        await page.get_by_label("Filter by status").select_option("denied")
        await expect(page.get_by_text("No requests match.")).to_be_visible()


async def test_first_rows_are_shown_before_the_rest_arrive(approval_harness, page):
    async with approval_harness.attach_router():
        for index in range(110):
            approval_harness.emit_call(command=f"make {index}")
        await wait_for_result(lambda: has_pending_count(approval_harness.inbox, 110))
    later_pages = re.compile(r"changes\?cursor=\d")
    await page.route(later_pages, lambda route: route.abort())
    await page.reload()
    await expect(page.locator(".row")).to_have_count(100)
    await expect(page).to_have_title("(100+) Approvals")
    await page.unroute(later_pages)
    await expect(page).to_have_title("(110) Approvals")


async def test_search_covers_the_end_of_a_long_input(approval_harness, page):
    words = " ".join(f"word{index}" for index in range(2000))
    previews = page.locator(".row .preview")
    async with approval_harness.attach_router():
        await approval_harness.create_request(command=f"first {words} needle")
        await approval_harness.create_request(command=f"other {words}")
        await expect(previews).to_have_count(2)
        await page.get_by_role("searchbox").press_sequentially("Needle")
        await expect(previews).to_have_text([re.compile("first")])
        await approval_harness.create_request(command=f"second {words} needle")
        await expect(previews).to_have_text([re.compile("first"), re.compile("second")])


async def test_edits_are_marked_as_not_applied_when_another_user_allows(approval_harness, page):
    async with attach_team_router(approval_harness):
        _, request = await request_refund(approval_harness)
        await page.get_by_label("cents").fill("1")
        await approval_harness.inbox.allow(request.id, by="bo")
        await expect(get_status(page)).to_have_text("Your edits were not applied. allowed by bo")
        await open_request(page, (await request_refund(approval_harness))[1])
        await page.get_by_label("cents").fill("2")
        await get_button(page, "Allow with changes").click()
        await expect(get_status(page)).to_have_text("allowed by ana with changed input")


@pytest.mark.parametrize(
    "page_options",
    [{"passwords": {"ana": "sesame"}, "authorize": lambda user, request: request.input["cents"] < 9000}],
    ids=["by-input"],
)
async def test_open_request_says_when_its_resolution_hides_it(approval_harness, page):
    async with attach_team_router(approval_harness):
        _, request = await request_refund(approval_harness)
        await expect(get_button(page, "Allow once")).to_be_enabled()
        await approval_harness.inbox.deny(request.id, by="bo")  # erases the input
        await expect(get_status(page)).to_have_text("no longer available to you")


@pytest.mark.parametrize(
    "page_options", [{"authenticate": lambda request: request.cookies.get("user", "ana")}], ids=["cookie"]
)
async def test_next_user_neither_sends_nor_keeps_the_previous_users_draft(approval_harness, page):
    async with approval_harness.attach_router():
        _, request = await approval_harness.create_request()
        await page.get_by_role("textbox").fill("Confidential")
        await page.route("**/changes*", lambda route: route.abort())
        await expect(page.get_by_role("alert")).to_contain_text("may be out of date")
        await page.context.add_cookies([{"name": "user", "value": "bo", "url": page.url}])
        async with page.expect_event("load"):
            await get_button(page, "Deny").click()
        assert await approval_harness.get_state(request) == "pending"
        await page.unroute("**/changes*")
        await expect(page.get_by_text("Signed in as bo")).to_be_visible()
        await expect(page.get_by_role("textbox")).to_be_empty()
        assert "Confidential" not in await page.evaluate("JSON.stringify(sessionStorage)")


async def test_open_page_follows_a_change_in_authorization(approval_harness, browser):
    authorized_ids = []
    app = ApprovalsPage(
        Inbox(approval_harness.location),
        passwords={"ana": "sesame"},
        authorize=lambda user, request: request.id in authorized_ids,
    )
    async with contextlib.AsyncExitStack() as stack:
        page = await stack.enter_async_context(open_page(browser, DESKTOP, stack.enter_context(serve_app(app))))
        await stack.enter_async_context(approval_harness.attach_router())
        await expect(page.get_by_text("Nothing is waiting")).to_be_visible()
        await page.evaluate("performance.setResourceTimingBufferSize(100_000)")
        requests = [(await approval_harness.create_request(command=command))[1] for command in ("first", "second")]
        for request, command in zip(requests, ("first", "second"), strict=True):
            authorized_ids[:] = [request.id]
            await page.evaluate("() => { const now = Date.now; Date.now = () => now() + 601_000; }")
            await expect(page.locator(".row .preview").last).to_have_text(command)
        await expect(page.locator(".row").first).to_contain_text("no longer available")
        await expect(page).to_have_title("(1) Approvals")
        assert await page.evaluate(FULL_READ_COUNT_SCRIPT) == 1


async def has_pending_count(inbox, expected_count):
    return len(await inbox.seconds_left()) == expected_count


@pytest.fixture
def axe_script():
    return require_dependency(AXE_PATH.exists() and AXE_PATH, "axe-core").read_text()


@pytest.fixture
async def demo_page(browser):
    command = [sys.executable, "-m", "session_router", "demo", "--page"]
    environment = {"PATH": os.environ["PATH"], "BROWSER": "true"}
    async with await anyio.open_process(command, env=environment, stdin=subprocess.DEVNULL, stderr=None) as server:
        try:
            line = await BufferedByteReceiveStream(server.stdout).receive_until(b"\n", 200)
            url, password = re.fullmatch(r"Open (\S+) as ana or bo, with password (\S+)", line.decode()).groups()
            async with open_page(browser, {"viewport": {"width": 1200, "height": 880}}, url, password) as page:
                yield page
        finally:
            server.send_signal(signal.SIGINT)
        assert await server.wait() == 0


@pytest.mark.timeout(300)
async def test_demo_shows_each_kind_of_request_without_accessibility_violations(axe_script, demo_page):
    """To update the manual's screenshot, set SESSION_ROUTER_SCREENSHOTS=docs/images."""
    page = demo_page
    rows = page.locator(".row")
    card = page.locator("article")
    await page.evaluate(axe_script)

    async def check_accessibility():
        for color_scheme in ("dark", "light"):
            await page.emulate_media(color_scheme=color_scheme)
            violations = await page.evaluate("async () => (await axe.run({ resultTypes: ['violations'] })).violations")
            assert [(item["id"], item["nodes"][0]["html"]) for item in violations] == []

    await rows.nth(1).click()
    for text in (
        "production database",
        "OPS-312",
        "release-manager",
        "Do the same",
        "The backup",
        "migrations",
        "left",
    ):
        await expect(card).to_contain_text(text)
    await expect(card.locator("mark")).to_have_text("make migrate")
    await check_accessibility()
    await rows.nth(2).click()
    await expect(card.get_by_role("deletion")).to_have_text("-    client = Client(timeout=5)")
    await expect(card.get_by_role("insertion").locator("strong")).to_have_text("30, retries=1")
    await check_accessibility()
    await rows.nth(3).click()
    await page.get_by_label("reason", exact=True).select_option(label="late")
    await get_button(page, "Undo changes").click()
    await page.get_by_label("amount").fill("320.50")
    await get_button(page, "Allow with changes").click()
    await expect(card.locator(".change")).to_have_text(['Changed by an approver: "649.00" → "320.50"'])
    await check_accessibility()
    if output_directory := os.environ.get("SESSION_ROUTER_SCREENSHOTS"):
        await expect(get_button(page, "Deny")).to_be_enabled()
        await page.screenshot(path=Path(output_directory, "approvals.png"))

    await page.set_viewport_size(PHONE["viewport"])
    await get_button(page, "Next request").click()
    await page.get_by_role("radio", name="CSV").check()
    await check_accessibility()
    await get_button(page, "Send answer").click()
    await expect(get_status(page)).to_have_text("answered by ana (CSV)")
    await get_button(page, "Back to list").click()
    await check_accessibility()
    group_height = (await page.locator(".group").first.bounding_box())["height"]
    assert 30 * group_height < 4 * PHONE["viewport"]["height"]  # 30 requests, each in its own session
    await page.get_by_role("tab", name="History").click()
    await expect(rows).to_have_count(1)
    await check_accessibility()
    await page.get_by_role("tab", name="Grants").click()
    await expect(page.get_by_text("No calls are allowed")).to_be_visible()
    await page.route("**/changes*", lambda route: route.fulfill(status=401))
    await expect(page.get_by_role("link", name="Sign in")).to_be_visible()
    await check_accessibility()
