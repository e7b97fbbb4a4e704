"""The client's rate limiter, in virtual time."""

import anyio
import pytest

from session_router import SpendLimitError
from session_router._http.client import create_priority_view
from session_router._http.rate_limiter import PriorityLevel

from ..clocks import virtual_time  # noqa: F401
from ..session.support import count_busiest_minute
from .support import MESSAGE, MockServer, build_response, open_stream

pytestmark = pytest.mark.anyio


async def call_concurrently(count, request, *args):
    async with anyio.create_task_group() as tasks:
        for _ in range(count):
            tasks.start_soon(request, *args)


def get_request_times(server, session_id):
    pairs = zip(server.requests, server.times, strict=True)
    return [time - server.times[0] for request, time in pairs if f"/{session_id}" in request.url.path]


def build_429_response(seconds):
    return build_response(status=429, headers={"retry-after": str(seconds)})


async def test_default_limits_are_1200_reads_and_300_creates_per_minute():
    reads = MockServer()
    creates = MockServer()
    await call_concurrently(1300, reads.create_client().get_session, "s")
    await call_concurrently(350, creates.create_client().create_session, "a", "e")
    assert (count_busiest_minute(reads.times), count_busiest_minute(creates.times)) == (1200, 300)


@pytest.mark.parametrize("limit", [1, 2, 7, 60])
async def test_no_minute_exceeds_the_limit_after_an_idle_period(limit):
    server = MockServer()
    client = server.create_client(reads_per_minute=limit)
    for idle_seconds in 5, 600, 0:
        await call_concurrently(limit + 1, client.get_session, "s")
        await anyio.sleep(idle_seconds)
    assert count_busiest_minute(server.times) <= limit


async def test_reads_pages_streams_and_retries_share_one_burst():
    server = MockServer({"next_page": "a"}, {}, build_response(status=500, headers={"retry-after-ms": "1"}), {})
    client = server.create_client(reads_per_minute=30)
    await client.list_events("s")
    await client.get_thread("s", "t")
    await open_stream(client)
    await client.get_session("s")
    assert get_request_times(server, "s") == pytest.approx([0, 0, 0, 0, 0, 2.4], abs=0.01)


async def test_reads_and_creates_do_not_wait_for_each_other():
    server = MockServer()
    client = server.create_client(reads_per_minute=1, creates_per_minute=1)
    with anyio.fail_after(1):
        await client.get_session("s")
        await client.create_session("a", "e")


async def test_reads_per_minute_none_disables_both_limits():
    client = MockServer().create_client(reads_per_minute=None)
    with anyio.fail_after(0.01):
        await call_concurrently(250, client.get_session, "s")
        await call_concurrently(60, client.create_session, "a", "e")


@pytest.mark.parametrize("priority", [PriorityLevel.FOLLOW, PriorityLevel.PROBE])
async def test_default_priority_read_precedes_background_reads(priority):
    client = MockServer().create_client(reads_per_minute=60)
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(call_concurrently, 100, create_priority_view(client, priority).get_session, "background")
        await anyio.sleep(5)
        with anyio.fail_after(2.5):
            await client.get_session("attach")
        tasks.cancel_scope.cancel()


async def test_follow_priority_uses_at_most_half_of_the_limit_after_a_delay():
    server = MockServer()
    client = server.create_client(reads_per_minute=60)
    await call_concurrently(10, client.get_session, "attach")
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(call_concurrently, 70, client.get_session, "attach")
        await anyio.sleep(1)
        tasks.start_soon(
            call_concurrently, 70, create_priority_view(client, PriorityLevel.FOLLOW).get_session, "follow"
        )
    assert count_busiest_minute(get_request_times(server, "follow")) <= 30
    assert count_busiest_minute(server.times) <= 60


async def test_a_429_on_a_read_pauses_only_reads(caplog):
    server = MockServer(build_429_response(30), {})
    client = server.create_client()
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(client.get_session, "first")
        await anyio.sleep(1)
        tasks.start_soon(client.get_session, "metered")
        tasks.start_soon(open_stream, client, "metered")
        tasks.start_soon(create_priority_view(client, PriorityLevel.FOLLOW).get_session, "metered")
        tasks.start_soon(create_priority_view(client, PriorityLevel.PROBE).get_session, "metered")
        tasks.start_soon(client.create_session, "a", "e")
        tasks.start_soon(client.send_events, "send", [MESSAGE])
    assert get_request_times(server, "send") == pytest.approx([1])
    assert get_request_times(server, "v1") == pytest.approx([0, 1, 1, *[30] * 5])
    assert caplog.text.count("paused") == 1


async def test_requests_after_a_pause_stay_within_the_limit():
    server = MockServer(*[{}] * 9, build_429_response(100), {})
    await call_concurrently(90, server.create_client(reads_per_minute=60).get_session, "read")
    reads = get_request_times(server, "read")
    assert reads[10] == pytest.approx(100)
    assert count_busiest_minute(reads) == 60


async def test_sends_are_never_metered_and_wait_only_on_their_own_429():
    server = MockServer({}, build_429_response(7), {})
    client = server.create_client(reads_per_minute=1, creates_per_minute=1)
    await client.get_session("read")
    await call_concurrently(50, client.send_events, "send", [MESSAGE])
    assert get_request_times(server, "send") == pytest.approx([0] * 50 + [7], abs=0.01)


@pytest.mark.parametrize("code", ["enforced_spend_limit_reached", "contract_spend_limit_reached"])
async def test_spend_limit_raises_without_pausing_requests(sim, client, code):
    session = sim.session()
    sim.faults.fail("*", 429, code=code, headers={"x-should-retry": "true", "retry-after": "60"})
    with anyio.fail_after(1):
        with pytest.raises(SpendLimitError, match=code):
            await client.get_session(session.id)
        await client.get_session(session.id)


async def test_ramp_limit_is_retried(sim, client):
    sim.faults.fail("*", 429, code="ramp_limit_exceeded", headers={"retry-after": "5"})
    await client.get_session(sim.session().id)
    assert [request.status for request in sim.requests] == [429, 200]


async def test_cancelled_wait_consumes_no_token():
    server = MockServer()
    client = server.create_client(reads_per_minute=6)
    await client.get_session("s")
    with anyio.move_on_after(1):
        await call_concurrently(20, client.get_session, "s")
    await client.get_session("s")
    assert get_request_times(server, "s") == pytest.approx([0, 12])


async def test_probes_are_rate_limited_when_reads_per_minute_is_none(sim):
    async with sim.client(reads_per_minute=None) as client, anyio.create_task_group() as tasks:
        sim_session = sim.session()
        for _ in range(200):
            tasks.start_soon(create_priority_view(client, PriorityLevel.PROBE).get_session, sim_session.id)
        await anyio.sleep(2)
        assert 90 <= len(sim.requests) <= 101
