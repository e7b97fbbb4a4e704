"""Parked sessions make no requests, and the sweep wakes those that have new events."""

import anyio
import httpx
import pytest

from session_router import Client, Service, SessionError, Terminated
from session_router.testing import Simulator

from ..clocks import (
    virtual_time,  # noqa: F401
    wait_until,
)
from ..session.support import record_events, register_work_tool
from .support import (
    call_work_tool,
    collect_outcomes,
    echo_message,
    request_confirmation,
    send_external_message,
)

pytestmark = pytest.mark.anyio


async def create_parked_sessions(sim, service, script, count=1):
    sim_sessions = [sim.session(script) for _ in range(count)]
    for sim_session in sim_sessions:
        await service.add(sim_session.id)
    with anyio.fail_after(60):
        while (await service.counts())["live"]:
            await anyio.sleep(1)
    assert not sim.streams
    return sim_sessions


async def test_parked_session_makes_no_request_and_wakes_on_a_send(sim, router, cluster):
    observed = record_events(router, "agent.message")
    service = await cluster.start(sweep_every=1000)
    (sim_session,) = await create_parked_sessions(sim, service, echo_message)
    await service.run(sim_session.id, "one", timeout=60)
    await wait_until(lambda: not service.health().sessions)
    request_count = len(sim.requests)
    await anyio.sleep(100)
    assert (await service.wait(sim_session.id, 1)).text == "Echo one"
    assert len(sim.requests) == request_count and not sim.streams
    await service.run(sim_session.id, "two", timeout=60)
    assert [event.text for event in observed] == ["Echo one", "Echo two"]


async def test_no_connection_is_kept_once_all_sessions_are_parked(sim, router):
    connections = set()

    class Connection(httpx.AsyncBaseTransport):
        async def handle_async_request(self, request):
            connections.add(self)
            return await sim.transport.handle_async_request(request)

        async def aclose(self):
            connections.discard(self)

    async with (
        Client(api_key="test", base_url=sim.base_url, transport=Connection) as client,
        Service(router, client, name="shop") as service,
    ):
        await create_parked_sessions(sim, service, echo_message, 10)
        await anyio.sleep(10)
        assert not connections


async def test_session_with_an_open_call_is_not_parked(sim, cluster):
    service = await cluster.start()
    sim_session = sim.session(request_confirmation)
    await service.add(sim_session.id)
    await service.run(sim_session.id, "Go", timeout=60)
    await anyio.sleep(100)
    assert sim.streams


@pytest.mark.parametrize("count", [1, 30])
async def test_sweep_finds_an_open_call_in_an_idle_session(sim, router, cluster, count):
    tool_runs = register_work_tool(router)
    outcomes = collect_outcomes(router)
    service = await cluster.start()
    sim_session, *_ = await create_parked_sessions(sim, service, call_work_tool, count)
    await send_external_message(sim, sim_session, "Go")
    await sim.until(lambda: sim_session.open_calls and sim_session.status == "idle")
    await wait_until(lambda: outcomes, 70)
    assert len(tool_runs) == 1 and len(sim.streams) == 1


@pytest.mark.slow
async def test_only_the_leader_sweeps_with_one_request_per_page(sim, cluster):
    service = await cluster.start()
    _ = await cluster.start()
    await create_parked_sessions(sim, service, echo_message, 110)
    request_count = len(sim.requests)
    await anyio.sleep(120)
    assert [request.path for request in sim.requests[request_count:]] == ["/v1/sessions"] * 4


async def test_sweep_stops_listing_when_single_reads_are_cheaper(sim, cluster):
    service = await cluster.start()
    await create_parked_sessions(sim, service, echo_message, 3)
    for _ in range(700):
        sim.session()
    request_count = len(sim.requests)
    await anyio.sleep(60)
    assert len(sim.requests) - request_count == 5


async def test_sweep_falls_back_to_the_default_page_size(sim, router, cluster):
    outcomes = collect_outcomes(router)
    service = await cluster.start()
    sim_session, *_ = await create_parked_sessions(sim, service, echo_message, 5)
    sim.faults.fail(lambda request: request.query.get("limit") == ["100"], 400, times=100)
    await send_external_message(sim, sim_session, "Go")
    await wait_until(lambda: outcomes, 70)


async def test_sweep_finds_archived_and_deleted_sessions(sim, cluster):
    service = await cluster.start()
    archived, deleted, *_ = await create_parked_sessions(sim, service, echo_message, 5)
    archived.archive(silently=True)
    deleted.delete(silently=True)
    await anyio.sleep(70)
    assert isinstance(await service.wait(archived.id, 1), Terminated)
    with pytest.raises(SessionError, match="NotFoundError"):
        await service.wait(deleted.id, 1)
    request_count = len(sim.requests)
    await anyio.sleep(60)
    assert len(sim.requests) - request_count <= 2


@pytest.mark.parametrize("delay", [9.9, 10.1, 12.4, 12.6])
async def test_turn_that_starts_on_a_stalled_stream_during_parking_is_routed(sim, router, cluster, delay):
    tool_runs = register_work_tool(router)
    service = await cluster.start()
    sim_session = sim.session(call_work_tool)
    await service.add(sim_session.id)
    await sim.until(lambda: sim.streams)
    sim.faults.stall_streams()
    await anyio.sleep(delay)
    await send_external_message(sim, sim_session, "Go")
    await wait_until(lambda: tool_runs, 70)


async def test_message_reaches_a_parked_session_in_three_round_trips(router):
    round_trip_seconds = 1
    async with (
        Simulator(latency=round_trip_seconds) as sim,
        sim.client() as client,
        Service(router, client, name="shop", park_after=1) as service,
    ):
        (sim_session,) = await create_parked_sessions(sim, service, echo_message)
        await service.run(sim_session.id, "one", timeout=60)
        await wait_until(lambda: not service.health().sessions)
        start_time = sim.now
        await service.run(sim_session.id, "two", timeout=60)
        post_time = next(request.time for request in reversed(sim.requests) if request.method == "POST")
        assert post_time - start_time < 3 * round_trip_seconds
