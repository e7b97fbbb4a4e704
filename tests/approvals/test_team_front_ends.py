"""Quorums, changed input and overruled answers in the terminal and in Slack."""

import contextlib

import pytest

from session_router import Deny

from .slack_support import POST, POST_EPHEMERAL, SETTINGS, UPDATE, get_buttons, join_texts
from .support import asyncio_only, on_each_database
from .team_support import TEAM, attach_team_router, build_refund_input, request_refund, wait_for_result_text
from .terminal_support import run_prompt

pytestmark = [pytest.mark.anyio, asyncio_only]


@pytest.mark.slow
async def test_terminal_changes_input_and_cannot_approve_a_change_that_it_did_not_show(approval_harness):
    inbox = approval_harness.inbox
    async with attach_team_router(approval_harness, **TEAM), run_prompt(inbox) as terminal:
        call, request = await request_refund(approval_harness)
        for line in ("e 2000", 'e {"order": "frozen"}', 'e {"cents": 2000}'):
            await terminal.answer_prompt(line)
        await terminal.wait_for_output("pending (1 of 2 approvals: ana)")
        await inbox.allow(request.id, by="bo", updated_input=build_refund_input(3000))
        await terminal.wait_for_output("| 3000")
        await inbox.allow(request.id, by="cy", updated_input=build_refund_input(4000))
        terminal.type_line("y")
        await terminal.wait_for_output("The input has changed")
        terminal.type_line("")
        await terminal.answer_prompt("y")
        assert "Refunded 4000" in await wait_for_result_text(approval_harness, call)
    screen = terminal.screen.getvalue()
    assert all(text in screen for text in ("JSON object", "That order is frozen", "cents (was 5000)"))
    assert "[s]" not in screen


@pytest.mark.slow
async def test_terminal_skips_a_request_for_other_approvers(approval_harness):
    async with attach_team_router(approval_harness, approvers=["bo"]), run_prompt(approval_harness.inbox) as terminal:
        await request_refund(approval_harness)
        await terminal.wait_for_output("waits for bo")
    assert "later >" not in terminal.screen.getvalue()


@pytest.mark.slow
@on_each_database
async def test_slack_shows_progress_and_counts_a_mapped_member_once(approval_harness, slack, monkeypatch):
    monkeypatch.setitem(SETTINGS, "approvers", {"UANA": "ana", "UBO": "bo", "UDEE": "dee"})
    async with attach_team_router(approval_harness, **TEAM), contextlib.AsyncExitStack() as stack:
        call, request = await request_refund(approval_harness)
        async with slack.create_app().running():  # stopped meanwhile, or it might also show the unchecked change
            message = await slack.wait_for_call(POST)
        assert list(get_buttons(message)) == ["Allow once", "Deny"]
        await approval_harness.inbox.allow(request.id, by="Ana", updated_input=build_refund_input(2000))
        await stack.enter_async_context(slack.create_app().running())
        update = await slack.wait_for_call(UPDATE)
        assert all(text in join_texts(update) for text in ("1 of 2 approvals: ana", "cents:\n| 2000", "(was 5000)"))
        await slack.click_button(message, "Allow once", user_id="UBO")
        await slack.click_button(update, "Deny", user_id="UDEE")
        await slack.click_button(update, "Allow once", user_id="UANA")
        stale, ineligible = map(join_texts, slack.calls[POST_EPHEMERAL])
        assert "input has changed" in stale
        assert "may not answer" in ineligible
        assert await approval_harness.get_state(request) == "pending"
        await slack.click_button(update, "Allow once", user_id="UBO")
        assert "Refunded 2000" in await wait_for_result_text(approval_harness, call)
        assert "allowed by ana, bo with changed input" in join_texts(await slack.wait_for_call(UPDATE, 1))


@pytest.mark.slow
@on_each_database
async def test_slack_corrects_an_allow_that_the_router_overrules(approval_harness, slack):
    async with approval_harness.attach_router(), slack.create_app().running():
        await approval_harness.create_request()
        message = await slack.wait_for_call(POST)
    await slack.click_button(message, "Allow once")
    async with slack.create_app().running():
        assert "allowed by slack:UANA" in join_texts(await slack.wait_for_call(UPDATE))
    stricter_router = approval_harness.create_router()

    @stricter_router.approver
    async def deny_call(call, ctx):
        return Deny("No longer", by="new rule")

    async with approval_harness.attach_router(stricter_router), slack.create_app().running():
        correction = await slack.wait_for_call(UPDATE, 1)
    assert correction["ts"] == "0.0"
    assert "denied by new rule" in join_texts(correction)
