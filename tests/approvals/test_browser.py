"""The page in headless Chromium: answers, layout stability, drafts and failures."""

# ruff: noqa: F401, F811  (imported fixtures)
import re
import signal
import sys
from pathlib import Path

import anyio
import pytest
from anyio.streams.buffered import BufferedByteReceiveStream
from playwright.async_api import expect
from starlette.exceptions import HTTPException

from session_handlers import Inbox
from session_router import Deny, Router

from ..session.support import build_custom_call, get_content_text
from ..store.support import execute_sql
from .browser_support import (
    DESKTOP,
    PHONE,
    anyio_backend,
    browser,
    device,
    get_button,
    get_status,
    on_both_devices,
    open_page,
    open_request,
    page,
    page_options,
    page_url,
)
from .support import ESCAPED_TEXT, REQUESTS_TABLE, UNSAFE_TEXT, create_refund_router

pytestmark = [pytest.mark.anyio, pytest.mark.slow]


@pytest.fixture
async def requests(approval_harness, page):
    """Two pending requests. The first is open, and accepts input."""
    async with approval_harness.attach_router():
        requests = [
            (await approval_harness.create_request(command=f"make {target}"))[1] for target in ("build", "deploy")
        ]
        await expect(page.locator(".row")).to_have_count(2)
        await open_request(page, requests[0])
        await expect(get_button(page, "Allow once")).to_be_enabled()
        yield requests


async def get_center(locator):
    box = await locator.bounding_box()
    return box["x"] + box["width"] / 2, box["y"] + box["height"] / 2


async def get_control_boxes(page):
    return await page.locator("button, textarea, select, input").evaluate_all(
        "controls => controls.map((control) => control.getBoundingClientRect().toJSON())"
    )


async def click_at(page, device, point):
    await (page.touchscreen.tap if device is PHONE else page.mouse.click)(*point)


async def get_states(approval_harness, page, requests):
    """Return the states in the store, after any answer that the page has sent."""
    await expect(page.get_by_text("Sending")).to_have_count(0)
    return [await approval_harness.get_state(request) for request in requests]


async def drop_response(route):
    await route.fetch()
    await route.abort()


async def test_untrusted_text_stays_text_and_fits_a_phone(approval_harness, page):
    await expect(page.get_by_text("Nothing is waiting")).to_be_visible()
    sim_session = approval_harness.sim.session(title=UNSAFE_TEXT)
    async with approval_harness.attach_router(sim_session=sim_session):
        event = build_custom_call(UNSAFE_TEXT, "ask", input={UNSAFE_TEXT: UNSAFE_TEXT, "long": "x" * 3000 + "end"})
        call, _ = await approval_harness.create_request(event, sim_session=sim_session)
        await expect(page.locator(".group h2, article :is(h2, h3)")).to_have_text([ESCAPED_TEXT] * 3)
        await expect(page.locator(".input dl > *")).to_have_text(
            [ESCAPED_TEXT, ESCAPED_TEXT, "long", "x" * 3000 + "end"]
        )
        await expect(page).to_have_title("(1) Approvals")
        await page.set_viewport_size({"width": 320, "height": 700})
        assert await page.evaluate("document.documentElement.scrollWidth") <= 320
        assert (await page.locator("article h2").bounding_box())["height"] < 80
        assert await page.locator(".content").evaluate("content => content.scrollWidth <= content.clientWidth")

        await expect(page.get_by_text("The input continues below")).to_be_visible()
        await page.locator(".content").press("End")
        await expect(page.get_by_text("The input continues below")).to_be_hidden()

        await page.get_by_role("textbox").click()
        await page.keyboard.type("<b>No</b>")
        await page.keyboard.press("Shift+Enter")
        await page.keyboard.insert_text("  Pasted\n\nlines")
        await page.keyboard.press("Enter")
        assert await approval_harness.wait_for_decision(call) == ("deny", "<b>No</b>\n  Pasted\n\nlines")
        await expect(get_status(page)).to_contain_text("denied by ana (<b>No</b>")
        assert await page.locator("img, b").count() == 0


@pytest.mark.parametrize("device", [PHONE], ids=["phone"])
async def test_phone_answer_and_navigation(approval_harness, page, requests):
    await page.get_by_role("textbox").tap()
    await page.keyboard.type("One\nTwo")
    await get_button(page, "Deny").tap()
    call = approval_harness.sim_session.calls[requests[0].call_id]
    assert await approval_harness.wait_for_decision(call) == ("deny", "One\nTwo")
    await page.go_back()
    await expect(page.locator(".row").first).to_be_focused()
    await expect(page.locator(".row").first).to_contain_text("denied by ana")


