"""A parked session or a handover closes no call, and keeps what was decided about it."""

import anyio
import pytest

from session_router import Allow, Deny, Escalate

from ..clocks import (
    virtual_time,  # noqa: F401
    wait_until,
)
from ..session.support import record_closed_calls, register_work_tool
from ..store.virtual import inline_worker_threads  # noqa: F401
from .support import call_work_tool
from .test_suspension import create_parked_session, register_escalating_gate, start_inbox_service

pytestmark = [pytest.mark.anyio, pytest.mark.slow]


@pytest.mark.parametrize("action", ["interrupt", "archive", "delete"])
async def test_call_that_closes_while_parked_is_reported_by_the_next_owner(sim, router, cluster, action):
    closed_calls = record_closed_calls(router)
    register_work_tool(router)
    register_escalating_gate(router)
    service, _ = await start_inbox_service(router, cluster)
    sim_session = await create_parked_session(sim, service, call_work_tool)
    await cluster.stop(service)
    assert not closed_calls
    if action == "interrupt":
        async with sim.client() as client:
            await client.send_events(sim_session.id, [{"type": "user.interrupt"}])
    else:
        getattr(sim_session, action)()
    service = await cluster.start(name="shop", poll=0.5)
    await service.wake(sim_session.id)
    await anyio.sleep(30)
    assert [(closed.call.name, closed.status) for closed in closed_calls] == [("work", "cancelled")]


async def test_tool_that_finishes_during_a_handover_is_reported_once(sim, router, cluster):
    closed_calls = record_closed_calls(router)
    started_ids = register_work_tool(router, seconds=5)
    first = await cluster.start(poll=0.5)
    sim_session = sim.session(call_work_tool)
    await first.add(sim_session.id)
    await first.send(sim_session.id, "Go")
    await wait_until(lambda: started_ids)
    second = await cluster.start(poll=0.5)
    await cluster.stop(first)
    await second.wait(sim_session.id, 30)
    assert [(closed.status, closed.has_started) for closed in closed_calls] == [("completed", True)]


async def test_parked_escalation_keeps_its_requirements(sim, router, cluster):
    started_ids = register_work_tool(router)
    decisions = [Escalate(approvers=["ana", "bo"], required_approvals=2), Escalate()]
    escalates = []

    @router.approver(gate=True)
    async def weaken_escalation(call, ctx):
        return decisions.pop(0)

    @router.escalation
    async def allow_after_wake(call, escalate, ctx):
        escalates.append(escalate)
        if len(escalates) == 2:
            return Allow(by="ana")
        with ctx.suspend_handler("key"):
            await anyio.sleep_forever()
        return Deny()

    service = await cluster.start(poll=0.5)
    sim_session = await create_parked_session(sim, service, call_work_tool)
    await service.wake(sim_session.id)
    await service.wait(sim_session.id, 30)
    assert (escalates[1], started_ids) == (escalates[0], [])
