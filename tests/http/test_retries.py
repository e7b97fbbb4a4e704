"""The error class of each failure, and which requests are retried."""

import email.utils
import pickle
import time

import anyio
import httpx
import pytest

import session_router as sr

from ..clocks import virtual_time  # noqa: F401
from .support import MESSAGE, MockServer, build_response, compute_intervals, open_stream

pytestmark = pytest.mark.anyio


@pytest.mark.parametrize(
    ("status", "expected_class", "attempt_count"),
    [
        (400, sr.BadRequestError, 1),
        (401, sr.AuthenticationError, 1),
        (402, sr.BillingError, 1),
        (403, sr.PermissionDeniedError, 1),
        (404, sr.NotFoundError, 1),
        (408, sr.APIError, 3),
        (409, sr.ConflictError, 3),
        (413, sr.RequestTooLargeError, 1),
        (422, sr.APIError, 1),
        (429, sr.RateLimitError, 3),
        (500, sr.ServerError, 3),
        (529, sr.ServerError, 3),
    ],
)
async def test_status_determines_error_class_and_attempt_count(sim, client, status, expected_class, attempt_count):
    sim.faults.fail("*", status, times=9, code="why")
    for send_request in client.get_session, lambda id: open_stream(client, id):
        sim.requests.clear()
        with pytest.raises(expected_class) as raised:
            await send_request("s")
        error = raised.value
        assert (type(error), error.status, error.code, len(sim.requests)) == (
            expected_class,
            status,
            "why",
            attempt_count,
        )
        assert error.request_id.startswith("req_")
        assert str(error) == f"Simulated {status}. ({status}, {error.type}, why, request {error.request_id})"
    assert vars(pickle.loads(pickle.dumps(error))) == vars(error)


@pytest.mark.parametrize("body", [b"", b"<h1>Bad</h1>", b"\xff", b"[]", b'{"error": "x"}', b"[" * 5000])
async def test_error_class_does_not_depend_on_the_body(body):
    with pytest.raises(sr.ServerError, match="The server replied"):
        await MockServer(build_response(body, status=502)).create_client().get_session("s")


async def test_request_id_can_come_from_the_body():
    with pytest.raises(sr.NotFoundError, match="request req_1"):
        await MockServer(build_response(b'{"request_id": "req_1"}', status=404)).create_client().get_session("s")


@pytest.mark.parametrize("body", [b"<html>", b"", b"[]", b'{"data": [', b'{"data": "x"}', b'{"next_page": 5}'])
async def test_malformed_200_response_raises_connection_error(body):
    server = MockServer(build_response(body))
    for listing in server.create_client().list_events("s"), server.create_client().list_threads("s"):
        with pytest.raises(sr.APIConnectionError, match="not the API's JSON"):
            await listing
    assert len(server.requests) == 6


async def test_html_response_to_a_stream_raises_connection_error():
    with pytest.raises(sr.APIConnectionError, match="proxy"):
        await open_stream(
            MockServer(build_response(b"<html>", headers={"content-type": "text/html; charset=utf-8"})).create_client()
        )


@pytest.mark.parametrize(
    ("status", "retry_header", "attempt_count"), [(400, "true", 3), (500, "false", 1), (500, "maybe", 3)]
)
async def test_x_should_retry_overrides_the_status(status, retry_header, attempt_count):
    server = MockServer(build_response(status=status, headers={"x-should-retry": retry_header}))
    with pytest.raises(sr.APIError):
        await server.create_client().get_session("s")
    assert len(server.requests) == attempt_count


async def test_delays_double_up_to_eight_seconds_with_jitter():
    server = MockServer(*[build_response(status=500)] * 7, {})
    await server.create_client(max_retries=7).get_session("s")
    delay_ratios = [
        interval / max_delay
        for interval, max_delay in zip(compute_intervals(server.times), [0.5, 1, 2, 4, 8, 8, 8], strict=True)
    ]
    assert all(0.49 < ratio < 1.01 for ratio in delay_ratios)
    assert len({round(ratio, 4) for ratio in delay_ratios}) > 1