@pytest.mark.parametrize(("device", "state"), [(DESKTOP, "expired"), (PHONE, "allowed")], ids=["desktop", "phone"])
async def test_resolved_request_keeps_its_position_focus_and_draft(approval_harness, page, requests, device, state):
    reason_box = page.get_by_role("textbox")
    await reason_box.press_sequentially("Draft")
    boxes = await get_control_boxes(page)
    if state == "expired":
        statement = f"UPDATE {REQUESTS_TABLE} SET deadline = 0 WHERE id = '{requests[0].id}'"
        execute_sql(approval_harness.location, statement)
    else:
        await approval_harness.inbox.allow(requests[0].id, by="bo" * 100)
    await expect(get_status(page)).to_contain_text(re.compile(r"expired|allowed by bobo"))
    await page.route("**/changes*", lambda route: route.abort())
    await expect(page.get_by_role("alert")).to_contain_text("may be out of date")
    assert await get_control_boxes(page) == boxes
    await expect(reason_box).to_be_focused()
    await page.keyboard.press("Enter")
    await click_at(page, device, await get_center(get_button(page, "Allow once")))
    assert await get_states(approval_harness, page, requests) == [state, "pending"]
    await expect(reason_box).to_have_value("Draft")


async def test_new_row_joins_its_group_after_the_pointer_leaves(approval_harness, page, requests):
    other_session = approval_harness.sim.session(title="Other")
    async with approval_harness.attach_router(sim_session=other_session):
        await approval_harness.create_request(sim_session=other_session, command="make other")
        await page.locator(".row").nth(2).hover()
        await approval_harness.create_request(command="make late")
        previews = page.locator(".row .preview")
        await expect(previews).to_have_text(["make build", "make deploy", "make other", "make late"])
        await page.mouse.move(0, 0)
        await expect(previews).to_have_text(["make build", "make deploy", "make late", "make other"])


async def test_repeated_clicks_answer_one_request(approval_harness, page, requests):
    await page.evaluate("window.isInputDelayHeld = true")
    point = await get_center(get_button(page, "Deny"))
    await page.mouse.dblclick(*point)
    await expect(page).to_have_title("(1) Approvals")
    await page.keyboard.press("Tab")
    await page.keyboard.press("Enter")
    await get_button(page, "Next request").click()
    await page.wait_for_function("() => document.querySelector('article')?.textContent.includes('make deploy')")
    await page.mouse.click(*point)  # within the input delay
    assert await get_states(approval_harness, page, requests) == ["denied", "pending"]
    await get_button(page, "Clear resolved").click()
    await expect(page.locator(".row .preview")).to_have_text(["make deploy"])


async def test_late_answer_shows_who_answered_first(approval_harness, page, requests):
    async def deny_before_forwarding(route):
        await approval_harness.inbox.deny(requests[0].id, "Frozen", by="bo")
        await route.continue_()

    await page.route(f"**/requests/{requests[0].id}", deny_before_forwarding, times=1)
    await get_button(page, "Allow once").click()
    await expect(get_status(page)).to_have_text("Your answer was not recorded. Too late: denied by bo (Frozen)")


async def test_request_follows_a_reopening_and_the_routers_denial(approval_harness, page):
    async with approval_harness.attach_router():
        call, _ = await approval_harness.create_request()
    await expect(get_button(page, "Allow once")).to_be_visible()
    execute_sql(approval_harness.location, f"UPDATE {REQUESTS_TABLE} SET state = 'withdrawn', private = NULL")
    await expect(get_status(page)).to_contain_text("withdrawn")
    async with approval_harness.attach_router():
        await expect(get_button(page, "Allow once")).to_be_enabled()
    await get_button(page, "Allow once").click()
    await expect(get_status(page)).to_have_text("allowed by ana")
    router = Router()

    @router.approver(gate=True)
    async def deny_all(call, ctx):
        return Deny("Frozen", by="policy")

    router.include(Inbox(approval_harness.location))
    async with approval_harness.attach_router(router):
        assert await approval_harness.wait_for_decision(call) == ("deny", "Frozen")
        await expect(get_status(page)).to_have_text("denied by policy (Frozen)")


@pytest.mark.parametrize(
    ("is_recorded", "expected_text"),
    [(True, "allowed by ana"), (False, "Your answer has not been recorded. Send it again.")],
    ids=["response-lost", "request-lost"],
)
async def test_lost_reply_is_unknown_until_checked(page, requests, is_recorded, expected_text):
    await page.route("**/changes*", lambda route: route.fulfill(status=503, json={"message": "No store."}))
    await expect(page.get_by_role("alert")).to_have_text("This list may be out of date. No store.")
    await page.route("**/requests/*", drop_response if is_recorded else lambda route: route.abort(), times=1)
    await get_button(page, "Allow once").click()
    await expect(get_status(page)).to_contain_text("Unknown: your answer may not have been recorded")
    await expect(page.locator(".row").first).to_contain_text("Unknown")
    await page.unroute("**/changes*")
    await expect(get_status(page)).to_have_text(expected_text)
    await expect(get_button(page, "Allow once")).to_be_enabled(enabled=not is_recorded)


async def test_store_outage_is_reported_and_an_answer_is_not_shown_as_recorded(approval_harness, page):
    async with approval_harness.attach_router():
        await approval_harness.create_request()
    await expect(get_button(page, "Allow once")).to_be_visible()
    execute_sql(approval_harness.location, f"ALTER TABLE {REQUESTS_TABLE} RENAME TO missing")
    await expect(page.get_by_role("alert")).to_contain_text("The store is unavailable.")
    await get_button(page, "Allow once").click()
    await expect(get_status(page)).to_contain_text("may not have been recorded. The store is unavailable.")
    execute_sql(approval_harness.location, f"ALTER TABLE missing RENAME TO {REQUESTS_TABLE}")
    await expect(get_status(page)).to_contain_text("has not been recorded")
    await expect(page.get_by_role("alert")).to_be_empty()


