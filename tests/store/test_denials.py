"""Denials and gates, while a call is being claimed or after its tool was abandoned."""

import anyio
import pytest
from anyio.lowlevel import checkpoint

from session_router import Deny, Router, SessionError, WiringError, events

from ..session.support import allow_all_calls, build_custom_call, get_content_text, register_work_tool

pytestmark = pytest.mark.anyio


@pytest.mark.parametrize("checkpoint_count", range(5))
async def test_manual_denial_is_consistent_with_a_concurrent_claim(sim, client, checkpoint_count):
    router = Router()
    sim_session = sim.session()
    errors = []
    starts = register_work_tool(router)

    @router.on(events.ToolUse)
    async def deny_call(event, ctx):
        for _ in range(checkpoint_count):
            await checkpoint()
        try:
            await ctx.session.answer(event, Deny("Fraud"))
        except SessionError as error:
            errors.append(str(error))

    async with router.attach(client, sim_session.id):
        sim_session.emit(build_custom_call())
        (answer,) = await sim.until(lambda: sim_session.received)
    assert bool(starts) == bool(errors) == ("Fraud" not in get_content_text(answer))
    assert "Another process" not in str(errors)


@pytest.mark.parametrize("is_manual", [True, False])
async def test_denial_of_an_abandoned_call_reports_an_unknown_outcome(sim, client, is_manual):
    first_router = Router()
    second_router = Router()
    sim_session = sim.session()
    tool_started = anyio.Event()

    @first_router.tool
    async def work():
        tool_started.set()
        await anyio.sleep_forever()

    if not is_manual:
        register_work_tool(second_router)

        @second_router.approver(gate=True)
        async def deny_call(call, ctx):
            return Deny()

    call = sim_session.emit(build_custom_call())
    async with first_router.attach(client, sim_session.id, grace=0):
        await tool_started.wait()
    async with second_router.attach(client, sim_session.id) as session:
        if is_manual:
            with pytest.raises(SessionError, match="another answer"):
                await session.answer(call["id"], Deny())
        (answer,) = await sim.until(lambda: sim_session.received)
    assert "unknown" in get_content_text(answer)


@pytest.mark.parametrize("is_approved", [True, False])
async def test_ask_permission_requires_approval_even_if_the_server_allowed_the_call(sim, client, is_approved):
    router = Router()
    sim_session = sim.session()
    starts = register_work_tool(router, permission="ask")
    approver_calls = allow_all_calls(router) if is_approved else []
    async with router.attach(client, sim_session.id):
        sim_session.emit(build_custom_call())
        await sim.until(lambda: sim_session.received)
    assert len(starts) == len(approver_calls) == is_approved


async def test_gate_for_an_unknown_tool_fails_the_attach(sim, client):
    router = Router()
    register_work_tool(router, name="charge")
    allow_all_calls(router, tool="chrage", gate=True)
    with pytest.raises(WiringError, match="Did you mean 'charge'"):
        async with router.attach(client, sim.session().id):
            pytest.fail("attached")
