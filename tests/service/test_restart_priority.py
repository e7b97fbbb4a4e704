"""After a restart, the read limit serves users and blocked sessions before the other attaches."""

import anyio
import pytest

from session_router import Store
from session_router.testing import Simulator

from ..clocks import (
    virtual_time,  # noqa: F401
    wait_until,
)
from ..session.support import register_work_tool
from .support import Cluster, call_work_tool, echo_message, list_received_messages

pytestmark = [pytest.mark.anyio, pytest.mark.slow]


async def think_for_an_hour(agent):
    await agent.think(3600)


def create_delayed_call_script(delay):
    async def call_after_delay(agent):
        await agent.think(delay)
        await call_work_tool(agent)

    return call_after_delay


@pytest.mark.parametrize("unrelated_count", [0, 600])
async def test_restart_with_300_live_sessions(router, unrelated_count):
    tool_runs = register_work_tool(router)
    async with (
        Simulator(latency=0.15, fail_fast=False) as sim,
        Store(":memory:") as store,
        Cluster(sim, router, store) as cluster,
    ):
        scripts = [think_for_an_hour] * 298 + [create_delayed_call_script(delay) for delay in (20, 45)]
        sim_sessions = [sim.session(script) for script in scripts]
        blocked_session, later_blocked_session = sim_sessions[-2:]
        for _ in range(unrelated_count):
            sim.session()
        service = await cluster.start()
        for sim_session in sim_sessions:
            await service.add(sim_session.id)
            await service.send(sim_session.id, "Go")
        await wait_until(lambda: all(sim_session.received for sim_session in sim_sessions))
        await cluster.stop(service)
        await wait_until(lambda: blocked_session.open_calls)

        service = await cluster.start(reads_per_minute=1200)
        await wait_until(lambda: not blocked_session.open_calls, 5)
        for _ in range(5):
            await anyio.sleep(2)
            new_session = sim.session(echo_message)
            await service.add(new_session.id)
            await service.send(new_session.id, "Hello")
            await wait_until(lambda new_session=new_session: list_received_messages(new_session), 2)
        await wait_until(lambda: later_blocked_session.open_calls)
        await wait_until(lambda: not later_blocked_session.open_calls, 5)
        assert len(tool_runs) == 2
        await wait_until(lambda: not service.health().attaching, 90)