async def test_open_page_gets_a_new_request_when_a_default_changes(approval_harness, page):
    async with approval_harness.attach_router(create_refund_router(approval_harness, 500)):
        call, _ = await approval_harness.create_request(build_custom_call("refund", input={"order": "A1"}))
        await expect(page.get_by_label("cents")).to_have_value("500")
    async with approval_harness.attach_router(create_refund_router(approval_harness, 900)):
        await expect(get_status(page)).to_contain_text("withdrawn")
        await expect(get_button(page, "Allow once")).to_be_disabled()
        await page.get_by_role("button", name="cents: 900").click()
        await get_button(page, "Allow once").click()
        assert get_content_text(await approval_harness.sim.until(lambda: call.result, timeout=30)) == "Refunded 900"


def authenticate_by_cookie(request):
    status_code = request.cookies.get("expired")
    if status_code:
        raise HTTPException(int(status_code), headers={"Location": "/login"})
    return "ana"


@pytest.mark.parametrize("page_options", [{"authenticate": authenticate_by_cookie}], ids=["cookie"])
async def test_expired_login_prompts_to_sign_in(page, requests):
    await page.get_by_role("textbox").first.press_sequentially("Draft")
    link = page.get_by_role("link", name="Sign in")
    for status_code in ("401", "403", "303", "200"):
        await page.context.add_cookies([{"name": "expired", "value": status_code, "url": page.url}])
        await expect(link).to_be_visible()
        await expect(page.get_by_role("alert")).to_have_text("You are signed out. Sign in again to answer.")
        await page.context.clear_cookies()
        await expect(link).to_be_hidden()
    await expect(page.get_by_role("textbox").first).to_have_value("Draft")


CHARACTER_OFFSETS_SCRIPT = """(element, characters) => [...characters].map((character) => {
  const walker = document.createTreeWalker(element, NodeFilter.SHOW_TEXT);
  while (walker.nextNode() && !walker.currentNode.data.includes(character));
  const range = new Range();
  range.setStart(walker.currentNode, walker.currentNode.data.indexOf(character));
  range.setEnd(walker.currentNode, range.startOffset + 1);
  return range.getBoundingClientRect().x;
})"""


async def test_code_and_right_to_left_text_are_readable(approval_harness, page):
    code = '    if ready:\n        print("go")\n'
    async with approval_harness.attach_router():
        await approval_harness.create_request(
            old_string=code, content="שלום עולם", title="مرحبا", command="cat אב > גד \u202exy"
        )
        values = page.locator(".input dd")
        assert await values.first.text_content() == code
        for index, left_to_right in [(1, "עםש"), (2, "ابحرم"), (3, "cבא>דגxy")]:
            offsets = await values.nth(index).evaluate(CHARACTER_OFFSETS_SCRIPT, left_to_right)
            assert offsets == sorted(offsets)
        await expect(page.locator("article .escape")).to_have_text(["⟨U+202E⟩"])


@pytest.fixture
async def example_page(browser, device):
    command = [sys.executable, Path(__file__).parents[2] / "examples" / "service.py", "0"]
    async with await anyio.open_process(command, stderr=None) as server:
        try:
            line = await BufferedByteReceiveStream(server.stdout).receive_until(b"\n", 200)
            url, password = re.fullmatch(r"Open (\S+) as ana, with password (\S+)", line.decode()).groups()
            async with open_page(browser, device, url, password) as page:
                yield page
        finally:
            server.send_signal(signal.SIGINT)


@on_both_devices
async def test_example_page_starts_one_session_for_each_message(example_page, device):
    page = example_page
    send_button = page.get_by_role("button", name="Send")
    alert = page.get_by_role("alert")
    event_items = page.get_by_role("listitem")
    assert await page.evaluate("document.documentElement.scrollWidth") <= device["viewport"]["width"]

    await send_button.dblclick(delay=100)
    await expect(event_items).to_have_count(3)
    await expect(alert).to_be_empty()
    await page.get_by_role("textbox").fill("  ")
    await send_button.click()
    await expect(alert).to_contain_text("blank")
    await page.reload()
    await expect(event_items).to_have_count(3)

    await page.get_by_role("textbox").fill("<b>Again</b>")
    await page.context.set_offline(True)
    await send_button.click()
    await expect(alert).to_contain_text("Could not send")
    await page.context.set_offline(False)
    await page.route("**/sessions", drop_response, times=1)
    await send_button.click()
    await expect(alert).to_contain_text("Could not send")
    await send_button.click()
    await expect(event_items.first).to_have_text("user.message: <b>Again</b>")
    await expect(event_items).to_have_count(3)
    await page.goto(page.url.partition("#")[0] + "approvals/")
    await expect(page).to_have_title("(2) Approvals")
