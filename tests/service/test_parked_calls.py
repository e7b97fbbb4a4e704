"""The calls of a parked session are answered once, whichever client answers or closes them."""

import contextlib

import anyio
import attrs
import pytest

from session_router import Allow, Deny, Interrupted, SessionError, Terminated

from ..clocks import (
    virtual_time,  # noqa: F401
    wait_until,
)
from ..session.support import register_work_tool
from ..store.virtual import inline_worker_threads  # noqa: F401
from .support import call_work_tool, collect_outcomes, request_confirmation
from .test_suspension import create_parked_session, register_escalating_gate, start_inbox_service

pytestmark = pytest.mark.anyio


async def call_work_tool_with_confirmation(agent):
    result = await agent.call("work", {}, permission="ask")
    await agent.say(result.text)


@pytest.mark.slow
@pytest.mark.parametrize("script", [request_confirmation, call_work_tool_with_confirmation])
@pytest.mark.parametrize("decision", [Allow(), Deny()], ids=["allow", "deny"])
async def test_watch_answers_a_parked_call_without_a_sweep(sim, router, cluster, script, decision):
    tool_runs = register_work_tool(router)
    register_escalating_gate(router)
    service, inbox = await start_inbox_service(router, cluster, sweep_every=10**6)
    sim_session = await create_parked_session(sim, service, script)
    async with service.watch(sim_session.id) as session:
        with anyio.fail_after(5):
            await session.answer(session.open_calls[0], decision)
        await session.wait(15)
    await service.wait(sim_session.id, 10)
    assert len(tool_runs) == (script is call_work_tool_with_confirmation and decision == Allow())
    assert not await inbox.pending()


async def test_unlisted_interrupt_stops_a_gate_approved_tool(sim, router, cluster):
    tool_runs = register_work_tool(router)
    register_escalating_gate(router)
    service, inbox = await start_inbox_service(router, cluster)
    sim_session = await create_parked_session(sim, service, call_work_tool)
    (request,) = await inbox.pending()
    sim.quirks = attrs.evolve(sim.quirks, list_lag=2)
    async with sim.client() as client:
        await client.send_events(sim_session.id, [{"type": "user.interrupt"}])
    await anyio.sleep(0.2)
    await inbox.allow(request.id, by="ana")
    await service.wait(sim_session.id, 10)
    assert not tool_runs


@pytest.mark.parametrize("script", [call_work_tool, call_work_tool_with_confirmation])
async def test_allowed_tool_runs_once(sim, router, cluster, script):
    tool_runs = register_work_tool(router)
    register_escalating_gate(router)
    service, inbox = await start_inbox_service(router, cluster)
    sim_session = await create_parked_session(sim, service, script)
    (request,) = await inbox.pending()
    await inbox.allow(request.id, by="ana")
    await wait_until(lambda: tool_runs, 10)
    await service.wait(sim_session.id, 10)
    assert len(tool_runs) == 1


@pytest.mark.slow
async def test_readers_of_a_waiting_session_make_no_request(sim, router, cluster):
    register_escalating_gate(router)
    service, inbox = await start_inbox_service(router, cluster, sweep_every=10**6)
    sim_session = await create_parked_session(sim, service)
    async with service.events(sim_session.id, "agent.message") as event_stream:
        await anyio.sleep(25)
        start_time = sim.now
        await anyio.sleep(60)
        assert not sim.count_reads(since=start_time)
        (request,) = await inbox.pending()
        await inbox.allow(request.id, by="ana")
        with anyio.fail_after(5):
            assert (await anext(event_stream)).text == "Allowed"


async def test_deletion_ends_the_turn_as_for_a_live_session(sim, router, cluster):
    register_escalating_gate(router)
    outcomes = collect_outcomes(router)
    service, inbox = await start_inbox_service(router, cluster, sweep_every=20)
    sim_session = sim.session(request_confirmation)
    await service.add(sim_session.id)

    async def delete_when_parked():
        await anyio.sleep(15)
        assert not sim.streams
        sim_session.delete()

    async with anyio.create_task_group() as tasks:
        tasks.start_soon(delete_when_parked)
        outcome = await service.run(sim_session.id, "Go", timeout=30)
    assert isinstance(outcome, Terminated) and outcome.reason == "deleted"
    assert outcomes == [outcome] == [await service.wait(sim_session.id, 5)]
    assert not await inbox.pending()


@pytest.mark.slow
@pytest.mark.parametrize("is_delegated", [False, True])
@pytest.mark.parametrize("permission", ["ask", None])
async def test_session_parks_again_after_one_of_two_calls_is_answered(sim, router, cluster, permission, is_delegated):
    async def call_twice(agent):
        results = await agent.gather(*(agent.call("work", {}, permission=permission) for _ in range(2)))
        await agent.say(" ".join(result.text for result in results))

    async def delegate_calls(agent):
        await agent.say(await agent.delegate("worker", call_twice))

    tool_runs = register_work_tool(router)
    register_escalating_gate(router)
    service, inbox = await start_inbox_service(router, cluster)
    sim_session = await create_parked_session(sim, service, delegate_calls if is_delegated else call_twice)
    first_request, second_request = await inbox.pending()
    await inbox.allow(second_request.id, by="ana")
    await anyio.sleep(18)
    assert len(tool_runs) == 1
    assert not sim.streams
    answer_count = len(sim_session.received)
    await inbox.allow(first_request.id, by="ana")
    await wait_until(lambda: len(sim_session.received) > answer_count, 2)
    assert (await service.wait(sim_session.id, 10)).text == "worked worked"
    assert len(set(tool_runs)) == len(tool_runs) == 2


@pytest.mark.slow
async def test_message_and_reader_of_a_deleted_session_do_not_hang(sim, router, cluster):
    register_escalating_gate(router)
    service, inbox = await start_inbox_service(router, cluster, sweep_every=10**6)
    sim_session = await create_parked_session(sim, service)
    async with service.events(sim_session.id, "agent.message") as event_stream:
        await anyio.sleep(25)
        sim_session.delete()
        with contextlib.suppress(SessionError):
            assert isinstance(await service.run(sim_session.id, "Second", timeout=10), Terminated)
        with anyio.fail_after(10):
            assert [event async for event in event_stream] == []
    assert not await inbox.pending()


@pytest.mark.slow
async def test_watch_interrupts_a_parked_call(sim, router, cluster):
    tool_runs = register_work_tool(router)
    register_escalating_gate(router)
    service, inbox = await start_inbox_service(router, cluster, sweep_every=10**6)
    sim_session = await create_parked_session(sim, service, call_work_tool)
    (request,) = await inbox.pending()
    sim.quirks = attrs.evolve(sim.quirks, list_lag=2)
    async with service.watch(sim_session.id) as session:
        await session.interrupt()
        await anyio.sleep(0.5)
        await inbox.allow(request.id, by="ana")
        assert isinstance(await session.wait(10), Interrupted)
    assert not tool_runs
