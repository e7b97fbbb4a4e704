"""Slack and terminal approvals while the store or Slack failure_mode."""

import json
from itertools import pairwise

import anyio
import pytest

from session_handlers import Inbox
from session_router import Store, StoreError

from ..clocks import wait_until
from ..store.support import execute_sql
from .slack_support import POST, POST_EPHEMERAL, UPDATE, build_click, join_texts
from .support import POLL_INTERVAL, asyncio_only, on_each_database, wait_for_result
from .terminal_support import run_prompt

# slack_sdk does not close the response of an HTTP error.
pytestmark = [pytest.mark.anyio, pytest.mark.filterwarnings("ignore:Implicitly cleaning up <HTTPError:ResourceWarning")]

RATE_LIMITED = (429, {"Retry-After": "1"}, '{"ok": false, "error": "ratelimited"}')


class FailingStore(Store):
    """Raises StoreError for every transaction if `failure_mode` is "all", or for durable ones if "answers"."""

    failure_mode = None
    failure_count = 0

    async def transact(self, schema, operation, *, durable=False):
        if self.failure_mode == "all" or (self.failure_mode == "answers" and durable):
            self.failure_count += 1
            raise StoreError("database is locked")
        return await super().transact(schema, operation, durable=durable)

    async def wait_for_failures(self, count=2):
        expected_count = self.failure_count + count
        await wait_until(lambda: self.failure_count >= expected_count)


def build_error_response(code):
    return 200, {}, json.dumps({"ok": False, "error": code})


def list_posted_commands(slack):
    return [join_texts(body).rpartition("| ")[2] for body in slack.calls[POST]]


async def send_click(app, request, action_id, status_codes, user_id="UANA"):
    """Call `app` directly, so that `status_codes` gets the acknowledgement before the click is processed."""
    body, headers = build_click({"action_id": action_id, "value": request.id}, user_id=user_id, has_state=False)
    raw_headers = [(name.encode(), value.encode()) for name, value in headers.items()]

    async def receive_message():
        return {"type": "http.request", "body": body.encode()}

    async def send_message(message):
        if message["type"] == "http.response.start":
            status_codes.append(message["status"])

    await app({"type": "http", "method": "POST", "headers": raw_headers}, receive_message, send_message)


async def test_clicks_are_acknowledged_first_and_recorded_in_order(approval_harness, slack):
    store = FailingStore(approval_harness.location)
    app = slack.create_app(store)
    status_codes = []
    async with approval_harness.attach_router(), anyio.create_task_group() as tasks:
        call, request = await approval_harness.create_request()
        store.failure_mode = "all"
        tasks.start_soon(send_click, app, request, "deny", status_codes)
        await store.wait_for_failures()
        assert status_codes == [200]
        store.failure_mode = None  # the deny is between retries when the allow arrives
        await send_click(app, request, "allow", status_codes)
        assert (await approval_harness.wait_for_decision(call))[0] == "deny"
    assert "already denied" in join_texts(slack.calls[POST_EPHEMERAL][0])


@asyncio_only
async def test_click_that_cannot_be_recorded_is_reported(approval_harness, slack, monkeypatch):
    monkeypatch.setattr("session_handlers.approvals.slack._RECORD_TIMEOUT", 0)
    store = FailingStore(approval_harness.location)
    async with approval_harness.attach_router():
        _, request = await approval_harness.create_request()
        store.failure_mode = "all"
        await send_click(slack.create_app(store), request, "allow", [])
        assert await approval_harness.get_state(request) == "pending"
    assert "click again" in join_texts(slack.calls[POST_EPHEMERAL][0])


@pytest.mark.slow
@on_each_database
@pytest.mark.parametrize("response", [RATE_LIMITED, (503, {}, "<html>")], ids=["429", "503"])
async def test_replicas_retry_and_pace_posts_in_order(approval_harness, slack, response):
    slack.responses[POST] = [response]
    async with approval_harness.attach_router():
        for command in ("first", "second", "third"):
            await approval_harness.create_request(command=command)
        apps = [slack.create_app() for _ in range(2)]
        async with apps[0].running(), apps[1].running():
            await slack.wait_for_call_count(POST, 4)
    assert list_posted_commands(slack) == ["first", "first", "second", "third"]
    assert all(later - earlier > 0.95 for earlier, later in pairwise(slack.call_times[POST]))


@pytest.mark.slow
@asyncio_only
async def test_rate_limited_updates_and_replies_are_retried(approval_harness, slack):
    slack.responses[UPDATE] = [RATE_LIMITED]
    slack.responses[POST_EPHEMERAL] = [RATE_LIMITED]
    app = slack.create_app()
    async with approval_harness.attach_router(), app.running():
        _, request = await approval_harness.create_request()
        await slack.wait_for_call_count(POST, 1)
        await approval_harness.inbox.deny(request.id, by="ana")
        await send_click(app, request, "allow", [], user_id="UBO")
        await slack.wait_for_call_count(UPDATE, 2)
    assert len(slack.calls[POST_EPHEMERAL]) == 2


@asyncio_only
@pytest.mark.parametrize("code", ["cant_update_message", "edit_window_closed"])
async def test_permanently_rejected_update_is_dropped(approval_harness, slack, code):
    slack.responses[UPDATE] = [build_error_response(code)]
    async with approval_harness.attach_router(), slack.create_app().running():
        _, request = await approval_harness.create_request()
        await slack.wait_for_call_count(POST, 1)
        await approval_harness.inbox.deny(request.id, by="ana")
        await slack.wait_for_call_count(UPDATE, 1)
    assert execute_sql(approval_harness.location, "SELECT * FROM session_router_slack_posts") == []


@pytest.mark.slow
@asyncio_only
async def test_permanently_rejected_post_is_not_retried(approval_harness, slack, caplog):
    slack.responses[POST] = [build_error_response("invalid_blocks")]
    async with approval_harness.attach_router(), slack.create_app().running():
        await approval_harness.create_request(command="first")
        await wait_until(lambda: "invalid_blocks" in caplog.text)
        execute_sql(approval_harness.location, "UPDATE session_router_slack_posts SET lease_until = 0")
        await approval_harness.create_request(command="second")
        await slack.wait_for_call_count(POST, 2)
    assert list_posted_commands(slack) == ["first", "second"]


@asyncio_only
async def test_post_is_recorded_after_a_store_outage(approval_harness, slack):
    store = FailingStore(approval_harness.location)
    slack.on_call = lambda: setattr(store, "failure_mode", "all")

    async def find_recorded_post():
        return execute_sql(approval_harness.location, "SELECT ts FROM session_router_slack_posts WHERE ts IS NOT NULL")

    async with approval_harness.attach_router(), slack.create_app(store).running():
        await approval_harness.create_request()
        await store.wait_for_failures(4)
        slack.on_call = lambda: None
        store.failure_mode = None
        await wait_for_result(find_recorded_post)
    assert len(slack.calls[POST]) == 1


async def test_prompt_and_its_answer_survive_store_outages(approval_harness):
    store = FailingStore(approval_harness.location)
    store.failure_mode = "all"
    async with approval_harness.attach_router(), run_prompt(Inbox(store, poll=POLL_INTERVAL)) as terminal:
        call, _ = await approval_harness.create_request()
        await store.wait_for_failures()
        assert terminal.screen.getvalue().count("Waiting for the store") == 1
        store.failure_mode = "answers"
        await terminal.answer_prompt("n Not today")
        await store.wait_for_failures()
        store.failure_mode = None
        assert await approval_harness.wait_for_decision(call) == ("deny", "Not today")
