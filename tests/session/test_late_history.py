"""Decisions made while the history is missing events that are listed late, or has equal timestamps."""

import anyio
import attrs
import pytest

from session_router import BadRequestError, BudgetReached, Deny, Done, Interrupted, SessionError

from .support import (
    RUNNING,
    allow_all_calls,
    build_agent_message,
    build_builtin_call,
    build_custom_call,
    build_idle_event,
    build_user_message,
    register_work_tool,
)

pytestmark = pytest.mark.anyio

FIXED_TIMESTAMP = {"processed_at": "2026-01-01T12:00:00Z"}


@pytest.mark.parametrize("is_thread_listed", [True, False])
async def test_agent_filtered_denial_applies_before_the_thread_is_announced(sim, client, router, is_thread_listed):
    allow_all_calls(router)

    @router.approver(agent="untrusted")
    async def deny_call(call, ctx):
        return Deny()

    sim_session = sim.session()
    async with router.attach(client, sim_session.id):
        thread_field = {"session_thread_id": "sthr_new"}
        if is_thread_listed:
            sim_session.emit(
                {"type": "session.thread_created", "agent_name": "untrusted", **thread_field}, streamed=False
            )
        sim_session.emit(build_builtin_call(**thread_field))
        (answer,) = await sim.until(lambda: sim_session.received)
    assert answer["result"] == "deny"


async def test_agent_filtered_allow_does_not_apply_to_an_unannounced_thread(sim, client, router):
    allow_all_calls(router, agent="trusted")
    sim_session = sim.session()
    async with router.attach(client, sim_session.id):
        sim_session.emit(build_builtin_call(session_thread_id="sthr_grader"))
        (answer,) = await sim.until(lambda: sim_session.received)
    assert answer["result"] == "deny"


async def test_previous_outcome_is_not_returned_for_a_turn_that_started_just_before_attach(sim, client, router):
    sim_session = sim.session()
    for event in (RUNNING, build_agent_message("Old"), build_idle_event()):
        sim_session.emit(event | FIXED_TIMESTAMP)
    sim.quirks = attrs.evolve(sim.quirks, status_lag=5)
    for event in (RUNNING, build_user_message("New")):
        sim_session.emit(event, listed_after=2)
    async with router.attach(client, sim_session.id) as session:
        sim_session.emit(build_agent_message("Halfway"))
        with pytest.raises(TimeoutError):
            await session.wait(timeout=60)


async def test_late_listed_denial_prevents_the_tool_from_running(sim, client, router):
    sim.quirks = attrs.evolve(sim.quirks, refuse_late_answers=False)
    started_call_ids = register_work_tool(router)
    sim_session = sim.session()
    allow_all_calls(router)
    call = sim_session.emit(build_custom_call(permission="ask"))
    sim_session.emit({"type": "user.tool_confirmation", "tool_use_id": call["id"], "result": "deny"}, listed_after=2)
    async with router.attach(client, sim_session.id) as session:
        await anyio.sleep(60)
        assert not session.open_calls
    assert (len(sim.posts), started_call_ids) == (1, [])


async def test_old_idle_with_the_same_timestamp_does_not_close_a_call(sim, client, router):
    started_call_ids = register_work_tool(router, seconds=10)
    sim_session = sim.session()
    sim_session.emit(build_idle_event() | FIXED_TIMESTAMP, listed_after=2)
    async with router.attach(client, sim_session.id) as session:
        sim_session.emit(RUNNING | FIXED_TIMESTAMP)
        sim_session.emit(build_custom_call() | FIXED_TIMESTAMP)
        await anyio.sleep(20)
        assert session.status == "running"
    assert len(started_call_ids) == len(sim_session.received) == 1


async def test_idle_with_a_timestamp_before_the_last_listed_event_ends_the_turn(sim, client, router):
    sim_session = sim.session()
    sim_session.emit(RUNNING | {"processed_at": "2026-01-01T12:00:00.074Z"})
    async with router.attach(client, sim_session.id) as session:
        sim_session.emit(build_idle_event() | FIXED_TIMESTAMP)
        assert isinstance(await session.wait(timeout=30), Done)


async def test_repeated_stream_closures_do_not_delay_the_outcome(sim, client, router):
    sim_session = sim.session()
    sim_session.emit({"type": "workflow_run.created", "workflow_run_id": "wrun_1"})
    sim_session.emit(build_idle_event("budget_reached"))

    async def close_streams():
        while await sim.until(lambda: sim.streams, timeout=None):
            await anyio.sleep(0.01)
            sim.faults.cut_streams()

    async with anyio.create_task_group() as task_group, router.attach(client, sim_session.id) as session:
        task_group.start_soon(close_streams)
        assert isinstance(await session.wait(timeout=15), BudgetReached)
        task_group.cancel_scope.cancel()


@pytest.mark.parametrize("should_interrupt", [True, False])
async def test_dropped_message_does_not_affect_later_turns(sim, client, router, should_interrupt):
    sim_session = sim.session()
    sim_session.emit(build_idle_event())
    async with router.attach(client, sim_session.id) as session:
        sim_session.auto_echo = False
        await session.send("Lost")
        sim_session.auto_echo = True
        if should_interrupt:
            await session.interrupt()
            assert isinstance(await session.wait(), Interrupted)
        else:
            with pytest.raises(SessionError):
                await session.wait()
        await session.send("Lost")
        for event in (RUNNING, build_agent_message("Found"), build_idle_event()):
            sim_session.emit(event)
        assert (await session.wait(timeout=5)).text == "Found"


async def test_no_tool_starts_while_an_interrupt_is_pending(sim, client, router):
    sim.quirks = attrs.evolve(sim.quirks, interrupt_delay=5)
    started_call_ids = register_work_tool(router, seconds=1)

    async def run_primary(agent):
        await agent.gather(*(agent.call("work", {}, permission="allow") for _ in range(3)))

    async with router.attach(client, sim.session(run_primary).id) as session:
        await session.send("Go")
        await anyio.sleep(0.5)
        await session.interrupt()
        assert isinstance(await session.wait(), Interrupted)
        await anyio.sleep(60)
    assert len(started_call_ids) == 1


async def test_invalid_message_is_not_held_for_open_calls_with_async_tools(sim, client, router):
    sim_session = sim.session(async_tools=True)
    async with router.attach(client, sim_session.id) as session:
        sim_session.emit(build_idle_event("requires_action", sim_session.emit(build_builtin_call())))
        await anyio.sleep(1)
        with pytest.raises(BadRequestError):
            await session.send({"type": "redacted"})
    assert len(sim.posts) == 1
