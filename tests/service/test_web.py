"""The webhook endpoint and the event feed, called through ASGI."""

import base64
import hmac
import json
import time

import anyio
import pytest
from starlette.applications import Starlette

from session_router import ConfigurationError
from session_router.service.web import EventFeed
from session_router.service.webhooks import Webhook, Webhooks

from ..clocks import (
    virtual_time,  # noqa: F401
    wait_until,
)
from ..session.support import register_work_tool
from .support import call_work_tool, echo_message, send_external_message

pytestmark = pytest.mark.anyio

KEY = bytes(range(32))
SECRET = "whsec_" + base64.b64encode(KEY).decode().rstrip("=")


def build_webhook_body(session_id, type="session.status_idled", field="id"):
    return json.dumps({"type": "event", "id": "whe_1", "data": {"type": type, field: session_id}}).encode()


async def post_webhook(webhooks, body, key=KEY, age_seconds=0, **header_overrides):
    timestamp = str(int(time.time()) - age_seconds)
    signature = base64.b64encode(hmac.digest(key, f"whe_1.{timestamp}.".encode() + body, "sha256")).decode()
    headers = {"webhook-id": "whe_1", "webhook-timestamp": timestamp, "webhook-signature": f"v1,AAAA v1,{signature}"}
    headers |= {f"webhook-{name}": value for name, value in header_overrides.items()}
    encoded = [(name.encode(), value.encode("latin-1")) for name, value in headers.items()]
    chunks = [body[start : start + 4096] for start in range(0, len(body), 4096)]
    sent = []

    async def receive_message():
        return {"type": "http.request", "body": chunks.pop(0), "more_body": bool(chunks)}

    async def send_message(message):
        sent.append(message)

    app = Starlette()
    app.add_route("/hook", webhooks, methods=["POST"])
    await app({"type": "http", "method": "POST", "path": "/hook", "headers": encoded}, receive_message, send_message)
    return sent[0]["status"]


@pytest.mark.parametrize("field", ["id", "session_id"])
async def test_webhook_wakes_a_parked_session(sim, router, cluster, field):
    tool_runs = register_work_tool(router)
    service = await cluster.start(sweep_every=10**6)
    sim_session = sim.session(call_work_tool)
    await service.add(sim_session.id)
    await anyio.sleep(30)
    await send_external_message(sim, sim_session, "Go")
    await anyio.sleep(30)
    assert not tool_runs
    webhooks = Webhooks(service, secret=["whsec_b2xk", SECRET])
    assert await post_webhook(webhooks, build_webhook_body(sim_session.id, field=field)) == 204
    await wait_until(lambda: tool_runs, 5)


async def test_invalid_requests_run_no_handler_and_wake_no_session(sim, cluster):
    service = await cluster.start()
    sim_session = sim.session(echo_message)
    received = []
    webhooks = Webhooks(service, secret=SECRET)
    body = build_webhook_body(sim_session.id)
    await service.add(sim_session.id)
    await anyio.sleep(30)

    @webhooks.on("*")
    async def record_webhook(webhook):
        received.append(webhook)

    for overrides in (
        {"key": b"other"},
        {"age_seconds": 400},
        {"age_seconds": -400},
        {"id": "whe_2"},
        {"timestamp": "nan"},
    ):
        assert await post_webhook(webhooks, body, **overrides) == 401
    for signature in ("", "v1", "v1,!,!", "v1,\xff"):
        assert await post_webhook(webhooks, body, signature=signature) == 401
    assert await post_webhook(webhooks, body + b" " * 2**16) == 413
    for malformed_body in (b"\xff", b"[]", b'{"id": "x", "data": {}}', build_webhook_body(7)):
        assert await post_webhook(webhooks, malformed_body) == 400
    assert not received and (await service.counts())["parked"] == 1


async def test_handlers_match_by_pattern_and_a_failure_returns_500(sim, cluster):
    service = await cluster.start()
    sim_session = sim.session(echo_message)
    received = []
    webhooks = Webhooks(service, secret=SECRET)

    @webhooks.on("vault.*")
    async def raise_error(webhook):
        raise KeyError

    @webhooks.on("session.status_run_started", "vault.*")
    async def record_webhook(webhook: Webhook):
        received.append((webhook.type, webhook.session_id))

    assert await post_webhook(webhooks, build_webhook_body(sim_session.id)) == 204
    assert await post_webhook(webhooks, build_webhook_body(sim_session.id, "session.status_run_started")) == 204
    assert await post_webhook(webhooks, build_webhook_body("vlt_1", "vault.created")) == 500
    assert received == [("session.status_run_started", sim_session.id), ("vault.created", None)]
    assert not any((await service.counts()).values())  # a webhook does not add an unknown session
    await cluster.stop(service)
    assert await post_webhook(webhooks, build_webhook_body(sim_session.id)) == 503


async def test_invalid_secret_raises_configuration_error(cluster):
    service = await cluster.start()
    for secret in ("", "whsec_", "whsec_not base64!", [], [None]):
        with pytest.raises(ConfigurationError):
            Webhooks(service, secret=secret)


async def read_feed(feed, seconds, last_id=None):
    """Return the status and the body that a client receives if it disconnects after `seconds`."""
    sent = []
    deadline = anyio.current_time() + seconds

    async def receive_message():
        await anyio.sleep_until(deadline)
        return {"type": "http.disconnect"}

    async def send_message(message):
        sent.append(message)

    await feed(
        {"type": "http", "headers": [(b"last-event-id", last_id.encode())] if last_id else []},
        receive_message,
        send_message,
    )
    return sent[0]["status"], b"".join(message["body"] for message in sent[1:]).decode()


async def test_feed_resumes_after_the_last_event_and_closes_its_stream(sim, cluster):
    service = await cluster.start()
    sim_session = sim.session(echo_message)
    await service.add(sim_session.id)
    await service.run(sim_session.id, "one", timeout=60)
    status, text = await read_feed(EventFeed(service, sim_session.id, "agent.message"), 40)
    assert status == 200 and text.count("data: ") == 1 and "Echo one" in text and ": keep-alive" in text
    assert not sim.streams
    await service.run(sim_session.id, "two\n\ndata: x", timeout=60)
    sim_session.archive()
    _, text = await read_feed(EventFeed(service, sim_session.id, "agent.message"), 40, last_id=text.split()[1])
    message, end, _ = text.split("\n\n")
    assert "Echo two" in message and end.startswith("event: end")


async def test_feed_returns_404_for_a_session_that_was_not_added(sim, cluster):
    service = await cluster.start()
    assert await read_feed(EventFeed(service, sim.session(echo_message).id, "*"), 5) == (404, "")
    assert not sim.requests
