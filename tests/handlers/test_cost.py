"""`CostGuard` acts when a session reaches its cost limit."""

import attrs
import pytest

from session_handlers import CostGuard
from session_router import Done, Interrupted

from ..clocks import virtual_time  # noqa: F401
from .support import reply_briefly

pytestmark = pytest.mark.anyio


@pytest.mark.parametrize("in_dollars", [True, False])  # the API has sent costs in both dollars and cents
async def test_cost_guard_interrupts_new_work_but_not_a_finishing_turn(sim, client, router, in_dollars):
    sim.quirks = attrs.evolve(sim.quirks, cost_in_dollars=in_dollars, step_time=1)
    router.include(CostGuard(cents=100))

    async def run_primary(agent):
        await agent.think(1)
        await agent.spend(60)

    async with router.attach(client, sim.session(run_primary).id) as session:
        assert [type(await session.run("Go")) for _ in range(4)] == [Done, Done, Interrupted, Interrupted]


async def test_cost_guard_calls_on_limit_instead_of_interrupting(sim, client, router):
    reported_costs = []

    async def record_cost(cents, ctx):
        reported_costs.append(cents)

    async def run_primary(agent):
        for _ in range(5):
            await agent.spend(40)
            await agent.delegate("helper", reply_briefly)
            await agent.think(1)

    router.include(CostGuard(100, on_limit=record_cost))
    async with router.attach(client, sim.session(run_primary).id) as session:
        assert isinstance(await session.run("Go"), Done)
    assert reported_costs == [120]