async def measure_retry_delay(headers):
    server = MockServer(build_response(status=503, headers=headers), {})
    await server.create_client().get_session("s")
    return compute_intervals(server.times)[0]


async def test_retry_after_replaces_the_delay():
    assert await measure_retry_delay({"retry-after": "300"}) == pytest.approx(300)
    assert await measure_retry_delay({"retry-after": "9", "retry-after-ms": "2500"}) == pytest.approx(2.5)
    http_date = email.utils.formatdate(time.time() + 240, usegmt=True)
    assert await measure_retry_delay({"retry-after": http_date}) == pytest.approx(240, rel=0.05)


@pytest.mark.parametrize(
    "header_value", ["0", "-5", "nan", "inf", "soon", "1 Jan 1999 00:00 GMT", f"1 Jan {10**20} 00:00 GMT"]
)
async def test_invalid_retry_after_is_ignored(header_value):
    assert 0.24 < await measure_retry_delay({"retry-after": header_value}) < 0.51


@pytest.mark.parametrize("fault", ["drop", "hang", "refuse_connection"])
async def test_read_is_retried_after_a_connection_failure(sim, client, fault):
    session = sim.session()
    getattr(sim.faults, fault)("*", times=2)
    assert (await client.get_session(session.id))["id"] == session.id
    getattr(sim.faults, fault)("*", times=2)
    await open_stream(client, session.id)
    assert len(sim.requests) == 6


async def test_timeout_applies_to_a_slow_response_body():
    class SlowBody(httpx.AsyncByteStream):
        async def __aiter__(self):
            while True:
                await anyio.sleep(1)
                yield b" "

    with anyio.fail_after(11), pytest.raises(sr.APIConnectionError, match="TimeoutError"):
        await MockServer(build_response(body=SlowBody())).create_client(timeout=10, max_retries=0).get_session("s")


async def test_idle_stream_has_no_timeout(sim, client):
    session = sim.session()
    async with client.stream_events(session.id) as stream:
        with anyio.move_on_after(500) as wait_scope:
            await stream.receive()
    assert wait_scope.cancelled_caught


WRITES = {
    "send": lambda client: client.send_events("s", [MESSAGE]),
    "session": lambda client: client.create_session("a", "e"),
    "agent": lambda client: client.create_agent(name="a", model="m"),
    "version": lambda client: client.update_agent("a", system="s"),
    "environment": lambda client: client.create_environment(name="e"),
}


@pytest.mark.parametrize("write", WRITES)
async def test_write_with_unknown_effect_is_not_retried(write):
    for failure in (
        build_response(status=500, headers={"x-should-retry": "true"}),
        build_response(status=408),
        build_response(b"<html>"),
        httpx.ReadError("reset"),
        httpx.ConnectError("another transport may mean anything by this"),
    ):
        server = MockServer(failure, {})
        with pytest.raises(sr.APIError) as raised:
            await WRITES[write](server.create_client())
        assert (len(server.requests), raised.value.refused, raised.value.transient) == (1, False, True)


@pytest.mark.parametrize("write", WRITES)
async def test_write_with_no_effect_is_retried(write):
    server = MockServer(build_response(status=429), httpx.ConnectTimeout(""), {})
    await WRITES[write](server.create_client())
    assert len(server.requests) == 3


async def test_send_accepts_retry_false_and_a_timeout(sim, client):
    session = sim.session()
    sim.faults.fail("POST *", 429)
    with pytest.raises(sr.RateLimitError):
        await client.send_events(session.id, [MESSAGE], retry=False)
    sim.faults.hang("POST *", accepted=True)
    with anyio.fail_after(4), pytest.raises(sr.APIConnectionError):
        await client.send_events(session.id, [MESSAGE], timeout=3)
    assert len(session.received) == 1
