"""Slack approvals: posting requests, recording clicks and updating messages."""

import logging

import pytest

from session_handlers import Inbox
from session_handlers.approvals.slack import SlackApprovals
from session_router import ConfigurationError

from ..clocks import wait_until
from ..session.support import build_custom_call, get_content_text
from ..store.support import execute_sql
from .slack_support import POST, POST_EPHEMERAL, SETTINGS, UPDATE, get_buttons, join_texts
from .support import ESCAPED_TEXT, UNSAFE_TEXT, asyncio_only, create_refund_router, on_each_database

pytestmark = pytest.mark.anyio


@pytest.mark.slow
@on_each_database
async def test_replicas_post_each_request_once_and_update_it_when_resolved(approval_harness, slack, caplog):
    caplog.set_level(logging.DEBUG)
    async with approval_harness.attach_router(), slack.create_app().running(), slack.create_app().running():
        for index, (label, expected_decision, expected_status) in enumerate(
            [
                ("Deny", ("deny", "Too risky"), "denied by slack:UANA"),
                ("Allow once", ("allow", None), "allowed by slack:UANA"),
                ("Allow for session", ("allow", None), "allowed by slack:UANA for the rest of the session"),
            ]
        ):
            call = approval_harness.emit_call(command=UNSAFE_TEXT)
            message = await slack.wait_for_call(POST, index)
            assert f"command:\n| {ESCAPED_TEXT}" in join_texts(message)
            assert "<!channel>" not in message["text"] + join_texts(message, "mrkdwn")
            assert await slack.click_button(message, label, reason="Too risky") == 200
            assert await approval_harness.wait_for_decision(call) == expected_decision
            update = await slack.wait_for_call(UPDATE, index)
            assert (update["channel"], update["ts"], get_buttons(update)) == ("C1", f"{index}.0", {})
            assert f"Status: {expected_status}Tool: bash" in join_texts(update)
    assert [len(calls) for calls in slack.calls.values()] == [3, 3, 0]
    assert "onerror" not in caplog.text


@asyncio_only  # on trio, httpx warns about a partially read body
async def test_invalid_unauthorized_and_late_clicks_are_rejected(approval_harness, slack):
    async with approval_harness.attach_router(), slack.create_app().running():
        _, request = await approval_harness.create_request()
        message = await slack.wait_for_call(POST)
        assert await slack.click_button(message, "Allow once", secret="another") == 401
        assert await slack.click_button(message, "Allow once", age_seconds=600) == 401
        assert await slack.click_button(message, "Allow once", reason="x" * 2**20) == 413
        assert await slack.click_button(message, "Allow once", user_id="UBO") == 200
        rejection = await slack.wait_for_call(POST_EPHEMERAL)
        assert rejection["user"] == "UBO"
        assert "not in the list of approvers" in join_texts(rejection)

        await approval_harness.inbox.deny(request.id, by="cy")
        await slack.click_button(message, "Allow once")
        assert "already denied by cy" in join_texts(await slack.wait_for_call(POST_EPHEMERAL, 1))


async def test_truncated_input_is_marked_and_has_no_allow_button(approval_harness, slack):
    async with approval_harness.attach_router(), slack.create_app().running():
        approval_harness.emit_call(command="x" * 3000 + "; rm -rf build")
        message = await slack.wait_for_call(POST)
    assert "more characters not shown" in join_texts(message)
    assert list(get_buttons(message)) == ["Deny"]


async def test_failed_post_is_retried_and_a_later_process_updates_it(approval_harness, slack, caplog):
    slack.error_code = "not_in_channel"
    async with approval_harness.attach_router():
        async with slack.create_app().running():
            call, _ = await approval_harness.create_request(command="hunter2")
            await wait_until(lambda: "not_in_channel" in caplog.text)
            slack.error_code = None
            execute_sql(approval_harness.location, "UPDATE session_router_slack_posts SET lease_until = 0")
            await slack.wait_for_call(POST)
        approval_harness.close_call(call)
        async with slack.create_app().running():
            assert "withdrawn" in join_texts(await slack.wait_for_call(UPDATE))
    assert "hunter2" not in caplog.text
    assert execute_sql(approval_harness.location, "SELECT * FROM session_router_slack_posts") == []


async def test_exception_in_running_block_is_not_wrapped_in_a_group(slack):
    with pytest.raises(KeyError):
        async with slack.create_app().running():
            raise KeyError


@pytest.mark.parametrize(
    "invalid_settings", [{"approvers": []}, {"approvers": "UANA"}, {"signing_secret": " "}, {"token": ""}]
)
def test_invalid_settings_raise_configuration_error(invalid_settings):
    with pytest.raises(ConfigurationError):
        SlackApprovals(Inbox(), **SETTINGS | invalid_settings)


@asyncio_only
@pytest.mark.slow
async def test_old_message_cannot_allow_a_changed_default(approval_harness, slack):
    async with slack.create_app().running():
        async with approval_harness.attach_router(create_refund_router(approval_harness, 500)):
            call, _ = await approval_harness.create_request(build_custom_call("refund", input={"order": "A1"}))
            old_message = await slack.wait_for_call(POST)
        async with approval_harness.attach_router(create_refund_router(approval_harness, 900)):
            new_message = await slack.wait_for_call(POST, 1)
            assert "cents:\n| 900" in join_texts(new_message["blocks"])
            await slack.click_button(old_message, "Allow once")
            assert "withdrawn" in join_texts((await slack.wait_for_call(POST_EPHEMERAL))["blocks"])
            await slack.click_button(new_message, "Allow once")
            assert get_content_text(await approval_harness.sim.until(lambda: call.result, timeout=30)) == "Refunded 900"
