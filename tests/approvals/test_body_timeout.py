"""POST bodies that stall, disconnect or never end, at the approvals page and the Slack endpoint."""

import anyio
import pytest
from starlette.applications import Starlette

from session_handlers import Inbox
from session_handlers.approvals.slack import SlackApprovals
from session_handlers.approvals.web import ApprovalsPage

from ..clocks import virtual_time  # noqa: F401

pytestmark = pytest.mark.anyio

CHUNK = {"type": "http.request", "body": b" ", "more_body": True}


def create_page():
    return ApprovalsPage(Inbox(), authenticate=lambda request: "ana")


def create_slack_endpoint():
    return SlackApprovals(Inbox(), token="xoxb-test", signing_secret="secret", channel="C1", approvers=["UANA"])


def create_slack_route():
    app = Starlette()
    app.add_route("/requests/1", create_slack_endpoint(), methods=["POST"])
    return app


async def post_body(app, receive_message):
    """Return the status code of the response to a POST whose body comes from `receive_message`."""
    messages = []

    async def send_message(message):
        messages.append(message)

    headers = [(b"content-type", b"application/json")]
    scope = {"type": "http", "method": "POST", "path": "/requests/1", "query_string": b"", "headers": headers}
    with anyio.fail_after(11):
        await app(scope, receive_message, send_message)
    return messages[0]["status"]


async def receive_slowly():
    await anyio.sleep(3)
    return CHUNK


async def receive_disconnect():
    return {"type": "http.disconnect"}


@pytest.mark.parametrize("create_app", [create_page, create_slack_route])
@pytest.mark.parametrize("receive_message", [anyio.sleep_forever, receive_slowly, receive_disconnect])
async def test_incomplete_body_returns_408(create_app, receive_message):
    assert await post_body(create_app(), receive_message) == 408


@pytest.mark.parametrize(("create_app", "expected_status"), [(create_page, 400), (create_slack_endpoint, 413)])
async def test_unbounded_body_is_read_only_to_the_size_limit(create_app, expected_status):
    chunk_count = 0

    async def receive_message():
        nonlocal chunk_count
        chunk_count += 1
        return CHUNK | {"body": b" " * 2**16}

    assert await post_body(create_app(), receive_message) == expected_status
    assert chunk_count == 17
